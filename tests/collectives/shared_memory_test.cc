// What is particular to the shared-memory transport. Every other multi-rank test runs on it too.

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <thread>

#include "lockstep/collectives/transport/mailbox.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using internal::Stream;
using internal::Transport;
using ::testing::HasSubstr;

WorldSetup plain(TransportKind kind) {
  return {.options = test_options().transport(kind), .mode = StreamMode::kPlain};
}

Transport& transport_of(const World& world) {
  return internal::WorldAccess::runtime(world).transport();
}

// The line of /proc/self/maps, if there is one.
std::string mapping() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:lockstep-") != std::string::npos) return line;
  }
  return "";
}

TEST(SharedMemory, IsChosenOnOneHostAndHasNoNameOrOpenFile) {
  expect_success(launch({2}, [](int /*rank*/) {
    {
      const World world = init_for_test(plain(TransportKind::kAuto));
      EXPECT_THAT(mapping(), HasSubstr("(deleted)"));
      for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
        std::error_code gone;
        EXPECT_THAT(std::filesystem::read_symlink(file, gone).string(),
                    ::testing::Not(HasSubstr("lockstep-")));
      }
    }
    EXPECT_EQ(mapping(), "");
    const World world = init_for_test(plain(TransportKind::kGloo));
    EXPECT_EQ(mapping(), "");
  }));
}

TEST(SharedMemory, WithTooLittleOfItRanksUseGlooUnlessTheyInsist) {
  const auto run = [](TransportKind kind) {
    return launch({2}, [&](int /*rank*/) {
      const rlimit one_mib{1 << 20, 1 << 20};
      ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &one_mib), 0);
      const World world = init_for_test(plain(kind));
      EXPECT_EQ(mapping(), "");
      const at::Tensor ones = at::ones({3});
      world.all_reduce(ones);
      EXPECT_EQ(ones.sum().item<float>(), 6);
    });
  };
  const std::vector<Outcome> fallen_back = run(TransportKind::kAuto);
  expect_success(fallen_back);
  EXPECT_THAT(fallen_back[0].output, HasSubstr("using Gloo"));
  for (const Outcome& outcome : run(TransportKind::kSharedMemory)) {
    expect_failure(outcome, {"rank 0 cannot allocate 24 MiB of shared memory", "ulimit -f"});
  }
}

// More than all slots hold, in parts of unequal size that end inside a slot.
TEST(SharedMemory, GivesGloosBitsOnLargeTensors) {
  for (const int ranks : {2, 5}) {
    expect_success(launch({ranks}, [&](int rank) {
      const auto results = [&](TransportKind kind) {
        const World world = init_for_test(plain(kind));
        const at::Tensor values = at::arange(3'000'001, at::kFloat).mul(rank + 1).sin();
        std::vector<at::Tensor> all = world.all_gather(values.slice(0, 700'000 * rank));
        world.all_reduce(all.emplace_back(values.clone()));
        world.all_reduce(all.emplace_back(values.clone()), ReduceOp::kMax);
        world.broadcast(all.emplace_back(values.clone()), ranks - 1);
        std::vector<at::Tensor> incoming;
        std::vector<at::Tensor> outgoing;
        const auto bytes = [](int from, int to) { return ((from + (2 * to)) % 3) * 2'500'001; };
        for (int peer = 0; peer < ranks; ++peer) {
          incoming.push_back(all.emplace_back(at::empty({bytes(peer, rank)}, at::kByte)));
          outgoing.push_back(values.view(at::kByte).narrow(0, peer, bytes(rank, peer)));
        }
        transport_of(world).all_to_all(Stream::kReduce, incoming, outgoing);
        return all;
      };
      const std::vector<at::Tensor> shared = results(TransportKind::kSharedMemory);
      const std::vector<at::Tensor> gloo = results(TransportKind::kGloo);
      for (std::size_t i = 0; i < gloo.size(); ++i) EXPECT_TRUE(shared[i].equal(gloo[i])) << i;
    }));
  }
}

TEST(SharedMemory, FragmentsSumLikeTheArrayThatTheyMakeUp) {
  const auto body = [](const World& world) {
    // More pieces than either transport has slots for.
    constexpr std::int64_t kPart = (1 << 21) + 7;
    const at::Tensor values = at::arange(3 * kPart, at::kFloat).mul(world.rank() + 1).sin();
    const at::Tensor whole = values.new_zeros({3 * kPart});
    std::vector<internal::Fragment> fragments;
    // Rank 0 has none. The others' are short, adjacent, and across slots and parts.
    for (const auto& [begin, end] : std::vector<std::pair<std::int64_t, std::int64_t>>{
             {5, 9}, {9, 10}, {kPart - 20, (2 * kPart) + 3}, {(3 * kPart) - 1, 3 * kPart}}) {
      if (world.rank() == 0) break;
      whole.slice(0, begin, end).copy_(values.slice(0, begin, end));
      fragments.push_back({4 * begin, 4 * (end - begin), values[begin].data_ptr()});
    }
    Transport& transport = transport_of(world);
    const at::Tensor staged = whole.clone();
    transport.reduce_scatter(Stream::kReduce, whole, ReduceOp::kSum);
    const at::Tensor expected = transport.part(whole, world.rank());
    const at::Tensor sum = at::ones({kPart});
    transport.sum_fragments(Stream::kReduce, fragments, sum, /*adds=*/true);
    EXPECT_TRUE(is_close(sum, expected.add(1)));
    if (world.rank() == 1) {
      transport.reduce_scatter(Stream::kReduce, staged, ReduceOp::kSum);
      sum.copy_(transport.part(staged, 1));
    } else {
      transport.sum_fragments(Stream::kReduce, fragments, sum, /*adds=*/false);
    }
    EXPECT_TRUE(is_close(sum, expected));
  };
  for (const TransportKind kind : {TransportKind::kSharedMemory, TransportKind::kGloo})
    expect_success(launch_world({3}, body, plain(kind)));
}

TEST(SharedMemory, AWaitingRankSleepsUntilItsPeerDies) {
  const auto body = [](const World& world) {
    if (world.rank() == 1) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
      raise(SIGKILL);
    }
    const at::Tensor whole = at::ones({2});
    const std::clock_t before = std::clock();
    EXPECT_THAT([&] { transport_of(world).all_gather(Stream::kGather, whole); },
                ::testing::ThrowsMessage<std::runtime_error>(HasSubstr("aborted")));
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
    EXPECT_THAT([&] { world.barrier(); }, throws("rank 1"));
  };
  const std::vector<Outcome> outcomes =
      launch_world({2, std::chrono::seconds(30)}, body, plain(TransportKind::kSharedMemory));
  expect_success({outcomes[0]});
}

}  // namespace
}  // namespace lockstep::testing
