#include "lockstep/examples/transformer/stop_signal.h"

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>

namespace transformer {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::array kSignals{SIGTERM, SIGINT, SIGHUP};
// A wrapper may pass on the Ctrl-C that the terminal has sent to all.
constexpr std::chrono::milliseconds kSamePress{50};

std::atomic<bool> asked = false;
std::atomic<Clock::time_point> first_interrupt;

void on_signal(int signal) {
  asked = true;
  if (signal != SIGINT) return;
  const Clock::time_point now = Clock::now();
  Clock::time_point first;
  if (first_interrupt.compare_exchange_strong(first, now) || now - first < kSamePress) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

void set_handler(void (*handler)(int)) {
  for (const int signal : kSignals) {
    const bool is_under_nohup = std::signal(signal, handler) == SIG_IGN && signal == SIGHUP;
    if (is_under_nohup) std::signal(signal, SIG_IGN);
  }
}

}  // namespace

StopSignals::StopSignals() {
  set_handler(on_signal);
  // Ctrl-C also ends the `tee` that reads our output.
  std::signal(SIGPIPE, SIG_IGN);
}

// Once a stop is under way, a repeated signal must not turn its success into a failure.
StopSignals::~StopSignals() {
  if (!asked) set_handler(SIG_DFL);
}

bool is_asked_to_stop() { return asked; }

bool was_interrupted() { return first_interrupt.load() != Clock::time_point(); }

const char* advice_on_stopping() {
  if (std::getenv("TORCHELASTIC_RESTART_COUNT") == nullptr ||
      std::getenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") != nullptr)
    return nullptr;
  return "torchrun kills its ranks 30 s after SIGTERM: if a step and a save take longer, raise its "
         "--shutdown-timeout, or use `lockstep run`";
}

}  // namespace transformer
