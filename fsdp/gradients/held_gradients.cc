#include "lockstep/fsdp/gradients/held_gradients.h"

#include <ATen/ops/_unique.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <map>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !is_paged(tensor) && !tensor.is_neg() &&
         !tensor.is_conj() && !tensor._is_zerotensor();
}

// Whether it can be copied to its place in the flat as one run of memory.
bool lies_as_in_flat(const at::Tensor& gradient, const Parameter& parameter) {
  return is_plain_memory(gradient) && gradient.strides().equals(parameter.box_strides);
}

// `dense` may be undefined. The rows that `sparse` touches are summed in a small tensor of their
// own, and the rest stay where they are.
void add_parameter(const Parameter& parameter, const at::Tensor& dense,
                   std::span<const HeldGradient> sparse, std::int64_t element_size,
                   FragmentedGradients& out) {
  const std::int64_t start = parameter.range.begin * element_size;
  std::int64_t done = 0;
  const auto add_dense_until = [&](std::int64_t end) {
    if (!dense.defined() || end == done) return;
    out.fragments.push_back(
        {start + done, end - done, static_cast<const std::byte*>(dense.const_data_ptr()) + done});
  };
  if (dense.defined()) out.memory.push_back(dense);
  if (!sparse.empty()) {
    std::vector<at::Tensor> indices;
    std::vector<at::Tensor> values;
    for (const HeldGradient& one : sparse) {
      indices.push_back(one.gradient._indices()[0]);
      values.push_back(one.gradient._values());
    }
    const auto [rows, places] =
        at::_unique(at::cat(indices), /*sorted=*/true, /*return_inverse=*/true);
    std::vector<std::int64_t> shape = parameter.tensor.sizes().vec();
    shape[0] = rows.numel();
    const at::Tensor sums =
        dense.defined() ? dense.index_select(0, rows).contiguous() : values[0].new_zeros(shape);
    sums.index_add_(0, places, at::cat(values));
    out.memory.push_back(sums);
    const std::int64_t row_bytes = parameter.range.size() / parameter.tensor.size(0) * element_size;
    const auto* sum = static_cast<const std::byte*>(sums.const_data_ptr());
    for (const std::int64_t row : std::span(rows.const_data_ptr<std::int64_t>(), rows.numel())) {
      add_dense_until(row * row_bytes);
      out.fragments.push_back({start + (row * row_bytes), row_bytes, sum});
      sum += row_bytes;
      done = (row + 1) * row_bytes;
    }
  }
  add_dense_until(parameter.range.size() * element_size);
}

}  // namespace

void add_to_buffer(const Layout& layout, std::span<const HeldGradient> held,
                   const at::Tensor& whole, bool is_new) {
  std::map<std::int64_t, const HeldGradient*> together;  // By where they begin.
  std::vector<const HeldGradient*> others;
  for (const HeldGradient& one : held) {
    const Parameter& parameter = layout.parameters[one.parameter];
    if (parameter.range.size() == 0) continue;
    if (!lies_as_in_flat(one.gradient, parameter) ||
        !together.emplace(parameter.range.begin, &one).second) {
      others.push_back(&one);
    }
  }
  std::vector<kernels::Assignment> assignments;
  std::int64_t covered = 0;
  const auto zero_until = [&](std::int64_t end) {
    if (is_new && covered < end) assignments.push_back({.out = whole.slice(0, covered, end)});
  };
  for (const auto& [begin, one] : together) {
    zero_until(begin);
    const std::int64_t count = one->gradient.numel();
    assignments.push_back({.out = whole.narrow(0, begin, count),
                           .in = one->gradient.as_strided({count}, {1}),
                           .adds = !is_new});
    covered = begin + count;
  }
  zero_until(whole.numel());
  kernels::assign(assignments);
  for (const HeldGradient* one : others) {
    layout.parameters[one->parameter].in(whole).add_(one->gradient);
  }
}

bool needs_sums(std::span<const HeldGradient> held) {
  absl::flat_hash_set<int> seen;
  return std::ranges::any_of(held, [&](const HeldGradient& one) {
    return one.gradient.is_sparse() || !seen.insert(one.parameter).second;
  });
}

bool can_fragment(const Layout& layout, std::span<const HeldGradient> held) {
  absl::flat_hash_set<int> has_dense;
  return std::ranges::all_of(held, [&](const HeldGradient& one) {
    const Parameter& parameter = layout.parameters[one.parameter];
    const at::Tensor& gradient = one.gradient;
    if (gradient.scalar_type() != layout.flat_of(one.parameter).reduce_dtype) return false;
    if (gradient.is_sparse()) {
      return gradient.sparse_dim() == 1 && parameter.tensor.is_contiguous() &&
             parameter.range.size() > 0;
    }
    return lies_as_in_flat(gradient, parameter) && has_dense.insert(one.parameter).second;
  });
}

FragmentedGradients fragment(const Layout& layout, std::vector<HeldGradient> held) {
  std::ranges::stable_sort(held, {}, [&](const HeldGradient& one) {
    return std::tuple(layout.parameters[one.parameter].range.begin, one.parameter,
                      one.gradient.is_sparse());
  });
  FragmentedGradients out;
  for (auto next = held.begin(); next != held.end();) {
    const HeldGradient& first = *next;
    const bool has_dense = !first.gradient.is_sparse();
    const auto sparse = has_dense ? next + 1 : next;
    while (next != held.end() && next->parameter == first.parameter) ++next;
    add_parameter(layout.parameters[first.parameter], has_dense ? first.gradient : at::Tensor(),
                  {sparse, next}, first.gradient.element_size(), out);
  }
  return out;
}

}  // namespace lockstep::internal
