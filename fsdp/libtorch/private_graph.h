// A graph that Lockstep builds and differentiates for itself, wherever its thread happens to be: in
// the user's forward, in a backward, or in a recomputed function.
#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <optional>
#include <vector>

namespace lockstep::internal {

// The dtype that autocast gives this thread's operators, if it is on.
std::optional<at::ScalarType> autocast_dtype(c10::DeviceType device);

// Runs `function` with those settings, and with none of the thread's hooks on what autograd saves.
at::Tensor run_privately(const std::function<at::Tensor()>& function, bool records,
                         c10::DeviceType device, std::optional<at::ScalarType> autocast);

// Whether the result's gradient would reach no leaf but these.
bool depends_only_on(const at::Tensor& result, const std::vector<at::Tensor>& leaves);
// On this thread, which may hold locks. A leaf that the result does not depend on gets zeros.
std::vector<at::Tensor> differentiate(const at::Tensor& result, const at::Tensor& gradient,
                                      const std::vector<at::Tensor>& leaves);

}  // namespace lockstep::internal
