#pragma once

#include <ATen/record_function.h>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace lockstep::testing {

// The operators that `work` dispatches on this thread, nested ones included. A grouped product
// counts as one, as on a GPU.
inline std::int64_t count_operators(const std::function<void()>& work) {
  static std::int64_t count = 0;
  static bool is_in_product = false;
  static constexpr std::string_view kProduct = "aten::_grouped_mm";
  const auto begin = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    count += is_in_product ? 0 : 1;
    is_in_product |= call.name() == kProduct;
    return nullptr;
  };
  const auto end = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    is_in_product &= call.name() != kProduct;
  };
  count = 0;
  const at::CallbackHandle handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(begin, end).scopes({at::RecordScope::FUNCTION}));
  work();
  at::removeCallback(handle);
  return count;
}

}  // namespace lockstep::testing
