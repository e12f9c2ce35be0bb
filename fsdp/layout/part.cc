#include "lockstep/fsdp/layout/part.h"

namespace lockstep::internal {
namespace {

std::int64_t place_in(const Part& part, std::int64_t element) {
  return part.box.count_before(element) - part.box.count_before(part.range.begin);
}

// A part that is cut, as views of the values of one that contains it: the end of its first row, its
// full rows, and the start of its last.
std::vector<at::Tensor> blocks(const Part& inner, const Part& outer, const at::Tensor& values) {
  const std::int64_t width = inner.box.width;
  const Range& columns = inner.box.columns;
  const std::int64_t first_full = (inner.range.begin + width - 1) / width;
  const std::int64_t end_full = inner.range.end / width;
  std::vector<at::Tensor> views;
  const auto add_row = [&](std::int64_t row) {
    const Range run =
        Range{(row * width) + columns.begin, (row * width) + columns.end}.within(inner.range);
    if (run.size() > 0) views.push_back(values.narrow(0, place_in(outer, run.begin), run.size()));
  };
  if (first_full > 0) add_row(first_full - 1);
  if (first_full < end_full) {
    views.push_back(values.as_strided(
        {end_full - first_full, columns.size()},
        {outer.box.is_cut() ? outer.box.columns.size() : width, 1},
        values.storage_offset() + place_in(outer, (first_full * width) + columns.begin)));
  }
  if (first_full <= end_full) add_row(end_full);
  return views;
}

void copy_blocks(const std::vector<at::Tensor>& into, const std::vector<at::Tensor>& from) {
  for (std::size_t i = 0; i < into.size(); ++i) into[i].copy_(from[i]);
}

}  // namespace

Part Part::of(const Box& box, const Range& within_box) {
  if (within_box.size() == 0) return {};
  const auto in_whole = [&](std::int64_t index) {
    return (index / box.columns.size() * box.width) + box.columns.begin +
           (index % box.columns.size());
  };
  return {box.is_cut() ? box : Box(),
          {in_whole(within_box.begin), in_whole(within_box.end - 1) + 1}};
}

Part Part::overlap(const Part& other) const {
  Box common = box.is_cut() ? box : other.box;
  if (box.is_cut() && other.box.is_cut()) common.columns = box.columns.within(other.box.columns);
  return {common, range.within(other.range)};
}

at::Tensor Part::run(const Part& inner, const at::Tensor& values) const {
  return values.narrow(0, count_before(inner), inner.size());
}

at::Tensor Part::extract(const Part& inner, const at::Tensor& values) const {
  if (is_run(inner)) return run(inner, values);
  at::Tensor packed = values.new_empty({inner.size()});
  copy_blocks(blocks(inner, inner, packed), blocks(inner, *this, values));
  return packed;
}

void Part::insert(const Part& inner, const at::Tensor& inner_values,
                  const at::Tensor& values) const {
  if (is_run(inner)) {
    run(inner, values).copy_(inner_values);
  } else {
    copy_blocks(blocks(inner, *this, values), blocks(inner, inner, inner_values));
  }
}

}  // namespace lockstep::internal
