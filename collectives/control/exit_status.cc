#include "lockstep/collectives/control/exit_status.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace lockstep::internal {

void report_at_last(const char* failure) {
  std::fprintf(stderr, "lockstep: %s\n", failure);
  static std::once_flag registered;
  std::call_once(registered, [] {
    // glibc goes on with the handlers that are left, and the new status.
    on_exit(
        [](int status, void* /*unused*/) {
          if (status == 0) std::exit(EXIT_FAILURE);
        },
        nullptr);
  });
}

}  // namespace lockstep::internal
