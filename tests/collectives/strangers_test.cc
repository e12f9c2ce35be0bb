// Who gets into a job.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "lockstep/collectives/launch/master.h"
#include "lockstep/collectives/network/socket.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using internal::Clock;
using internal::Socket;
using std::chrono::seconds;
using ::testing::HasSubstr;

int master_port() { return std::stoi(std::getenv("MASTER_PORT")); }

struct Stranger {
  const char* variable;
  const char* value;
  const char* refusal;
};

// It comes as rank 1, before the real one.
TEST(Strangers, AreTurnedAwayAndTheJobGoesOn) {
  for (const Stranger& stranger : {Stranger{"SLURM_JOB_ID", "8", "but rank 1 to 'Slurm job 8'"},
                                   Stranger{"LOCKSTEP_SECRET", "guess", "has another secret"},
                                   Stranger{"LOCKSTEP_SECRET", "", "has another secret"},
                                   Stranger{"WORLD_SIZE", "3", "WORLD_SIZE is 2 on rank 0"}}) {
    const auto outcomes = launch_ranks({2, seconds(30)}, [&](int rank) {
      setenv("SLURM_JOB_ID", "7", 1);
      setenv("LOCKSTEP_SECRET", "ours", 1);
      if (rank == 1) {
        const std::string ours = std::getenv(stranger.variable);
        setenv(stranger.variable, stranger.value, 1);
        EXPECT_THAT([] { init(test_options()); }, throws(stranger.refusal));
        setenv(stranger.variable, ours.c_str(), 1);
      }
      init(test_options()).barrier();
    });
    for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.exit_code, 0) << outcome.output;
    EXPECT_THAT(outcomes[0].output, HasSubstr(stranger.refusal));
  }
}

TEST(Strangers, ThatBabbleOrSayNothingHoldNobodyUp) {
  expect_success(launch_ranks({2, seconds(30)}, [](int rank) {
    std::vector<Socket> others;
    if (rank == 1) {
      using namespace std::string_literals;
      for (const std::string& bytes :
           {""s, "\5"s, "\5\0\0\0ab"s, "GET / HTTP/1.1\r\n\r\n"s, "\21\0\0\0lockstep door 1\nx"s}) {
        others.push_back(*Socket::connect("127.0.0.1", master_port(), Clock::now() + seconds(20)));
        send(others.back().fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      }
    }
    init(test_options().timeout(seconds(8))).barrier();
  }));
}

TEST(Strangers, FindNoPortOnceAllRanksAreIn) {
  expect_success(launch_world({2}, [](const World& world) {
    EXPECT_FALSE(Socket::connect_once("127.0.0.1", master_port(), Clock::now() + seconds(5)));
    world.barrier();
  }));
}

TEST(Strangers, OnAJobsFirstPortArePassedOver) {
  const std::string job = "job " + std::to_string(getpid());
  const internal::Listener squatter("127.0.0.1", internal::ports_of_job(job)[0]);
  expect_success(launch_ranks({2}, [&](int /*rank*/) {
    setenv("LOCKSTEP_JOB", job.c_str(), 1);
    unsetenv("MASTER_PORT");
    init(test_options()).barrier();
  }));
}

using Secret = ScratchTest;

TEST_F(Secret, AMissingFileIsMadeForItsOwnerAlone) {
  const fs::path file = folder_ / "new/secret";
  expect_success(launch_ranks({3}, [&](int /*rank*/) {
    setenv("LOCKSTEP_SECRET_FILE", file.c_str(), 1);
    init(test_options()).barrier();
  }));
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::file_size(file), 33);
}

TEST_F(Secret, IsTheSameInAVariableAndInAFileFromAnyEditor) {
  write_bytes(folder_ / "secret", "ours\r\n");
  expect_success(launch_ranks({2}, [&](int rank) {
    setenv("LOCKSTEP_SECRET_FILE", (folder_ / "secret").c_str(), 1);
    if (rank == 1) setenv("LOCKSTEP_SECRET", "ours", 1);
    init(test_options()).barrier();
  }));
}

}  // namespace
}  // namespace lockstep::testing
