#include "lockstep/join/sampler_state.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>
#include <utility>

namespace lockstep::internal {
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

std::size_t SamplerState::samples_in(std::size_t batches) const {
  if (!begun) return 0;
  const std::size_t known = std::min(batches, batch_ends.size());
  return (known == 0 ? 0 : batch_ends[known - 1]) + ((batches - known) * batch_size);
}

UsedSamples SamplerState::after(std::span<const TeamProgress> by_team) const {
  if (size == 0) return {{epoch, 0}};
  const auto [earliest, latest] = std::ranges::minmax(by_team, {}, &TeamProgress::epoch);
  const std::uint64_t start_reach = start.position.samples + start.later.size();
  const std::uint64_t last_epoch =
      std::max(latest.epoch, start.position.epoch + (start_reach / size));
  std::optional<SamplerPosition> gap;
  std::vector<bool> later;
  for (std::uint64_t each = earliest.epoch; each <= last_epoch; ++each) {
    for (std::size_t place = 0, dealt = 0; place < size; ++place) {
      bool is_used = was_used(each, place);
      if (!is_used) {
        const TeamProgress& owner = by_team[dealt % teams];
        is_used = owner.epoch > each || (owner.epoch == each && dealt / teams < owner.samples);
        ++dealt;
      }
      if (!is_used && !gap) gap = {each, place};
      if (gap) later.push_back(is_used);
    }
  }
  while (!later.empty() && !later.back()) later.pop_back();
  return {gap.value_or(SamplerPosition{last_epoch + 1, 0}), std::move(later)};
}

SamplerPosition SamplerState::after_equal(std::size_t batches) const {
  const std::size_t samples = samples_in(batches);
  const std::uint64_t passed = (epoch - start.position.epoch) * size;
  const bool has_gaps =
      !start.later.empty() && start.position.samples + start.later.size() > passed;
  if (has_gaps || (samples > 0 && first_batch_size->differs)) {
    throw Error(
        "ranks have used different batch sizes in this epoch, so one rank's position would skip or "
        "repeat samples. Add the sampler to a Checkpointer, which asks every rank");
  }
  const std::uint64_t used = (passed == 0 ? start.position.samples : 0) + (samples * teams);
  return !begun || used < size ? SamplerPosition{epoch, used} : SamplerPosition{epoch + 1, 0};
}

void SamplerState::seek(UsedSamples used) {
  if (used.position.samples > size) {
    throw Error(c10::str("cannot resume after ", used.position.samples,
                         " samples of a dataset that has ", size));
  }
  start = std::move(used);
  epoch = start.position.epoch;
  begun = false;
}

void SamplerState::begin_pass() {
  if (std::exchange(begun, true)) ++epoch;
  const std::vector<std::size_t> samples = order_of(size, options, epoch);
  mine.clear();
  batch_ends.clear();
  for (std::size_t place = 0, dealt = 0; place < size; ++place) {
    if (!was_used(epoch, place) && dealt++ % teams == team) mine.push_back(samples[place]);
  }
}

bool SamplerState::was_used(std::uint64_t in_epoch, std::size_t place) const {
  const auto& [position, later] = start;
  if (in_epoch == position.epoch && place < position.samples) return true;
  const std::uint64_t index = ((in_epoch - position.epoch) * size) + place - position.samples;
  return index < later.size() && later[index];
}

}  // namespace lockstep::internal
