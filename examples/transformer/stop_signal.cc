#include "lockstep/examples/transformer/stop_signal.h"

#include <atomic>
#include <csignal>

namespace transformer {
namespace {

std::atomic<bool> asked = false;

}  // namespace

void catch_stop_signal() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { asked = true; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

bool is_asked_to_stop() { return asked; }

}  // namespace transformer
