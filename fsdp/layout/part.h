// Which of a tensor's elements a rank has, or wants.

#pragma once

#include <ATen/core/Tensor.h>
#include <algorithm>
#include <cstdint>
#include <vector>

#include "lockstep/offload/slab.h"

namespace lockstep::internal {

// Elements [begin, end) of a flat, or of a tensor in the order of its memory.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const Range&) const = default;

  std::int64_t size() const { return end - begin; }
  // The part of this range that lies in `other`. If there is none, an empty range inside `other`.
  Range within(const Range& other) const {
    return {std::clamp(begin, other.begin, other.end), std::clamp(end, other.begin, other.end)};
  }
  // This range's overlap with `present`, as a view of the tensor that has `present`.
  at::Tensor view(const at::Tensor& tensor, const Range& present) const {
    const Range overlap = within(present);
    return tensor.narrow(0, overlap.begin - present.begin, overlap.size());
  }
  Slab view(const Slab& slab, const Range& present) const {
    const Range overlap = within(present);
    return slab.narrow(overlap.begin - present.begin, overlap.size());
  }
};

// What is left of a tensor that is cut along one dimension. Seen as rows of `width` elements in the
// order of its memory, that is some columns of each row. By default, nothing is cut.
struct Box {
  std::int64_t width = 1;
  Range columns{0, 1};

  bool operator==(const Box&) const = default;

  bool is_cut() const { return columns.size() != width; }
  // How many of the box's elements come before an element of the whole tensor.
  std::int64_t count_before(std::int64_t element) const {
    return (element / width * columns.size()) + Range{0, element % width}.within(columns).size();
  }
};

// The elements of `box` that lie in `range` of the whole tensor. A rank keeps them end to end, in a
// tensor of one dimension. Parts that meet are of one tensor, and so cut at one width or not at
// all.
struct Part {
  Box box{};
  Range range{};

  // Some of a box's elements, counted within the box.
  static Part of(const Box& box, const Range& within_box);

  bool operator==(const Part&) const = default;

  std::int64_t size() const { return box.count_before(range.end) - box.count_before(range.begin); }
  Part overlap(const Part& other) const;
  // How many of its elements come before those of a part that lies within it.
  std::int64_t count_before(const Part& inner) const {
    return inner.size() == 0 ? 0 : Part{box, {range.begin, inner.range.begin}}.size();
  }

  // These are given this part's `values`, and a part that lies within it.
  // Whether the inner one's elements are one run here, and that run.
  bool is_run(const Part& inner) const { return inner.box == box || inner.size() == 0; }
  at::Tensor run(const Part& inner, const at::Tensor& values) const;
  // Its elements end to end: that run, or else a copy.
  at::Tensor extract(const Part& inner, const at::Tensor& values) const;
  void insert(const Part& inner, const at::Tensor& inner_values, const at::Tensor& values) const;
};

}  // namespace lockstep::internal
