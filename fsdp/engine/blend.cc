#include "lockstep/fsdp/engine/blend.h"

#include <ATen/ops/empty.h>
#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/fsdp/transfer/assemble.h"

namespace lockstep::internal {
namespace {

// For each of the model's parameters, the other's of the same name.
std::vector<int> namesakes(const Layout& model, const Layout& other) {
  std::map<std::string_view, int> by_name;
  for (int i = 0; i < other.parameter_count(); ++i) by_name.emplace(other.parameters[i].name, i);
  std::vector<int> found;
  for (const Parameter& parameter : model.parameters) {
    const auto namesake = by_name.find(parameter.name);
    if (namesake == by_name.end() ||
        other.parameters[namesake->second].whole_shape != parameter.whole_shape) {
      throw Error(c10::str("lerp_ needs a model with '", parameter.name, "' of shape ",
                           at::IntArrayRef(parameter.whole_shape)));
    }
    found.push_back(namesake->second);
  }
  return found;
}

// On every rank, which all must conclude alike without looking at each.
bool is_sharded_alike(const ModelContext& model, int mine, const ModelContext& other, int theirs) {
  const Parameter& a = model.layout.parameters[mine];
  const Parameter& b = other.layout.parameters[theirs];
  return model.layout.unit_of(mine).shard == other.layout.unit_of(theirs).shard &&
         model.layout.unit_of(mine).boxed == other.layout.unit_of(theirs).boxed &&
         a.is_spread == b.is_spread && a.whole_strides == b.whole_strides &&
         model.settings.pipeline == other.settings.pipeline &&
         model.layout.unit_of(mine).stages == other.layout.unit_of(theirs).stages &&
         a.cut == b.cut && a.slot == b.slot &&
         model.layout.flat_of(mine).numel == other.layout.flat_of(theirs).numel;
}

// Collective. The other's values for the elements of a parameter that this rank owns.
at::Tensor matching_elements(const ModelContext& model, int mine, ModelContext& other, int theirs) {
  const Slab shard = other.layout.shard_of(theirs);
  if (!is_sharded_alike(model, mine, other, theirs)) {
    const Parameter& shapes = model.layout.parameters[mine];
    return Part{{}, {0, shapes.whole_size()}}.extract(
        model.layout.part_of(mine, model.runtime.rank()),
        shapes.elements_of(assemble(other, theirs, shard)));
  }
  if (shard.tier() == Tier::kDevice) return shard.memory();
  at::Tensor values = at::empty({shard.numel()}, shard.dtype());
  if (shard.numel() > 0) other.offloader->load(Stream::kCompute, values, shard);
  return values;
}

}  // namespace

void check_blend(const ModelState& model, const ModelState& end) {
  if (&model.context.runtime != &end.context.runtime || &model == &end)
    throw Error("lerp_ needs another model of the same world");
  for (const ModelState* each : {&model, &end}) {
    each->context.require_values();
    each->module.require_same_parameters();
  }
  model.shards.check_changeable();
  namesakes(model.context.layout, end.context.layout);
}

void blend(ModelState& model, const ModelState& end, double weight) {
  const Layout& layout = model.context.layout;
  Offloader& offloader = *model.context.offloader;
  const std::vector<int> theirs = namesakes(layout, end.context.layout);
  Uses uses;
  for (const Flat& flat : layout.flats) uses.writes.push_back(flat.shard.use());
  for (const Flat& flat : end.context.layout.flats) uses.reads.push_back(flat.shard.use());
  model.shards.change("lerp", uses, all_indices(layout.flat_count()), [&] {
    for (int i = 0; i < layout.parameter_count(); ++i) {
      layout.parameters[i].tensor.unsafeGetTensorImpl()->bump_version();
      const Job job{{layout.shard_of(i), Access::kUpdate}};
      const at::Tensor values = matching_elements(model.context, i, end.context, theirs[i]);
      offloader.sweep({&job, 1}, [&](std::span<const Chunk> chunks) {
        const at::Tensor& own = chunks[0].tensors[0];
        const at::Tensor other = values.narrow(0, chunks[0].begin, own.numel()).to(own.options());
        own.is_floating_point() ? own.lerp_(other, weight) : own.copy_(other);
      });
    }
  });
}

}  // namespace lockstep::internal
