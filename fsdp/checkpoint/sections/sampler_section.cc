#include "lockstep/fsdp/checkpoint/sections/sampler_section.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/join/sampler_state.h"

namespace lockstep::internal {
namespace {

constexpr std::size_t kBitsPerByte = 8;

// Checkpoints store it.
std::string order_of(const SamplerState& state) {
  return absl::StrCat(
      state.size, " samples ",
      state.options.shuffle() ? absl::StrCat("with seed ", state.options.seed()) : "in order");
}

std::string pack(const std::vector<bool>& bits) {
  std::vector<unsigned char> bytes((bits.size() + kBitsPerByte - 1) / kBitsPerByte);
  for (std::size_t i = 0; i < bits.size(); ++i) {
    if (bits[i]) bytes[i / kBitsPerByte] |= 1U << (i % kBitsPerByte);
  }
  return {bytes.begin(), bytes.end()};
}

std::vector<bool> unpack(const std::string& bytes) {
  std::vector<bool> bits(bytes.size() * kBitsPerByte);
  for (std::size_t i = 0; i < bits.size(); ++i) {
    bits[i] =
        (static_cast<unsigned char>(bytes[i / kBitsPerByte]) & (1U << (i % kBitsPerByte))) != 0;
  }
  while (!bits.empty() && !bits.back()) bits.pop_back();
  return bits;
}

std::size_t samples_used(const SamplerState& state, std::size_t batches, bool has_joined) {
  // A loop may reset its count before it joins.
  const std::size_t handed_out = state.samples_in(state.batch_ends.size());
  const bool ran_out = has_joined && batches == 0 && handed_out >= state.mine.size();
  return ran_out ? handed_out : state.samples_in(batches);
}

// Collective.
std::vector<TeamProgress> gather_progress(Runtime& runtime, const SamplerState& state,
                                          std::size_t used) {
  std::vector<double> table(2 * state.teams);
  if (state.leads_team) {
    table[2 * state.team] = static_cast<double>(state.epoch);
    table[(2 * state.team) + 1] = static_cast<double>(used);
  }
  table = runtime.channel().sum(table, "a sampler's position");
  std::vector<TeamProgress> by_team;
  for (std::size_t i = 0; i < table.size(); i += 2) {
    by_team.push_back(
        {static_cast<std::uint64_t>(table[i]), static_cast<std::size_t>(table[i + 1])});
  }
  return by_team;
}

UsedSamples stored_position(const std::string& prefix, const SamplerState& state,
                            const TensorStore& store) {
  const at::Tensor fields = store.read_whole(store.require(prefix + "position", {2}, at::kLong));
  UsedSamples used{{static_cast<std::uint64_t>(fields[0].item<std::int64_t>()),
                    static_cast<std::uint64_t>(fields[1].item<std::int64_t>())}};
  if (const StoredTensor* later = store.find(prefix + "later")) {
    used.later = unpack(bytes_of(store.read_whole(*later)));
  }
  const std::string order = bytes_of(store.read_whole(store.require(prefix + "order")));
  if ((used.position.samples > 0 || !used.later.empty()) && order != order_of(state)) {
    throw Error(absl::StrCat("'", store.path().string(), "' stopped within an epoch of ", order,
                             ", and the sampler now has ", order_of(state),
                             ". Restore those, or name the sampler in LoadOptions::skip"));
  }
  return used;
}

}  // namespace

Section sampler_section(const std::string& name, Runtime& runtime,
                        const DistributedSampler& sampler, std::function<std::size_t()> batches) {
  const std::string prefix = absl::StrCat("sampler/", name, "/");
  const auto collect = [=](Contents& contents) {
    contents.shared.push_back(
        {prefix + "order", tensor_of_bytes(order_of(SamplerState::of(sampler)))});
  };
  const auto prepare = [=](const OpenCheckpoint& open) -> Section::Restore {
    SamplerState& state = SamplerState::of(sampler);
    return [&state, used = stored_position(prefix, state, open.store)] { state.seek(used); };
  };
  const auto agree = [=, &runtime, batches = std::move(batches)](Contents& contents,
                                                                 const RankSet& active) {
    const SamplerState& state = SamplerState::of(sampler);
    const bool has_joined = std::ranges::count(active.list(), runtime.rank()) == 0;
    std::size_t used = 0;
    all_or_none(runtime, [&] { used = samples_used(state, batches(), has_joined); });
    const std::vector<TeamProgress> by_team = gather_progress(runtime, state, used);
    if (!contents.is_source) return;
    const auto [position, later] = state.after(by_team);
    const std::vector fields = {static_cast<std::int64_t>(position.epoch),
                                static_cast<std::int64_t>(position.samples)};
    contents.shared.push_back({prefix + "position", at::tensor(fields, at::kLong)});
    if (!later.empty()) contents.shared.push_back({prefix + "later", tensor_of_bytes(pack(later))});
  };
  return {.collect = collect, .prepare = prepare, .agree = agree};
}

}  // namespace lockstep::internal
