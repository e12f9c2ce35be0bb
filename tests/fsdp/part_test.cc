// Parts of a tensor, against lists of their elements.

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <algorithm>
#include <vector>

#include "lockstep/fsdp/layout/part.h"
#include "lockstep/tests/support/dice.h"

namespace lockstep::testing {
namespace {

using internal::Box;
using internal::Part;
using internal::Range;

Range random_range(Dice& dice, std::int64_t size) {
  const std::int64_t a = dice.below(size + 1);
  const std::int64_t b = dice.below(size + 1);
  return {std::min(a, b), std::max(a, b)};
}

struct Listed {
  Part part;
  at::Tensor elements;
};

Listed random_part(Dice& dice, std::int64_t rows, std::int64_t width) {
  const Box box = dice.one_in(3) ? Box() : Box{width, random_range(dice, width)};
  const at::Tensor all = at::arange(rows * width).view({-1, box.width});
  const at::Tensor in_box = all.slice(1, box.columns.begin, box.columns.end).flatten();
  const Range range = random_range(dice, in_box.numel());
  return {Part::of(box, range), in_box.slice(0, range.begin, range.end).clone()};
}

TEST(Part, OverlapsAreExtractedAndInserted) {
  Dice dice(1);
  for (int run = 0; run < runs_or(2000); ++run) {
    const std::int64_t rows = 1 + dice.below(5);
    const std::int64_t width = 1 + dice.below(6);
    const Listed from = random_part(dice, rows, width);
    const Listed to = random_part(dice, rows, width);
    ASSERT_EQ(from.part.size(), from.elements.numel());

    const Part common = from.part.overlap(to.part);
    const at::Tensor is_common = at::isin(to.elements, from.elements);
    const at::Tensor sent = from.part.extract(common, from.elements);
    ASSERT_TRUE(sent.equal(to.elements.masked_select(is_common))) << run;
    const at::Tensor received = at::full_like(to.elements, -1);
    to.part.insert(to.part.overlap(from.part), sent, received);
    ASSERT_TRUE(received.equal(to.elements.where(is_common, -1))) << run;
  }
}

}  // namespace
}  // namespace lockstep::testing
