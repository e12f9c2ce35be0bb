#include "lockstep/join/distributed_sampler.h"

#include <c10/util/hash.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <algorithm>
#include <span>
#include <string>

#include "lockstep/collectives/axis.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/join/sampler_state.h"

namespace lockstep {

DistributedSampler::DistributedSampler(std::size_t dataset_size, const World& world,
                                       const SamplerOptions& options, CallSite site)
    : DistributedSampler(dataset_size, world, Mesh(world, {{"shard"}}), options, site) {}

DistributedSampler::DistributedSampler(std::size_t dataset_size, const World& world,
                                       const Mesh& mesh, const SamplerOptions& options,
                                       CallSite site) {
  std::size_t team = 0;
  std::size_t teams = 1;
  bool leads_team = true;
  for (const auto& [name, size] : mesh.dimensions()) {
    if (std::ranges::count(internal::kTeamDimensions, name) > 0) {
      leads_team &= mesh.coordinate(name) == 0;
    } else {
      team = (team * size) + mesh.coordinate(name);
      teams *= size;
    }
  }
  internal::Runtime& runtime = internal::WorldAccess::runtime(world);
  const internal::Runtime::Lock lock(runtime);
  // This tells a program's samplers apart, even if ranks make them in different orders.
  const std::size_t topic = c10::get_hash(std::string(site.file()), site.line());
  internal::Comparisons& comparisons = runtime.sequencer().comparisons();
  state_ = std::make_shared<internal::SamplerState>(
      internal::SamplerState{.size = dataset_size,
                             .team = team,
                             .teams = teams,
                             .leads_team = leads_team,
                             .options = options,
                             .order = comparisons.add(topic),
                             .first_batch_size = comparisons.add(topic)});
  state_->order->value =
      c10::get_hash(dataset_size, teams, options.shuffle() ? options.seed() + 1 : 0);
}

std::size_t DistributedSampler::dataset_size() const { return state_->size; }

const SamplerOptions& DistributedSampler::options() const { return state_->options; }

SamplerPosition DistributedSampler::position_after(std::size_t batches) const {
  return state_->after_equal(batches);
}

void DistributedSampler::seek(SamplerPosition position) { state_->seek({position}); }

void DistributedSampler::reset(std::optional<std::size_t> new_size) {
  state_->size = new_size.value_or(state_->size);
  state_->begin_pass();
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  internal::SamplerState& state = *state_;
  if (batch_size == 0) throw Error("the batch size must be at least 1");
  if (state.order->differs) {
    throw Error(
        "ranks gave their DistributedSampler different sizes or SamplerOptions, or meshes, so they "
        "would skip "
        "some samples and repeat others. Use one dataset and one seed on all ranks");
  }
  if (!state.begun) reset();
  if (state.batch_ends.empty()) state.first_batch_size->value = batch_size;
  state.batch_size = batch_size;
  const std::size_t handed_out = state.samples_in(state.batch_ends.size());
  if (handed_out >= state.mine.size()) return std::nullopt;
  state.batch_ends.push_back(handed_out + batch_size);
  const auto batch = std::span(state.mine)
                         .subspan(handed_out, std::min(batch_size, state.mine.size() - handed_out));
  return std::vector(batch.begin(), batch.end());
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  const SamplerPosition position = position_after(state_->batch_ends.size());
  archive.write("epoch", c10::IValue(static_cast<std::int64_t>(position.epoch)));
  archive.write("samples", c10::IValue(static_cast<std::int64_t>(position.samples)));
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  const auto read = [&](const char* key) {
    c10::IValue value;
    archive.read(key, value);
    return static_cast<std::uint64_t>(value.toInt());
  };
  seek({read("epoch"), read("samples")});
}

}  // namespace lockstep
