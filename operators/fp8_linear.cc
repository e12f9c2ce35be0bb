#include "lockstep/operators/fp8_linear.h"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/_unsafe_view.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <tuple>
#include <vector>

#include "lockstep/kernels/fp8_kernels.h"
#include "lockstep/operators/common.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;
using kernels::Fp8Matrix;

kernels::Fp8Format format_of(bool is_gradient, bool is_per_row) {
  return {is_gradient && !is_per_row, is_per_row};
}

at::Tensor as_rows(const at::Tensor& tensor) {
  const at::Tensor rows = tensor.reshape({-1, tensor.size(-1)});
  const bool is_aligned = rows.storage_offset() * rows.element_size() % 16 == 0;
  return is_aligned ? rows.contiguous() : rows.clone(at::MemoryFormat::Contiguous);
}

// The matrix in row-major order, however it lies.
std::tuple<at::Tensor, at::Tensor> cast_weight(const at::Tensor& matrix, bool is_per_row) {
  const bool is_turned = !matrix.is_contiguous();
  const auto [plain, transposed] =
      kernels::cast_to_fp8(as_rows(is_turned ? matrix.t() : matrix), format_of(false, is_per_row),
                           !is_turned, is_turned);
  const Fp8Matrix& wanted = is_turned ? transposed : plain;
  return {wanted.values, wanted.inverse_scales};
}

Fp8Matrix in_fp8(const at::Tensor& weight, bool is_per_row) {
  auto [values, inverse_scales] = dispatch<cast_weight>("lockstep::fp8_weight", weight, is_per_row);
  return {std::move(values), std::move(inverse_scales)};
}

// left times the transpose of right, which is the only order that a GPU takes.
at::Tensor multiply(const Fp8Matrix& left, const Fp8Matrix& right, at::ScalarType dtype,
                    bool is_forward = false) {
  // The CPU would not check.
  TORCH_INTERNAL_ASSERT(right.values.size(0) % kernels::kFp8Multiple == 0 &&
                        right.values.size(1) % kernels::kFp8Multiple == 0 &&
                        left.values.is_contiguous() && right.values.is_contiguous());
  const bool is_per_row = right.inverse_scales.dim() == 2;
  const auto product = [&](const at::Tensor& left_scales, const at::Tensor& right_scales) {
    return at::_scaled_mm(left.values, right.values.t(), left_scales, right_scales, {}, {},
                          is_per_row ? at::kBFloat16 : dtype, /*use_fast_accum=*/is_forward);
  };
  if (!is_per_row || is_forward)
    return product(left.inverse_scales, right.inverse_scales.t()).to(dtype);
  // A GPU's kernel for scales by row is slow unless it may add coarsely, which gradients do not
  // allow.
  const at::Tensor one = left.inverse_scales.new_ones({});
  return product(one, one).mul_(left.inverse_scales).mul_(right.inverse_scales.t()).to(dtype);
}

// In the order of the weight's memory.
at::Tensor to_weight(const Fp8Matrix& inputs, const Fp8Matrix& gradients,
                     const at::Tensor& weight) {
  return weight.stride(0) == 1 ? multiply(gradients, inputs, weight.scalar_type()).t()
                               : multiply(inputs, gradients, weight.scalar_type());
}

struct Fp8Product : autograd::Function<Fp8Product> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, kernels::Fp8Format format, bool trains) {
    const auto [plain, transposed] = kernels::cast_to_fp8(rows, format, true, trains);
    // Half the bytes that the input would take.
    context->save_for_backward({weight, transposed.values, transposed.inverse_scales});
    context->saved_data["is_per_row"] = format.is_per_row;
    return multiply(plain, in_fp8(weight.t(), format.is_per_row), rows.scalar_type(),
                    /*is_forward=*/true);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    Requirements("Fp8Options").first_derivative();
    const autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[0];
    const bool is_per_row = context->saved_data["is_per_row"].toBool();
    const auto [plain, transposed] =
        kernels::cast_to_fp8(as_rows(gradients[0]), format_of(true, is_per_row),
                             context->needs_input_grad(0), context->needs_input_grad(1));
    autograd::variable_list results(4);
    if (plain.values.defined())
      results[0] = multiply(plain, in_fp8(weight, is_per_row), weight.scalar_type());
    if (transposed.values.defined())
      results[1] = to_weight({saved[1], saved[2]}, transposed, weight);
    return results;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) { library.def("fp8_weight", cast_weight); }

bool suits_fp8(const at::Tensor& input, const at::Tensor& weight) {
  return weight.dim() == 2 && input.dim() >= 1 && input.layout() == at::kStrided &&
         input.numel() > 0 && weight.numel() > 0 && input.size(-1) == weight.size(0) &&
         weight.size(0) % kernels::kFp8Multiple == 0 && weight.size(1) % kernels::kFp8Multiple == 0;
}

at::Tensor fp8_product(const at::Tensor& input, const at::Tensor& weight, bool is_per_row,
                       bool is_gradient) {
  std::vector<std::int64_t> shape = input.sizes().vec();
  shape.back() = weight.size(1);
  const bool trains = c10::GradMode::is_enabled() && weight.requires_grad();
  // No view, since nn::Linear adds its bias in place.
  return at::_unsafe_view(
      Fp8Product::apply(as_rows(input), weight, format_of(is_gradient, is_per_row), trains), shape);
}

at::Tensor fp8_weight_gradient(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& gradient, bool is_per_row) {
  Requirements("Fp8Options").first_derivative();
  const auto transposed = [&](const at::Tensor& tensor, bool is_gradient) {
    return kernels::cast_to_fp8(as_rows(tensor.to(weight.scalar_type())),
                                format_of(is_gradient, is_per_row), false, true)
        .transposed;
  };
  return to_weight(transposed(input, false), transposed(gradient, true), weight);
}

}  // namespace lockstep::internal
