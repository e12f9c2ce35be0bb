#include "lockstep/collectives/control/uncaught.h"

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <future>
#include <thread>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/message.h"
#include "lockstep/collectives/control/mutex.h"

namespace lockstep::internal {
namespace {

constexpr std::chrono::seconds kRelayPatience{3};

void relay_and_terminate();

struct Relays {
  Mutex mutex;
  std::vector<Monitor*> monitors ABSL_GUARDED_BY(mutex);
  std::terminate_handler previous = std::set_terminate(relay_and_terminate);
};

Relays& relays() {
  static absl::NoDestructor<Relays> instance;
  return *instance;
}

void relay(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (...) {
    const MutexLock lock(relays().mutex);
    for (Monitor* monitor : relays().monitors) {
      monitor->fail(describe_current_exception(monitor->rank()));
    }
  }
}

// The stack has not been unwound, so this thread may hold any lock that the relay needs.
void relay_on_another_thread(const std::exception_ptr& exception) try {
  std::packaged_task<void()> task([exception] { relay(exception); });
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(kRelayPatience);
} catch (const std::exception& error) {
  std::fprintf(stderr, "lockstep: the other ranks cannot be told why this one ends: %s\n",
               error.what());
}

void relay_and_terminate() {
  if (std::current_exception()) relay_on_another_thread(std::current_exception());
  if (relays().previous != nullptr) relays().previous();
  std::abort();
}

std::string current_message() {
  try {
    std::rethrow_exception(std::current_exception());
  } catch (const std::exception& error) {
    return message_of(error);
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

}  // namespace

UncaughtExceptionRelay::UncaughtExceptionRelay(Monitor& monitor) : monitor_(monitor) {
  const MutexLock lock(relays().mutex);
  relays().monitors.push_back(&monitor_);
}

UncaughtExceptionRelay::~UncaughtExceptionRelay() {
  const MutexLock lock(relays().mutex);
  std::erase(relays().monitors, &monitor_);
}

std::string describe_current_exception(int rank) {
  return absl::StrCat("rank ", rank, " failed: ", current_message());
}

}  // namespace lockstep::internal
