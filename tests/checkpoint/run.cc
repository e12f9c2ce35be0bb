#include "lockstep/tests/checkpoint/run.h"

#include <algorithm>

#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

Batch batch_of(std::int64_t step, int index) {
  return {static_cast<std::uint64_t>((step * TrainingRun::kBatches) + index), 1 + index};
}

double rate_factor(std::int64_t step) { return 1 / static_cast<double>(1 + step); }

}  // namespace

TrainingRun::TrainingRun(const World& world, const ModelFactory& factory, OptimizerKind kind,
                         const std::function<void(ShardOptions&)>& configure)
    : world(world),
      twins(make_twins(world, factory, configure)),
      optimizer(make_optimizer(kind, twins.sharded)),
      checkpointer(world),
      reference(make_reference_optimizer(kind, twins.plain)) {
  optimizer.set_schedule(rate_factor);
  checkpointer.add("model", twins.sharded);
  checkpointer.add("optimizer", optimizer);
}

void TrainingRun::train_to(std::int64_t steps) {
  while (optimizer.step_count() < steps) {
    for (int index = world.rank(); index < kBatches; index += world.size()) {
      const Batch batch = batch_of(optimizer.step_count(), index);
      twins.sharded.backward(twins.model.loss(batch), static_cast<double>(batch.items));
    }
    optimizer.step();
  }
}

void TrainingRun::expect_reference() {
  constexpr double kItems = 1 + 2 + 3 + 4;
  for (; reference_steps < optimizer.step_count(); ++reference_steps) {
    reference->zero_grad();
    for (int index = 0; index < kBatches; ++index) {
      (twins.plain.loss(batch_of(reference_steps, index)) / kItems).backward();
    }
    for (auto& group : reference->param_groups()) {
      group.options().set_lr(reference->defaults().get_lr() * rate_factor(reference_steps));
    }
    reference->step();
  }
  expect_same_weights(twins.model, twins.plain);
}

void once_on_ranks(int ranks, const RankBody& body) {
  expect_success(launch_world({.ranks = ranks}, body));
}

std::map<std::string, std::string> stored_tensors(const fs::path& checkpoint) {
  std::map<std::string, std::string> tensors;
  for (const auto& entry : fs::recursive_directory_iterator(checkpoint)) {
    const fs::path& path = entry.path();
    if (path.extension() != ".safetensors") continue;
    for (const internal::StoredTensor& tensor : internal::read_safetensors_header(path)) {
      if (tensor.name.starts_with("rank/")) continue;
      tensors[tensor.name] = internal::File::open_to_read(path).read(tensor.offset, tensor.bytes());
    }
  }
  return tensors;
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace lockstep::testing
