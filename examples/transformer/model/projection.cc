#include "lockstep/examples/transformer/model/projection.h"

#include <torch/utils.h>

#include <cmath>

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

void ProjectionImpl::add_lora(std::int64_t rank) {
  const bool inputs_first = order == Order::kInputsFirst;
  const std::int64_t inputs = weight.size(inputs_first ? 0 : 1);
  const std::int64_t outputs = weight.size(inputs_first ? 1 : 0);
  // With this, x A has the variance of x.
  const double a_std = 1 / std::sqrt(static_cast<double>(inputs));
  lora_a = register_parameter("lora_a", normal_matrix(inputs, rank, a_std));
  lora_b = register_parameter("lora_b", torch::zeros({rank, outputs}));
}

void ProjectionImpl::merge_lora() {
  if (!lora_a.defined()) return;
  const torch::NoGradGuard no_grad;
  matrix().addmm_(lora_a, lora_b);
  lora_b.zero_();
}

at::Tensor ProjectionImpl::forward(const at::Tensor& x) {
  const at::Tensor rows = x.flatten(0, 1);
  at::Tensor y = bias.defined() ? torch::addmm(bias, rows, matrix()) : torch::mm(rows, matrix());
  if (lora_a.defined()) y = torch::addmm(y, torch::mm(rows, lora_a), lora_b);
  return y.view({x.size(0), x.size(1), -1});
}

void add_lora(torch::nn::Module& model, const torch::nn::Module& blocks, std::int64_t rank) {
  for (const at::Tensor& parameter : model.parameters()) parameter.requires_grad_(false);
  for (const auto& module : blocks.modules(/*include_self=*/false)) {
    if (auto* projection = module->as<Projection>()) projection->add_lora(rank);
  }
}

void merge_lora(const torch::nn::Module& model) {
  for (const auto& module : model.modules(/*include_self=*/false)) {
    if (auto* projection = module->as<Projection>()) projection->merge_lora();
  }
}

}  // namespace transformer
