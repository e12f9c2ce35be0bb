#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>

namespace transformer {

/// Random values around zero, from libtorch's generator.
at::Tensor normal_matrix(std::int64_t rows, std::int64_t columns, double weight_std);

/// A linear layer that can take a LoRA adapter.
struct ProjectionImpl : torch::nn::Module {
  /// GPT-2 stores weights as [inputs, outputs], and Llama as [outputs, inputs].
  enum class Order : std::uint8_t { kInputsFirst, kOutputsFirst };

  ProjectionImpl(std::int64_t inputs, std::int64_t outputs, double weight_std, Order order,
                 bool has_bias);
  /// From now on the layer also adds x A B, where A is [inputs, rank] and B starts at zero.
  void add_lora(std::int64_t rank);
  /// Moves A B into the weight, and sets B to zero.
  void merge_lora();
  /// Takes [batch, length, inputs].
  at::Tensor forward(const at::Tensor& x);

  /// The weight, as [inputs, outputs].
  at::Tensor matrix() const { return order == Order::kInputsFirst ? weight : weight.t(); }

  Order order;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor lora_a;
  at::Tensor lora_b;
};
TORCH_MODULE(Projection);

/// Freezes `model`, and gives each projection within `blocks` an adapter to train.
void add_lora(torch::nn::Module& model, const torch::nn::Module& blocks, std::int64_t rank);
void merge_lora(const torch::nn::Module& model);

}  // namespace transformer
