#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>

namespace transformer {

/// Random values around zero, from libtorch's generator.
at::Tensor normal_matrix(std::int64_t rows, std::int64_t columns, double weight_std);

/// A linear layer, with its weight in either order.
struct ProjectionImpl : torch::nn::Module {
  /// GPT-2 stores weights as [inputs, outputs], and Llama as [outputs, inputs].
  enum class Order : std::uint8_t { kInputsFirst, kOutputsFirst };

  ProjectionImpl(std::int64_t inputs, std::int64_t outputs, double weight_std, Order order,
                 bool has_bias);
  /// Takes [batch, length, inputs].
  at::Tensor forward(const at::Tensor& x);

  /// The weight, as [inputs, outputs].
  at::Tensor matrix() const { return order == Order::kInputsFirst ? weight : weight.t(); }

  Order order;
  at::Tensor weight;
  at::Tensor bias;
};
TORCH_MODULE(Projection);

}  // namespace transformer
