#include "lockstep/tools/cli/run/signals.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::cli {

std::string signal_name(int signal) {
  // glibc has sigabbrev_np only from 2.32 on.
  constexpr auto kNames = std::to_array<std::pair<int, std::string_view>>({
      {SIGABRT, "SIGABRT"},
      {SIGALRM, "SIGALRM"},
      {SIGBUS, "SIGBUS"},
      {SIGFPE, "SIGFPE"},
      {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},
      {SIGINT, "SIGINT"},
      {SIGKILL, "SIGKILL"},
      {SIGPIPE, "SIGPIPE"},
      {SIGQUIT, "SIGQUIT"},
      {SIGSEGV, "SIGSEGV"},
      {SIGTERM, "SIGTERM"},
      {SIGTRAP, "SIGTRAP"},
      {SIGUSR1, "SIGUSR1"},
      {SIGUSR2, "SIGUSR2"},
      {SIGXCPU, "SIGXCPU"},
  });
  for (const auto& [number, name] : kNames) {
    if (number == signal) return std::string(name);
  }
  return absl::StrCat("signal ", signal);
}

bool is_stop_request(int signal) {
  return signal == SIGHUP || signal == SIGINT || signal == SIGQUIT || signal == SIGTERM;
}

SignalQueue::SignalQueue() {
  sigemptyset(&queued_);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2}) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    // Children would inherit an ignored signal, and an ignored SIGCHLD discards exit codes.
    action.sa_handler = SIG_DFL;
    action.sa_flags = SA_NOCLDSTOP;
    sigaction(signal, &action, nullptr);
    sigaddset(&queued_, signal);
  }
  sigprocmask(SIG_BLOCK, &queued_, nullptr);
  // Ignored, it would be inherited. Blocked, it would stay pending and strike when unblocked.
  std::signal(SIGPIPE, [](int) {});
}

std::optional<SignalQueue::Signal> SignalQueue::wait(absl::Duration limit) const {
  const timespec timeout = absl::ToTimespec(std::max(limit, absl::ZeroDuration()));
  siginfo_t info = {};
  if (sigtimedwait(&queued_, &info, limit == absl::InfiniteDuration() ? nullptr : &timeout) == -1) {
    return std::nullopt;
  }
  return Signal{.number = info.si_signo, .sender = info.si_pid};
}

}  // namespace lockstep::internal::cli
