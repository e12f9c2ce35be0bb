#include "lockstep/collectives/transport/fragments.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "lockstep/kernels/streaming.h"

namespace lockstep::internal {
namespace {

// Shows `visit` the array that `fragments` make up, from `begin` on, a run at a time. It gets the
// run's place after `begin`, its data, which is null for zeros, and its length.
void for_each_run(std::span<const Fragment> fragments, std::int64_t begin, std::int64_t bytes,
                  absl::FunctionRef<void(std::int64_t, const std::byte*, std::int64_t)> visit) {
  const std::int64_t end = begin + bytes;
  auto next = std::ranges::partition_point(
      fragments, [&](const Fragment& one) { return one.offset + one.bytes <= begin; });
  std::int64_t done = begin;
  for (; next != fragments.end() && next->offset < end; ++next) {
    const std::int64_t first = std::max(done, next->offset);
    if (done < first) visit(done - begin, nullptr, first - done);
    done = std::min(end, next->offset + next->bytes);
    visit(first - begin, static_cast<const std::byte*>(next->data) + (first - next->offset),
          done - first);
  }
  if (done < end) visit(done - begin, nullptr, end - done);
}

// into = the floats of `fragments` + `other`
void add_floats(std::span<const Fragment> fragments, std::int64_t begin, std::int64_t bytes,
                const std::byte* other, std::byte* into) {
  for_each_run(
      fragments, begin, bytes, [&](std::int64_t at, const std::byte* run, std::int64_t length) {
        if (run == nullptr) {
          kernels::stream_copy(into + at, other + at, length);
        } else {
          kernels::stream_add(reinterpret_cast<float*>(into + at),
                              reinterpret_cast<const float*>(run),
                              reinterpret_cast<const float*>(other + at), length / sizeof(float));
        }
      });
}

}  // namespace

void read_fragments(std::span<const Fragment> fragments, std::int64_t begin, std::int64_t bytes,
                    std::byte* into) {
  for_each_run(fragments, begin, bytes,
               [&](std::int64_t at, const std::byte* run, std::int64_t length) {
                 if (run == nullptr) {
                   std::memset(into + at, 0, length);
                 } else {
                   std::memcpy(into + at, run, length);
                 }
               });
}

const std::byte* find_in_one_fragment(std::span<const Fragment> fragments, std::int64_t begin,
                                      std::int64_t bytes) {
  const std::byte* found = nullptr;
  for_each_run(fragments, begin, bytes,
               [&](std::int64_t /*at*/, const std::byte* run, std::int64_t length) {
                 if (length == bytes) found = run;
               });
  return found;
}

void PartReduction::take(std::int64_t offset, std::span<const std::byte> values, bool is_first,
                         bool is_last) const {
  const std::int64_t bytes = std::ssize(values);
  std::byte* result = static_cast<std::byte*>(into.data_ptr()) + offset;
  if (is_last && !adds && op == ReduceOp::kSum && into.scalar_type() == at::kFloat) {
    const Fragment so_far{begin + offset, bytes, total};
    add_floats(is_first ? own : std::span(&so_far, 1), begin + offset, bytes, values.data(),
               result);
    return;
  }
  const auto view = [&](const std::byte* data) {
    return at::from_blob(const_cast<std::byte*>(data), {bytes / into.element_size()},
                         into.scalar_type());
  };
  if (is_first) read_fragments(own, begin + offset, bytes, total);
  combine(view(total), view(values.data()), op);
  if (is_last && adds) view(result).add_(view(total));
  if (is_last && !adds) std::memcpy(result, total, bytes);
}

}  // namespace lockstep::internal
