#include "lockstep/join/distributed_sampler.h"

#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

namespace lockstep {
namespace {

// Stored positions refer to this order, so it must never change. That rules out std::shuffle, whose
// result depends on the standard library.
std::vector<std::size_t> order_of(std::size_t size, const SamplerOptions& options,
                                  std::uint64_t epoch) {
  std::vector<std::size_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  if (!options.shuffle()) return order;
  std::seed_seq seeds{options.seed(), options.seed() >> 32U, epoch, epoch >> 32U};
  std::mt19937_64 random(seeds);
  for (std::size_t left = size; left > 1; --left)
    std::swap(order[left - 1], order[random() % left]);
  return order;
}

}  // namespace

// A pass deals the epoch's order, from `start` on, to the ranks in turn.
struct DistributedSampler::State {
  std::size_t size;
  std::size_t rank;
  std::size_t ranks;
  SamplerOptions options;

  SamplerPosition start{};
  bool begun = false;  // If not, `start` is that of the next pass.
  std::vector<std::size_t> mine{};
  std::size_t batch_size = 0;
  std::size_t handed_out = 0;

  // After each rank has used this many samples of the pass.
  SamplerPosition after(std::size_t samples) const {
    if (!begun) return start;
    const std::uint64_t used = start.samples + (samples * ranks);
    return used < size ? SamplerPosition{start.epoch, used} : SamplerPosition{start.epoch + 1, 0};
  }
};

DistributedSampler::DistributedSampler(std::size_t dataset_size, const World& world,
                                       const SamplerOptions& options)
    : state_(std::make_shared<State>(State{dataset_size, static_cast<std::size_t>(world.rank()),
                                           static_cast<std::size_t>(world.size()), options})) {}

std::size_t DistributedSampler::dataset_size() const { return state_->size; }

const SamplerOptions& DistributedSampler::options() const { return state_->options; }

SamplerPosition DistributedSampler::position_after(std::size_t batches) const {
  return state_->after(batches * state_->batch_size);
}

void DistributedSampler::seek(SamplerPosition position) {
  if (position.samples > state_->size) {
    throw Error(c10::str("cannot resume after ", position.samples,
                         " samples of a dataset that has ", state_->size));
  }
  state_->start = position;
  state_->begun = false;
}

void DistributedSampler::reset(std::optional<std::size_t> new_size) {
  State& state = *state_;
  state.size = new_size.value_or(state.size);
  if (std::exchange(state.begun, true)) state.start = {state.start.epoch + 1, 0};
  const std::vector<std::size_t> order = order_of(state.size, state.options, state.start.epoch);
  state.mine.clear();
  for (std::size_t i = state.start.samples + state.rank; i < state.size; i += state.ranks) {
    state.mine.push_back(order[i]);
  }
  state.handed_out = 0;
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  State& state = *state_;
  if (batch_size == 0) throw Error("the batch size must be at least 1");
  if (!state.begun) reset();
  state.batch_size = batch_size;
  if (state.handed_out >= state.mine.size()) return std::nullopt;
  const auto first = state.mine.begin() + static_cast<std::ptrdiff_t>(state.handed_out);
  const std::size_t count = std::min(batch_size, state.mine.size() - state.handed_out);
  state.handed_out += batch_size;
  return std::vector(first, first + static_cast<std::ptrdiff_t>(count));
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  const SamplerPosition position = state_->after(state_->handed_out);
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
