// Finds a layer's product with its weight. Models seldom call `linear`: nn::Linear calls `addmm` or
// `matmul` on a transposed view, and attention on some of a fused weight's rows.

#pragma once

#include <ATen/core/ivalue.h>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include <array>
#include "lockstep/fsdp/engine/paged_model.h"
#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// The parameter that a tensor is a view of.
struct Viewed {
  std::shared_ptr<PagedModel> model;
  int index = 0;

  const Parameter& parameter() const { return model->layout.parameters[index]; }
};
// Nothing unless `tensor` is paged, and has its parameter's dtype.
std::optional<Viewed> viewed_parameter(const at::Tensor& tensor);

// The rows and the columns of a matrix that a view of two dimensions has, if it is such a block.
std::optional<std::array<Range, 2>> block_of(const Parameter& parameter, const at::Tensor& view,
                                             bool is_transposed);

// An operator that computes `factor` times its input, [..., inputs], times a block of a matrix.
struct Product {
  std::size_t input = 0;  // Places among the operator's arguments.
  std::size_t weight = 0;
  Viewed matrix;
  int summed_dimension = 0;  // Of the matrix.
  Range inputs{};            // Along that dimension, and along the other.
  Range outputs{};
  double factor = 1;
};
std::optional<Product> find_product(const OperatorTraits& traits,
                                    std::span<const c10::IValue> arguments);

}  // namespace lockstep::internal
