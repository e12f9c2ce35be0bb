#include "lockstep/fsdp/dispatch/casts.h"

#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

// A scalar tensor takes on the dtype of what it is combined with, and would only lose precision.
bool is_castable(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.dim() > 0;
}

void cast_all(std::span<c10::IValue> values, at::ScalarType dtype) {
  for (c10::IValue& value : values) {
    value = map_tensors(value, [dtype](const at::Tensor& tensor) {
      return is_castable(tensor) && tensor.scalar_type() != dtype ? tensor.to(dtype) : tensor;
    });
  }
}

struct Survey {
  std::optional<at::ScalarType> first;  // A layer's input comes first.
  at::ScalarType widest = at::kFloat;
  bool mixed = false;
  bool has_input = false;  // Something that is no parameter.
};

Survey survey(std::span<const c10::IValue> arguments) {
  Survey found;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      found.has_input |= !is_paged(tensor);
      if (!is_castable(tensor)) return;
      if (!found.first) found.first = tensor.scalar_type();
      found.mixed |= tensor.scalar_type() != *found.first;
      if (tensor.scalar_type() == at::kDouble) found.widest = at::kDouble;
    });
  }
  return found;
}

}  // namespace

OperatorCasts::OperatorCasts(const MixedPrecisionPolicy& policy, const OperatorTraits& traits,
                             std::span<c10::IValue> arguments) {
  if (!policy.param_dtype() && !policy.output_dtype()) return;
  // Backward's own operators get the dtypes that forward chose.
  if (is_differentiating() || !traits.written.empty() || traits.reads_dtypes) return;
  const Survey found = survey(arguments);
  if (found.mixed && policy.param_dtype()) {
    if (traits.normalises) {
      // Running statistics are updated in place, so it is the others that must come to them.
      at::ScalarType dtype = found.widest;
      for (const std::size_t i : traits.statistics) {
        for_each_tensor(arguments[i],
                        [&](const at::Tensor& tensor) { dtype = tensor.scalar_type(); });
      }
      cast_all(arguments, dtype);
      result_dtype_ = found.first;
    } else if (policy.cast_forward_inputs()) {
      cast_all(arguments, *policy.param_dtype());
    }
  }
  if (found.has_input && policy.output_dtype()) result_dtype_ = policy.output_dtype();
}

void OperatorCasts::cast_results(std::span<c10::IValue> results) const {
  if (result_dtype_) cast_all(results, *result_dtype_);
}

}  // namespace lockstep::internal
