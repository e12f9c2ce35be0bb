// Joins tensors into autograd's graph by hand. That takes a tenth of the time of an
// autograd::Function, and can choose when backward comes to a node.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <cstdint>
#include <functional>
#include <optional>

namespace lockstep::internal {

// From a result's gradient to its input's. With create_graph, it is differentiated too.
using Adjoint = std::function<at::Tensor(const at::Tensor&)>;

inline bool is_recorded(const at::Tensor& tensor) {
  return c10::GradMode::is_enabled() && tensor.requires_grad();
}

// Makes `result` a function of `input`, in place of whatever it was. `input` must be recorded.
void link(const at::Tensor& result, const at::Tensor& input, Adjoint adjoint);
// An alias of `values` with no history, but that link if `input` is recorded.
at::Tensor linked(const at::Tensor& values, const at::Tensor& input, Adjoint adjoint);

// Of the nodes that are ready, backward runs the latest first. This is a place in that order.
std::uint64_t take_turn();
// An alias of `result`, whose gradient also goes to `input`, in that `turn`. `adjoint` is
// destroyed when saved tensors would be.
at::Tensor with_late_input(const at::Tensor& result, const at::Tensor& input, Adjoint adjoint,
                           std::uint64_t turn);

// The node that `tensor`'s gradient goes to first. Null for a leaf, or if the user watches it.
const void* unwatched_node_of(const at::Tensor& tensor);
// The same for tensors that are only reshapes of one tensor.
std::pair<const void*, std::uint32_t> origin_of(const at::Tensor& tensor);

}  // namespace lockstep::internal
