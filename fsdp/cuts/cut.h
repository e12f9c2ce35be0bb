#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <vector>

namespace lockstep::internal {

// How a tensor is divided among the members of a team. Its `dimension` is `groups` runs, as a fused
// QKV has three. Each run is `pieces` equal pieces, and a member has some consecutive ones of each.
struct Cut {
  // Pieces that divide evenly count as one for each member, so that equal cuts compare equal.
  static Cut of(std::int64_t dimension, std::int64_t groups, std::int64_t pieces, int members) {
    return {dimension, groups, pieces % members == 0 ? members : pieces};
  }

  bool operator==(const Cut&) const = default;

  Cut along(std::int64_t other) const { return {other, groups, pieces}; }
  // Where a member's part of each run begins, if the whole dimension has this `size`.
  std::int64_t begin(std::int64_t size, int member, int members) const {
    return size / groups / pieces * (pieces * member / members);
  }
  std::int64_t part_size(std::int64_t size, int member, int members) const {
    return groups * (begin(size, member + 1, members) - begin(size, member, members));
  }
  std::vector<std::int64_t> part_shape(at::IntArrayRef whole, int member, int members) const {
    std::vector<std::int64_t> shape = whole.vec();
    shape[dimension] = part_size(whole[dimension], member, members);
    return shape;
  }

  // A view of a whole or a part, with a dimension for the runs.
  at::Tensor by_groups(const at::Tensor& tensor) const {
    return tensor.unflatten(dimension, {groups, tensor.size(dimension) / groups});
  }
  // A member's part, as such a view.
  at::Tensor place_in(const at::Tensor& whole, int member, int members) const {
    const std::int64_t size = whole.size(dimension);
    return by_groups(whole).slice(dimension + 1, begin(size, member, members),
                                  begin(size, member + 1, members));
  }
  // The same in the part's shape, which may take a copy.
  at::Tensor part_of(const at::Tensor& whole, int member, int members) const {
    return place_in(whole, member, members).flatten(dimension, dimension + 1);
  }

  std::int64_t dimension = 0;
  std::int64_t groups = 1;
  std::int64_t pieces = 1;
};

}  // namespace lockstep::internal
