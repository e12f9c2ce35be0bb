#pragma once

#include <chrono>
#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"

namespace lockstep::internal {

// Makes a call that may never return, on a thread that is left behind if `give_up` says so first,
// so `call` must own all that it uses. Returns its finished future, or nothing.
template <typename Call>
auto call_or_abandon(Call call, absl::FunctionRef<bool()> give_up)
    -> std::optional<std::future<decltype(call())>> {
  constexpr std::chrono::milliseconds kPollInterval{50};
  std::packaged_task task(std::move(call));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  try {
    while (result.wait_for(kPollInterval) != std::future_status::ready) {
      if (!give_up()) continue;
      thread.detach();
      return std::nullopt;
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  return result;
}

}  // namespace lockstep::internal
