#include "lockstep/examples/transformer/model/projection.h"

#include <torch/utils.h>

namespace transformer {

at::Tensor normal_matrix(std::int64_t rows, std::int64_t columns, double weight_std) {
  return torch::empty({rows, columns}).normal_(0, weight_std);
}

ProjectionImpl::ProjectionImpl(std::int64_t inputs, std::int64_t outputs, double weight_std,
                               Order order, bool has_bias)
    : order(order),
      weight(register_parameter("weight", order == Order::kInputsFirst
                                              ? normal_matrix(inputs, outputs, weight_std)
                                              : normal_matrix(outputs, inputs, weight_std))) {
  if (has_bias) bias = register_parameter("bias", torch::zeros({outputs}));
}

at::Tensor ProjectionImpl::forward(const at::Tensor& x) {
  const at::Tensor rows = x.flatten(0, 1);
  const at::Tensor y =
      bias.defined() ? torch::addmm(bias, rows, matrix()) : torch::mm(rows, matrix());

  return y.view({x.size(0), x.size(1), -1});
}

}  // namespace transformer
