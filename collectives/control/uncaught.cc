#include "lockstep/collectives/control/uncaught.h"

#include <cstdlib>
#include <exception>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

void relay_and_terminate();

struct Relays {
  std::mutex mutex;
  std::vector<Monitor*> monitors;
  std::terminate_handler previous = std::set_terminate(relay_and_terminate);
};

Relays& relays() {
  static absl::NoDestructor<Relays> instance;
  return *instance;
}

void relay_and_terminate() {
  if (std::current_exception()) {
    const std::scoped_lock lock(relays().mutex);
    for (Monitor* monitor : relays().monitors) {
      monitor->fail(describe_current_exception(monitor->rank()));
    }
  }
  if (relays().previous != nullptr) relays().previous();
  std::abort();
}

std::string current_message() {
  try {
    std::rethrow_exception(std::current_exception());
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

}  // namespace

UncaughtExceptionRelay::UncaughtExceptionRelay(Monitor& monitor) : monitor_(monitor) {
  const std::scoped_lock lock(relays().mutex);
  relays().monitors.push_back(&monitor_);
}

UncaughtExceptionRelay::~UncaughtExceptionRelay() {
  const std::scoped_lock lock(relays().mutex);
  std::erase(relays().monitors, &monitor_);
}

std::string describe_current_exception(int rank) {
  return absl::StrCat("rank ", rank, " failed: ", current_message());
}

}  // namespace lockstep::internal
