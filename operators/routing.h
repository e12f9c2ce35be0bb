// Takes tokens to their experts and back. Each choice of each token makes a *row*, and rows are
// sorted by expert. Tensors are plain matrices, neither sharded nor cut.
#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::internal {

struct Routing {
  // From [tokens, choices] of int64. It does not wait for the device.
  static Routing of(const at::Tensor& choices, std::int64_t experts);

  at::Tensor choices;  // [rows, 1]: where each row's choice lies among all of them.
  at::Tensor tokens;   // [rows, 1]: each row's token.
  at::Tensor rows;     // [tokens, choices]: each choice's row.
  at::Tensor counts;   // The rows of each expert, and then the choices that name none.
};

// Waits for the device. Takes one such list of counts or a matrix of them, and throws if a choice
// names no expert.
std::vector<std::int64_t> read_counts(const at::Tensor& counts);
// On the device, without waiting for it.
at::Tensor index_tensor(std::span<const std::int64_t> values, c10::Device device);

// These two are differentiable, once.
at::Tensor to_rows(const at::Tensor& tokens, const Routing& routing);
// The sum of each token's rows, times its `gates`.
at::Tensor to_tokens(const at::Tensor& rows, const Routing& routing, const at::Tensor& gates);

}  // namespace lockstep::internal
