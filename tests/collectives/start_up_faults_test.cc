// Kills or freezes a rank as it is about to send some message of start-up.

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

#include "lockstep/tests/support/dice.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using std::chrono::seconds;

// It strikes at the message that has `marker`, or `later` ones after it.
struct Fault {
  std::string_view marker;
  int later = 0;
  int signal = 0;
};

Fault fault;
std::atomic<int> countdown = -1;

void before_sending(std::string_view message) {
  constexpr std::size_t kHeartbeatBytes = 5;
  if (fault.signal == 0 || message.size() == kHeartbeatBytes) return;
  if (countdown < 0 && message.find(fault.marker) != std::string_view::npos)
    countdown = fault.later;
  if (countdown < 0) return;
  if (countdown-- == 0) kill(getpid(), std::exchange(fault.signal, 0));
}

// The door, the roll call, the trees, their roll call, the choice of a device, and the transport.
const std::vector<Fault> kPhases{{"lockstep door"}, {"host/"},      {"host/", 2}, {"tree/"},
                                 {"linked/"},       {"linked/", 3}, {" with "},   {" with ", 2},
                                 {" with ", 4},     {" with ", 7}};

std::vector<Outcome> start_with(const Fault& planned, int victim, const InitOptions& options,
                                seconds deadline) {
  return launch_ranks({.ranks = 3, .deadline = deadline, .stuck_rank = victim}, [&](int rank) {
    if (rank == victim) fault = planned;
    const World world = init(options);
    if (rank == victim) kill(getpid(), planned.signal);
    world.barrier();
  });
}

void expect_named(const std::vector<Outcome>& outcomes, int victim) {
  for (int rank = 0; rank < std::ssize(outcomes); ++rank) {
    if (rank == victim) continue;
    expect_failure(outcomes[rank], {});
    EXPECT_THAT(outcomes[rank].output,
                ::testing::ContainsRegex(
                    c10::str("rank ", victim, " (is gone|does not respond|did not|stopped)")));
    EXPECT_THAT(outcomes[rank].output,
                ::testing::Not(::testing::ContainsRegex("frame #|Choose another")));
  }
}

class StartUp : public ::testing::TestWithParam<TransportKind> {
 protected:
  void SetUp() override {
    if ((GetParam() == TransportKind::kNccl) != (test_device_type() == c10::kCUDA))
      GTEST_SKIP() << "not on this device";
  }
  static InitOptions options(seconds timeout) {
    return test_options().transport(GetParam()).timeout(timeout);
  }
};
INSTANTIATE_TEST_SUITE_P(Transports, StartUp,
                         ::testing::Values(TransportKind::kSharedMemory, TransportKind::kGloo,
                                           TransportKind::kNccl));

TEST_P(StartUp, ARankThatIsKilledOrFrozenInAnyPhaseIsNamed) {
  for (int run = 0; run < runs_or(static_cast<int>(kPhases.size())); ++run) {
    Dice dice((run * 10) + static_cast<int>(GetParam()));
    Fault planned = kPhases[run % kPhases.size()];
    planned.signal = dice.one_in(2) ? SIGKILL : SIGSTOP;
    const int victim = dice.below(3);
    SCOPED_TRACE(c10::str("rank ", victim, " gets signal ", planned.signal, " at '", planned.marker,
                          "' + ", planned.later));
    expect_named(start_with(planned, victim, options(seconds(2)), seconds(30)), victim);
  }
}

TEST_P(StartUp, OneThatIsKilledAfterItHasArrivedIsNamedAtOnce) {
  for (const char* marker : {"tree/", GetParam() == TransportKind::kNccl ? "nccl/" : "gloo/"}) {
    for (const int victim : {0, 2}) {
      SCOPED_TRACE(c10::str("rank ", victim, " at ", marker));
      expect_named(start_with({marker, 0, SIGKILL}, victim, options(seconds(600)), seconds(30)),
                   victim);
    }
  }
}

TEST(StartUpPause, RankZeroMayPauseForAsLongAsTheTimeOut) {
  expect_success(launch_ranks({3}, [](int rank) {
    if (rank == 0) {
      if (const pid_t paused = getpid(); fork() == 0) {
        sleep(12);
        _exit(kill(paused, SIGCONT));
      }
      fault = {"lockstep door", 0, SIGSTOP};
    }
    init(test_options()).barrier();
  }));
}

}  // namespace
}  // namespace lockstep::testing

// In place of the C library's.
extern "C" ssize_t send(int fd, const void* data, std::size_t size, int flags) {
  lockstep::testing::before_sending({static_cast<const char*>(data), size});
  return syscall(SYS_sendto, fd, data, size, flags, nullptr, 0);
}
