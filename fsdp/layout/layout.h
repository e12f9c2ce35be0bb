// Where every parameter lies. Each rank owns one contiguous part of a flat, so an all-gather writes
// straight into the memory that operators read.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lockstep/fsdp/layout/adapter.h"
#include "lockstep/fsdp/layout/part.h"
#include "lockstep/fsdp/layout/settings.h"
#include "lockstep/fsdp/layout/unit_plan.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"

namespace lockstep::internal {

// Sums in half precision stop growing: in bf16, 256 + 1 is 256.
inline at::ScalarType at_least_float(at::ScalarType dtype) {
  return at::isReducedFloatingType(dtype) ? at::kFloat : dtype;
}

// A parameter has a whole shape, and this rank's flat has a *box* of it: all of it, unless it is
// cut over a team, or *spread*: of a stack of experts, a rank then has some experts.
struct Parameter {
  std::string name;
  at::Tensor tensor;     // The module's own, which keeps the whole shape.
  at::Tensor paged_box;  // What lies in the flat. If it is all, that is `tensor`.
  std::vector<std::int64_t> whole_shape;
  std::vector<std::int64_t> whole_strides;
  std::optional<Cut> cut;
  bool is_spread = false;
  std::vector<std::int64_t> box_shape;
  std::vector<std::int64_t> box_strides;
  int flat = 0;
  Range range;  // Of the box, in the flat.
  // From the same start, with room for the largest box, so that teammates' flats are alike.
  Range slot;
  std::optional<Adapter> adapter;
  bool is_adapter = false;             // Half of another parameter's.
  std::vector<std::string> stored_as;  // As in ExpertWeight.

  // How the ranks' boxes divide it, for either reason.
  std::optional<Cut> boxing(int members) const {
    return is_spread ? Cut::of(0, 1, whole_shape[0], members) : cut;
  }
  bool is_boxed() const { return cut || is_spread; }
  std::int64_t whole_size() const;
  bool is_row_major() const;
  // That of the `member`th of a team of `members`.
  Box box(int member, int members) const;

  // Elements that are given in one dimension, in the whole shape or in the box's.
  at::Tensor in_whole_shape(const at::Tensor& elements) const {
    return elements.as_strided(whole_shape, whole_strides);
  }
  at::Tensor in_box_shape(const at::Tensor& elements) const {
    return elements.as_strided(box_shape, box_strides);
  }
  // The reverse, for a tensor of the whole shape. It copies unless the strides are the same.
  at::Tensor elements_of(const at::Tensor& whole) const;
  // The box, as a view of a gathered flat.
  at::Tensor in(const at::Tensor& gathered) const {
    return in_box_shape(gathered.narrow(0, range.begin, range.size()));
  }
};

struct Flat {
  int unit = 0;
  at::ScalarType compute_dtype{};  // Of the gathered parameters.
  at::ScalarType master_dtype{};   // Of the shard and its gradient.
  at::ScalarType reduce_dtype{};   // Of gradients on their way.
  bool trainable = false;          // When it was sharded; requires_grad may change later.
  Tier tier{};                     // Of the shard and its gradient.
  std::int64_t numel = 0;          // With padding.
  std::vector<int> parameters{};
  Range owned{};                    // Empty if it is on other stages.
  std::optional<Fp8Scaling> fp8{};  // Of its weights' products.

  Slab shard{};
  Slab rounded_shard{};  // The shard in compute_dtype, if keeps_rounded_shard().
  c10::intrusive_ptr<PagedStorage> storage{};

  // Whatever changes the shard then rounds it too, so that gathers need no cast and fetch fewer
  // bytes. A frozen flat on the device is not worth the memory.
  bool keeps_rounded_shard() const {
    return at::isReducedFloatingType(compute_dtype) && c10::elementSize(master_dtype) > 2 &&
           (trainable || tier != Tier::kDevice);
  }
  // What a gather sends.
  const Slab& sent_shard() const { return keeps_rounded_shard() ? rounded_shard : shard; }
  // On one rank and without a cast or offloading, operators can read that itself.
  bool is_its_own_shard() const {
    return tier == Tier::kDevice && owned.size() == numel &&
           (compute_dtype == master_dtype || keeps_rounded_shard());
  }
  std::int64_t bytes(at::ScalarType dtype) const {
    return numel * static_cast<std::int64_t>(c10::elementSize(dtype));
  }
};

struct Unit {
  std::string path;
  std::string name;  // For messages.
  std::vector<int> flats{};
  std::int64_t bytes = 0;     // That gathering it takes.
  std::vector<int> stages{};  // That hold it. With several, it is tied.
  bool is_here = true;
  bool is_spread = false;
  Axis shard{};  // That its flats are sharded along.
  Axis boxed{};  // That its parameters' boxes differ along.
};

struct Layout {
  // Leaves the shards and storages unset.
  Layout(const UnitPlan& plan, const Settings& settings);

  std::optional<int> find(const at::Tensor& tensor) const;
  // Throws, naming `user`, unless `tensor` is one of the parameters.
  int index_of(const at::Tensor& tensor, const char* user) const;
  // The one that holds an element of a flat.
  int parameter_at(int flat, std::int64_t element) const;
  // Throws if there is no unit at `path`.
  int unit_at(const std::string& path) const;
  // The elements of a parameter that a rank of the world owns.
  Part part_of(int parameter, int rank) const;

  // The elements of a parameter that this rank owns, as a view of its flat's shard or the like.
  Slab owned_view(int parameter, const Slab& shard) const {
    return parameters[parameter].range.view(shard, flat_of(parameter).owned);
  }
  Slab shard_of(int parameter) const { return owned_view(parameter, flat_of(parameter).shard); }
  // Undefined if its flat keeps none.
  Slab rounded_shard_of(int parameter) const {
    const Slab& rounded = flat_of(parameter).rounded_shard;
    return rounded.defined() ? owned_view(parameter, rounded) : rounded;
  }
  const Flat& flat_of(int parameter) const { return flats[parameters[parameter].flat]; }
  const Unit& unit_of(int parameter) const { return units[flat_of(parameter).unit]; }
  // What each of its owners has of a flat.
  std::int64_t share_of(const Flat& flat) const {
    return flat.numel / units[flat.unit].shard.size();
  }
  // When it was sharded, and still.
  bool is_frozen(int parameter) const {
    return !flat_of(parameter).trainable && !parameters[parameter].tensor.requires_grad();
  }
  int parameter_count() const { return static_cast<int>(parameters.size()); }
  int flat_count() const { return static_cast<int>(flats.size()); }
  int unit_count() const { return static_cast<int>(units.size()); }

  std::vector<Parameter> parameters;  // In the module's order.
  std::vector<Flat> flats;
  std::vector<Unit> units;

 private:
  void add_to_unit(const NamedTensor& parameter, const MixedPrecisionPolicy& policy,
                   const Settings& settings);

  Axis pipeline_axis_;

  absl::flat_hash_map<const c10::TensorImpl*, int> indices_;
};

// 0, 1, ..., count - 1.
std::vector<int> all_indices(int count);

}  // namespace lockstep::internal
