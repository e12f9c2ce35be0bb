#include "lockstep/operators/grouped_linear.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <algorithm>
#include <cstdint>
#include <vector>

#include "lockstep/operators/common.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

// Elsewhere _grouped_mm refuses, or waits for the GPU to learn the counts, which are known here.
bool suits_grouped_mm(const at::Tensor& rows, std::int64_t other_width, const at::Tensor& ends) {
  const auto is_aligned = [&](std::int64_t elements) {
    return elements > 0 && elements * rows.element_size() % 16 == 0;
  };
  return ends.numel() > 0 && rows.size(0) > 0 && is_aligned(rows.size(1)) &&
         is_aligned(other_width) &&
         (rows.is_cpu() ? rows.scalar_type() != at::kDouble : rows.scalar_type() == at::kBFloat16);
}

// `matrices` is [groups, inputs, outputs].
at::Tensor multiply(const at::Tensor& rows, const at::Tensor& matrices, at::IntArrayRef counts,
                    const at::Tensor& ends) {
  if (suits_grouped_mm(rows, matrices.size(2), ends))
    return at::_grouped_mm(rows, matrices, ends.to(at::kInt));
  at::Tensor out = rows.new_empty({rows.size(0), matrices.size(2)});
  std::vector<at::Tensor> outs = out.split_with_sizes(counts);
  const std::vector<at::Tensor> groups = rows.split_with_sizes(counts);
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) at::mm_out(outs[i], groups[i], matrices[i]);
  return out;
}

at::Tensor weight_gradient(const at::Tensor& gradient, const at::Tensor& rows,
                           at::IntArrayRef counts, const at::Tensor& ends) {
  if (suits_grouped_mm(rows, gradient.size(1), ends)) {
    at::Tensor all = at::_grouped_mm(gradient.t(), rows, ends.to(at::kInt));
    // A GPU may leave an empty group's result unwritten.
    if (all.is_cpu() || std::ranges::count(counts, 0) == 0) return all;
    return all.masked_fill_(ends.diff(1, 0, ends.new_zeros({1})).eq(0).view({-1, 1, 1}), 0);
  }
  at::Tensor all = rows.new_empty({std::ssize(counts), gradient.size(1), rows.size(1)});
  std::vector<at::Tensor> outs = all.unbind();
  const std::vector<at::Tensor> gradients = gradient.split_with_sizes(counts);
  const std::vector<at::Tensor> groups = rows.split_with_sizes(counts);
  for (std::size_t i = 0; i < groups.size(); ++i) at::mm_out(outs[i], gradients[i].t(), groups[i]);
  return all;
}

struct GroupedLinear : autograd::Function<GroupedLinear> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, at::IntArrayRef counts,
                            const at::Tensor& ends) {
    context->save_for_backward({rows, weight, ends});
    context->saved_data["counts"] = counts;
    return multiply(rows, weight.transpose(1, 2), counts, ends);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    Requirements("Experts").first_derivative();
    const autograd::variable_list saved = context->get_saved_variables();
    const std::vector<std::int64_t> counts = context->saved_data["counts"].toIntVector();
    const at::Tensor gradient = gradients[0].contiguous();
    autograd::variable_list results(4);
    if (context->needs_input_grad(0))
      results[0] =
          dispatch<multiply>("lockstep::grouped_multiply", gradient, saved[1], counts, saved[2]);
    if (context->needs_input_grad(1))
      results[1] = weight_gradient(gradient, saved[0], counts, saved[2]);
    return results;
  }
};

at::Tensor apply_linear(const at::Tensor& rows, const at::Tensor& weight, at::IntArrayRef counts,
                        const at::Tensor& ends) {
  const c10::DeviceType device = rows.device().type();
  const bool autocasts =
      at::autocast::is_autocast_enabled(device) && rows.scalar_type() != at::kDouble;
  const auto prepared = [&](const at::Tensor& operand) {
    return (autocasts ? operand.to(at::autocast::get_autocast_dtype(device)) : operand)
        .contiguous();
  };
  Requirements("Experts")(autocasts || rows.dtype() == weight.dtype(),
                          "rows and weights of one dtype, not ", rows.dtype(), " and ",
                          weight.dtype());
  return GroupedLinear::apply(prepared(rows), prepared(weight), counts, ends);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("grouped_linear(Tensor rows, Tensor weight, int[] counts, Tensor ends) -> Tensor",
              apply_linear);
  library.def("grouped_multiply", multiply);
}

at::Tensor grouped_linear(const at::Tensor& rows, const at::Tensor& weight, at::IntArrayRef counts,
                          const at::Tensor& ends) {
  return dispatch<apply_linear>("lockstep::grouped_linear", rows, weight, counts, ends);
}

}  // namespace lockstep::internal
