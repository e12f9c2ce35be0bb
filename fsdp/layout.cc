#include "lockstep/fsdp/layout.h"

#include <c10/util/strides.h>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// What CUDA's allocator would give each parameter, and what fast kernels therefore assume.
constexpr std::int64_t kAlignmentBytes = 256;

std::int64_t round_up(std::int64_t value, std::int64_t step) {
  return (value + step - 1) / step * step;
}

std::int64_t alignment(const Flat& flat) {
  // In a file, no two parameters share a page, so that each can be read and written directly.
  const std::int64_t bytes = flat.tier == Tier::kFile ? kIoAlignment : kAlignmentBytes;
  const std::size_t narrowest =
      std::min(c10::elementSize(flat.compute_dtype), c10::elementSize(flat.master_dtype));
  return bytes / static_cast<std::int64_t>(narrowest);
}

// Keeps a memory format such as channels-last.
std::vector<std::int64_t> dense_strides(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor.strides().vec();
  const auto strides = c10::contiguous_strides(tensor.sizes());
  return {strides.begin(), strides.end()};
}

Flat flat_for(const at::Tensor& tensor, int unit, const MixedPrecisionPolicy& policy) {
  const at::ScalarType own = tensor.scalar_type();
  Flat flat{unit, own, own, own, tensor.requires_grad()};
  if (!tensor.is_floating_point()) return flat;
  flat.compute_dtype = policy.param_dtype().value_or(own);
  flat.reduce_dtype = policy.reduce_dtype().value_or(at_least_float(flat.compute_dtype));
  // Updates smaller than half precision can resolve would otherwise be lost.
  if (flat.trainable && at::isReducedFloatingType(own)) flat.master_dtype = at::kFloat;
  return flat;
}

bool can_share(const Flat& a, const Flat& b) {
  return a.compute_dtype == b.compute_dtype && a.master_dtype == b.master_dtype &&
         a.reduce_dtype == b.reduce_dtype && a.trainable == b.trainable;
}

}  // namespace

Layout::Layout(const UnitPlan& plan, const Settings& settings, int shard_rank)
    : parameters(plan.parameters.size()) {
  for (int i = 0; i < parameter_count(); ++i) {
    indices_[plan.parameters[i].unsafeGetTensorImpl()] = i;
  }
  for (const auto& [path, members] : plan.units) {
    const MixedPrecisionPolicy& policy = settings.units[units.size()].precision;
    units.push_back({path, path.empty() ? "the root unit" : absl::StrCat("unit '", path, "'")});
    for (const NamedTensor& parameter : members)
      add_to_unit(parameter, policy, settings.tiers.shards);
  }
  const std::int64_t shard_count = std::ssize(settings.shard_ranks);
  for (Flat& flat : flats) {
    flat.numel = round_up(std::max<std::int64_t>(flat.numel, 1), alignment(flat) * shard_count);
    const std::int64_t share = flat.numel / shard_count;
    flat.owned = {share * shard_rank, share * (shard_rank + 1)};
    if (!flat.is_its_own_shard()) units[flat.unit].bytes += flat.bytes(flat.compute_dtype);
  }
}

std::optional<int> Layout::find(const at::Tensor& tensor) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

int Layout::index_of(const at::Tensor& tensor, const char* user) const {
  if (const std::optional<int> index = find(tensor)) return *index;
  throw Error(absl::StrCat(user, " was given a tensor that is no parameter of this sharded model"));
}

int Layout::parameter_at(int flat, std::int64_t element) const {
  const std::vector<int>& members = flats[flat].parameters;
  const auto found = std::ranges::partition_point(
      members, [&](int member) { return parameters[member].range.end <= element; });
  return found == members.end() ? members.back() : *found;
}

int Layout::unit_at(const std::string& path) const {
  const auto found = std::ranges::find(units, path, &Unit::path);
  if (found == units.end()) throw Error(absl::StrCat("there is no unit at '", path, "'"));
  return static_cast<int>(found - units.begin());
}

void Layout::add_to_unit(const NamedTensor& parameter, const MixedPrecisionPolicy& policy,
                         Tier tier) {
  Unit& unit = units.back();
  Flat wanted = flat_for(parameter.tensor, unit_count() - 1, policy);
  wanted.tier = tier;
  auto place = std::ranges::find_if(unit.flats, [&](int i) { return can_share(flats[i], wanted); });
  if (place == unit.flats.end()) {
    place = unit.flats.insert(place, flat_count());
    flats.push_back(wanted);
  }
  Flat& flat = flats[*place];
  const std::int64_t begin = round_up(flat.numel, alignment(flat));
  flat.numel = begin + parameter.tensor.numel();
  const int index = indices_.at(parameter.tensor.unsafeGetTensorImpl());
  flat.parameters.push_back(index);
  parameters[index] = {parameter.name,
                       parameter.tensor,
                       *place,
                       {begin, flat.numel},
                       dense_strides(parameter.tensor)};
}

}  // namespace lockstep::internal
