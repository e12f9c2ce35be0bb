#include "lockstep/fsdp/layout/layout.h"

#include <c10/util/strides.h>

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <numeric>
#include <utility>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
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

std::vector<std::int64_t> row_major_strides(at::IntArrayRef shape) {
  const auto strides = c10::contiguous_strides(shape);
  return {strides.begin(), strides.end()};
}

// A parameter that is not cut keeps a memory format such as channels-last.
Parameter shapes_of(const NamedTensor& named, const Unit& unit, const Settings& settings) {
  const at::Tensor& tensor = named.tensor;
  Parameter parameter;
  parameter.name = named.name;
  parameter.tensor = tensor;
  parameter.whole_shape = parameter.box_shape = tensor.sizes().vec();
  parameter.cut = settings.cut_of(tensor);
  parameter.is_spread = unit.is_spread;
  if (const std::optional<Cut> boxing = parameter.boxing(unit.boxed.size()))
    parameter.box_shape =
        boxing->part_shape(tensor.sizes(), unit.boxed.coordinate(settings.rank), unit.boxed.size());
  const bool keeps_strides = !parameter.is_boxed() && tensor.is_non_overlapping_and_dense();
  parameter.whole_strides =
      keeps_strides ? tensor.strides().vec() : row_major_strides(tensor.sizes());
  parameter.box_strides =
      keeps_strides ? parameter.whole_strides : row_major_strides(parameter.box_shape);
  return parameter;
}

std::int64_t size_of(const Parameter& parameter, const Box& box) {
  return box.count_before(parameter.whole_size());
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
         a.reduce_dtype == b.reduce_dtype && a.trainable == b.trainable && a.fp8 == b.fp8;
}

}  // namespace

std::vector<int> all_indices(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

std::int64_t Parameter::whole_size() const { return c10::multiply_integers(whole_shape); }

bool Parameter::is_row_major() const { return is_boxed() || tensor.is_contiguous(); }

Box Parameter::box(int member, int members) const {
  const std::optional<Cut> how = boxing(members);
  if (!how || whole_size() == 0) return {};
  const std::int64_t size = whole_shape[how->dimension];
  const std::int64_t stride = whole_strides[how->dimension];
  return {
      size / how->groups * stride,
      {how->begin(size, member, members) * stride, how->begin(size, member + 1, members) * stride}};
}

at::Tensor Parameter::elements_of(const at::Tensor& whole) const {
  if (whole.strides().equals(whole_strides)) return whole.as_strided({whole.numel()}, {1});
  at::Tensor elements = at::empty({whole.numel()}, whole.options());
  in_whole_shape(elements).copy_(whole);
  return elements;
}

Layout::Layout(const UnitPlan& plan, const Settings& settings)
    : parameters(plan.parameters.size()),

      pipeline_axis_(settings.pipeline) {
  for (int i = 0; i < parameter_count(); ++i) {
    indices_[plan.parameters[i].unsafeGetTensorImpl()] = i;
  }
  for (const auto& [path, members, stages, is_spread] : plan.units) {
    const MixedPrecisionPolicy& policy = settings.units[units.size()].precision;
    units.push_back({path, path.empty() ? "the root unit" : absl::StrCat("unit '", path, "'")});
    Unit& unit = units.back();
    unit.stages = stages;
    unit.is_spread = is_spread;
    unit.shard = is_spread ? settings.expert_shard : settings.shard;
    unit.boxed = is_spread ? settings.expert : settings.tensor;
    unit.is_here = std::ranges::count(stages, settings.stage()) > 0;
    if (pipeline_axis_.size() > 1)
      absl::StrAppend(&unit.name, " of stage ", absl::StrJoin(stages, " and "));
    for (const NamedTensor& parameter : members) add_to_unit(parameter, policy, settings);
  }
  for (const auto& [weight, a, b] : plan.lora.targets()) {
    const Adapter adapter{*find(a), *find(b), scale_of(*settings.lora),
                          settings.lora->fan_in_fan_out() ? 0 : 1};
    parameters[*find(weight)].adapter = adapter;
    parameters[adapter.a].is_adapter = parameters[adapter.b].is_adapter = true;
  }
  for (const ExpertsLayer& layer : plan.experts) {
    for (const ExpertWeight& weight : layer.weights) {
      if (const std::optional<int> index = find(weight.values))
        parameters[*index].stored_as = weight.stored_as;
    }
  }
  for (Flat& flat : flats) {
    Unit& unit = units[flat.unit];
    flat.numel =
        round_up(std::max<std::int64_t>(flat.numel, 1), alignment(flat) * unit.shard.size());
    if (!unit.is_here) continue;
    const std::int64_t begin = share_of(flat) * unit.shard.coordinate(settings.rank);
    flat.owned = {begin, begin + share_of(flat)};
    if (!flat.is_its_own_shard()) unit.bytes += flat.bytes(flat.compute_dtype);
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
      members, [&](int member) { return parameters[member].slot.end <= element; });
  return found == members.end() ? members.back() : *found;
}

Part Layout::part_of(int parameter, int rank) const {
  const Parameter& whole = parameters[parameter];
  const Unit& unit = unit_of(parameter);
  if (std::ranges::count(unit.stages, pipeline_axis_.coordinate(rank)) == 0) return {};
  const Box box = whole.box(unit.boxed.coordinate(rank), unit.boxed.size());
  const std::int64_t share = share_of(flat_of(parameter));
  const std::int64_t begin = (share * unit.shard.coordinate(rank)) - whole.range.begin;
  return Part::of(box, Range{begin, begin + share}.within({0, size_of(whole, box)}));
}

int Layout::unit_at(const std::string& path) const {
  auto found = std::ranges::find_if(
      units, [&](const Unit& unit) { return unit.path == path && unit.is_here; });
  if (found == units.end()) found = std::ranges::find(units, path, &Unit::path);
  if (found == units.end()) throw Error(absl::StrCat("there is no unit at '", path, "'"));
  return static_cast<int>(found - units.begin());
}

void Layout::add_to_unit(const NamedTensor& parameter, const MixedPrecisionPolicy& policy,
                         const Settings& settings) {
  Unit& unit = units.back();
  Flat wanted = flat_for(parameter.tensor, unit_count() - 1, policy);
  wanted.tier = settings.tiers.shards;
  wanted.fp8 = settings.fp8_of(parameter.tensor);
  // Replicas sum where they send, and a sum in fp16 overflows.
  if (wanted.reduce_dtype == at::kHalf &&
      (settings.replicate.size() > 1 || unit.stages.size() > 1) &&
      (unit.shard.size() == 1 || settings.reduce_scatter))
    wanted.reduce_dtype = at::kFloat;
  auto place = std::ranges::find_if(unit.flats, [&](int i) { return can_share(flats[i], wanted); });
  if (place == unit.flats.end()) {
    place = unit.flats.insert(place, flat_count());
    flats.push_back(wanted);
  }
  Flat& flat = flats[*place];
  const std::int64_t begin = round_up(flat.numel, alignment(flat));
  const int index = indices_.at(parameter.tensor.unsafeGetTensorImpl());
  flat.parameters.push_back(index);
  Parameter& added = parameters[index] = shapes_of(parameter, unit, settings);
  added.flat = *place;
  added.range = {begin, begin + c10::multiply_integers(added.box_shape)};
  // The last member's box is never smaller than another's.
  added.slot = {begin, begin + size_of(added, added.box(unit.boxed.size() - 1, unit.boxed.size()))};
  flat.numel = added.slot.end;
}

}  // namespace lockstep::internal
