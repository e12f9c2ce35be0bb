// The state that libtorch's optimizers keep for a parameter, as a step count and named tensors.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <typeinfo>

namespace lockstep::internal {

struct StockState {
  std::optional<std::int64_t> step{};
  std::map<std::string, at::Tensor> moments{};
};

// Whether it is one of libtorch's elementwise optimizers, or the options of one.
bool is_stock(const std::type_info& type);

// These throw for the state of an optimizer that is not libtorch's.
StockState get_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);
// Without moments, the parameter is afterwards as it was before its first step.
void put_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, StockState state);

}  // namespace lockstep::internal
