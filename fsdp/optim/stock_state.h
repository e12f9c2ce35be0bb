// The state that libtorch's optimizers keep for a parameter, as a step count and named tensors.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace lockstep::internal {

struct StockState {
  std::optional<std::int64_t> step{};
  std::map<std::string, at::Tensor> moments{};
};

// These throw for the state of an optimizer that is not libtorch's.
StockState get_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);
// Without moments, the parameter has no state afterwards.
void put_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, StockState state);

}  // namespace lockstep::internal
