#include <ATen/ops/scalar_tensor.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "lockstep/collectives/network/socket.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using std::chrono::seconds;

// Far below the time-out, so that only a prompt error passes.
const Launch kTwoRanks{2, seconds(30)};

std::set<std::string> own_socket_inodes() {
  std::set<std::string> inodes;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    const std::string target = std::filesystem::read_symlink(entry, ignored);
    if (target.starts_with("socket:[")) inodes.insert(target.substr(8, target.size() - 9));
  }
  return inodes;
}

// The local addresses of this process's TCP sockets, as /proc spells them.
std::vector<std::string> own_tcp_addresses() {
  const std::set<std::string> inodes = own_socket_inodes();
  std::vector<std::string> addresses;
  for (const char* table : {"/proc/self/net/tcp", "/proc/self/net/tcp6"}) {
    std::ifstream file(table);
    for (std::string line; std::getline(file, line);) {
      std::istringstream words(line);
      const std::vector<std::string> fields{std::istream_iterator<std::string>(words), {}};
      if (inodes.contains(fields.at(9)))
        addresses.push_back(fields[1].substr(0, fields[1].find(':')));
    }
  }
  return addresses;
}

TEST(Init, WithoutALauncherIsAWorldOfOne) {
  expect_success(launch_ranks({1}, [](int /*rank*/) {
    for (const char* name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) unsetenv(name);
    const World world = init(test_options());
    EXPECT_EQ(world.rank(), 0);
    EXPECT_EQ(world.size(), 1);
    EXPECT_EQ(world.local_rank(), 0);
    world.barrier();
    EXPECT_THAT(own_tcp_addresses(), ::testing::IsEmpty());
  }));
}

TEST(Init, TheLongestTimeOutWaitsForALateRank) {
  expect_success(launch_ranks(kTwoRanks, [](int rank) {
    if (rank == 1) usleep(300'000);
    const World world = init(test_options().timeout(std::chrono::milliseconds::max()));
    if (rank == 0) usleep(300'000);
    const at::Tensor one = at::scalar_tensor(1);
    world.all_reduce(one);
    EXPECT_EQ(one.item<int>(), 2);
  }));
}

TEST(Init, OnOneHostUsesLoopbackOnly) {
  expect_success(launch_ranks({3}, [](int rank) {
    if (rank > 0) setenv("MASTER_ADDR", "localhost", 1);
    const World world = init(test_options().transport(TransportKind::kGloo));
    const std::vector<std::string> addresses = own_tcp_addresses();
    EXPECT_GE(addresses.size(), 4);
    EXPECT_THAT(addresses,
                ::testing::Each(::testing::AnyOf("0100007F", "0000000000000000FFFF00000100007F")));
  }));
}

TEST(Init, CanBeCalledAgain) {
  expect_success(launch_ranks({3}, [](int /*rank*/) {
    for (int i = 0; i < 3; ++i) init(test_options()).barrier();
  }));
}

TEST(Init, MalformedVariablesAreNamed) {
  expect_success(launch_ranks({1}, [](int /*rank*/) {
    setenv("WORLD_SIZE", "two", 1);
    EXPECT_THAT([] { init(); }, throws("WORLD_SIZE is 'two'"));
    setenv("WORLD_SIZE", "0", 1);
    EXPECT_THAT([] { init(); }, throws("WORLD_SIZE is 0"));
    setenv("WORLD_SIZE", "2", 1);
    setenv("MASTER_PORT", "70000", 1);
    EXPECT_THAT([] { init(); }, throws("MASTER_PORT is 70000"));
    unsetenv("MASTER_ADDR");
    EXPECT_THAT([] { init(); }, throws("MASTER_ADDR is not set"));
    unsetenv("RANK");
    EXPECT_THAT([] { init(); }, throws("RANK is not set"));
  }));
}

TEST(Init, ARankOutsideTheWorldEndsTheOthers) {
  const auto outcomes = launch_ranks({3, seconds(30)}, [](int rank) {
    if (rank == 2) setenv("RANK", "5", 1);
    init(test_options());
  });
  for (const Outcome& outcome : outcomes) {
    expect_failure(outcome, {"RANK is 5, which is outside a world of size 3"});
  }
}

TEST(Init, ARankOfAnotherSizeIsNamedAtTheTimeOut) {
  const auto outcomes = launch_ranks(kTwoRanks, [](int rank) {
    if (rank == 1) setenv("WORLD_SIZE", "3", 1);
    init(test_options().timeout(seconds(2)));
  });
  expect_failure(outcomes[0], {"rank 1 did not arrive within 2s. Turned away: WORLD_SIZE is 2"});
  expect_failure(outcomes[1], {"WORLD_SIZE is 2 on rank 0 but 3 on rank 1"});
}

TEST(Init, ARankCannotBeTakenTwice) {
  const auto outcomes = launch_ranks({3, seconds(30)}, [](int rank) {
    if (rank == 2) setenv("RANK", "1", 1);
    init(test_options());
  });
  for (const Outcome& outcome : outcomes) expect_failure(outcome, {"claim to be rank 1"});
}

TEST(Init, APortInUseEndsEveryRank) {
  const internal::Listener squatter("127.0.0.1", 0);
  const auto outcomes = launch_ranks(kTwoRanks, [&](int /*rank*/) {
    setenv("MASTER_PORT", std::to_string(squatter.port()).c_str(), 1);
    init(test_options().timeout(seconds(2)));
  });
  for (const Outcome& outcome : outcomes) {
    expect_failure(outcome, {std::to_string(squatter.port()), "in use", "MASTER_PORT"});
  }
}

TEST(Init, ARankThatNeverArrivesIsNamed) {
  for (const int absent : {0, 2}) {
    const auto outcomes = launch_ranks({3, seconds(30)}, [&](int rank) {
      if (rank != absent) init(test_options().timeout(seconds(2)));
    });
    expect_failure(outcomes[1], {"rank " + std::to_string(absent) + " did not arrive"});
  }
}

// Gloo raises it when it writes to a rank that has just died.
TEST(Init, WithGlooSurvivesSigpipeAndKeepsTheProgramsOwnChoice) {
  expect_success(launch_ranks(kTwoRanks, [](int rank) {
    std::signal(SIGPIPE, rank == 0 ? SIG_DFL : SIG_IGN);
    const World world = init(test_options().transport(TransportKind::kGloo));
    ASSERT_EQ(std::raise(SIGPIPE), 0);
    world.barrier();
    EXPECT_EQ(std::signal(SIGPIPE, SIG_IGN) == SIG_IGN, rank == 1);
  }));
}

TEST(World, AFailureThatOnlyADestructorLearnsOfIsTheProcesssToo) {
  for (const bool has_work : {false, true}) {
    const auto outcomes = launch_ranks(kTwoRanks, [&](int rank) {
      {
        const World world = init(test_options());
        const auto work =
            has_work ? std::optional(world.all_reduce_async(at::scalar_tensor(1, world.device())))
                     : std::nullopt;
        usleep(rank == 1 ? 1'000'000 : 2'000'000);
        if (rank == 1) world.abort("it gave up");
      }
      std::exit(0);
    });
    expect_failure(outcomes[0], {"lockstep: rank 1 failed: it gave up"});
    EXPECT_EQ(outcomes[1].exit_code, 0) << outcomes[1].output;
  }
}

}  // namespace
}  // namespace lockstep::testing
