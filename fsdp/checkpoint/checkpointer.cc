#include "lockstep/fsdp/checkpoint/checkpointer.h"

#include <ATen/ops/tensor.h>

#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/checkpoint/checkpoint_host.h"
#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/fsdp/model_access.h"
#include "lockstep/fsdp/optim/grad_scaler.h"
#include "lockstep/join/distributed_sampler.h"

namespace lockstep {
namespace {

using internal::Contents;
using internal::OpenCheckpoint;
using internal::Section;

std::string read_bytes(const OpenCheckpoint& open, const std::string& name) {
  return internal::bytes_of(open.store.read_whole(open.store.require(name)));
}

// Checkpoints store it.
std::string order_of(const DistributedSampler& sampler) {
  const SamplerOptions& options = sampler.options();
  return absl::StrCat(sampler.dataset_size(), " samples ",
                      options.shuffle() ? absl::StrCat("with seed ", options.seed()) : "in order");
}

}  // namespace

Checkpointer::Checkpointer(const World& world, CallSite site)
    : host_(std::make_unique<internal::CheckpointHost>(world, site)) {}
Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept = default;
Checkpointer::~Checkpointer() = default;

void Checkpointer::add(const std::string& name, const ShardedModel& model) {
  host_->add_model(name, internal::ModelAccess::engine(model));
}

void Checkpointer::add(const std::string& name, Optimizer& optimizer) {
  host_->add(name, internal::optimizer_section(name, *optimizer.impl_));
}

// A scaler that is off has no state, so a run can change its precision when it resumes.
void Checkpointer::add(const std::string& name, GradScaler& scaler) {
  const std::string scale_name = absl::StrCat("scaler/", name, "/scale");
  const std::string steps_name = absl::StrCat("scaler/", name, "/good_steps");
  const auto collect = [=, &scaler](Contents& contents) {
    const auto [scale, steps] = scaler.state();
    if (!scale.defined()) return;
    contents.shared.insert(contents.shared.end(), {{scale_name, scale}, {steps_name, steps}});
  };
  const auto prepare = [=, &scaler](const OpenCheckpoint& open) -> Section::Restore {
    const internal::TensorStore& store = open.store;
    if (!scaler.state().first.defined() || store.find(scale_name) == nullptr) return [] {};
    return [&scaler, scale = store.read_whole(store.require(scale_name, {}, at::kDouble)),
            steps = store.read_whole(store.require(steps_name, {}, at::kLong))] {
      scaler.state().first.copy_(scale);
      scaler.state().second.copy_(steps);
    };
  };
  host_->add(name, {collect, prepare});
}

void Checkpointer::add(const std::string& name, const DistributedSampler& sampler,
                       std::function<std::size_t()> batches) {
  const std::string key = absl::StrCat("sampler/", name, "/position");
  const std::string order_key = absl::StrCat("sampler/", name, "/order");
  const auto collect = [=, batches = std::move(batches)](Contents& contents) {
    if (!contents.is_source) return;
    const auto [epoch, samples] = sampler.position_after(batches());
    const std::vector fields = {static_cast<std::int64_t>(epoch),
                                static_cast<std::int64_t>(samples)};
    contents.shared.push_back({key, at::tensor(fields, at::kLong)});
    contents.shared.push_back({order_key, internal::tensor_of_bytes(order_of(sampler))});
  };
  const auto prepare = [=](const OpenCheckpoint& open) -> Section::Restore {
    const at::Tensor fields = open.store.read_whole(open.store.require(key, {2}, at::kLong));
    const SamplerPosition position{static_cast<std::uint64_t>(fields[0].item<std::int64_t>()),
                                   static_cast<std::uint64_t>(fields[1].item<std::int64_t>())};
    const std::string order = read_bytes(open, order_key);
    if (position.samples > 0 && order != order_of(sampler)) {
      throw Error(absl::StrCat("'", open.store.path().string(), "' stopped within an epoch of ",
                               order, ", and the sampler now has ", order_of(sampler),
                               ". Restore those, or name the sampler in LoadOptions::skip"));
    }
    return [position, shared = DistributedSampler(sampler)]() mutable { shared.seek(position); };
  };
  host_->add(name, {collect, prepare});
}

void Checkpointer::add_shared(const std::string& name, std::function<std::string()> save,
                              std::function<void(const std::string&)> load) {
  const std::string key = absl::StrCat("user/", name);
  const auto collect = [key, save = std::move(save)](Contents& contents) {
    if (contents.is_source) contents.shared.push_back({key, internal::tensor_of_bytes(save())});
  };
  const auto prepare = [key, load = std::move(load)](const OpenCheckpoint& open) {
    return [&load, bytes = read_bytes(open, key)] { load(bytes); };
  };
  host_->add(name, {collect, prepare, /*is_users=*/true});
}

void Checkpointer::add_per_rank(const std::string& name, std::function<std::string()> save,
                                std::function<void(const std::vector<std::string>&)> load) {
  const std::string key = absl::StrCat("user/", name);
  const auto collect = [key, save = std::move(save)](Contents& contents) {
    contents.per_rank.push_back({key, internal::tensor_of_bytes(save())});
  };
  const auto prepare = [key, load = std::move(load)](const OpenCheckpoint& open) {
    std::vector<std::string> by_rank;
    for (std::int64_t rank = 0; rank < open.ranks; ++rank) {
      by_rank.push_back(read_bytes(open, internal::rank_name(rank, key)));
    }
    return [&load, by_rank = std::move(by_rank)] { load(by_rank); };
  };
  host_->add(name, {collect, prepare, /*is_users=*/true});
}

void Checkpointer::add_file(const std::string& relative_path, std::string contents) {
  host_->add_file(relative_path, std::move(contents));
}

void Checkpointer::save(const std::filesystem::path& folder, const SaveOptions& options,
                        CallSite site) {
  host_->save(folder, options, site);
}

void Checkpointer::wait(CallSite site) { host_->wait(site); }

void Checkpointer::load(const std::filesystem::path& folder, const LoadOptions& options,
                        CallSite site) {
  host_->load(folder, options, site);
}

std::optional<std::filesystem::path> Checkpointer::load_newest(const std::filesystem::path& parent,
                                                               const LoadOptions& options,
                                                               CallSite site) {
  std::vector<std::string> damage;
  for (const std::string& path : host_->list(parent, site)) {
    try {
      host_->load(path, options, site);
    } catch (const DamagedFile& error) {
      damage.emplace_back(error.what_without_backtrace());
      continue;
    }
    for (const std::string& message : damage) {
      if (host_->runtime().rank() != 0) break;
      std::fprintf(stderr, "lockstep: passed over a checkpoint, as %s\n", message.c_str());
    }
    return path;
  }
  if (damage.empty()) return std::nullopt;
  throw DamagedFile(absl::StrCat("no checkpoint in '", parent.string(), "' is whole: ", damage[0]));
}

bool is_checkpoint(const std::filesystem::path& folder) { return internal::is_checkpoint(folder); }

}  // namespace lockstep
