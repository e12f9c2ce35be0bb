// Groups that have several ranks on each of several hosts.

#include <ATen/ops/arange.h>

#include <cstdlib>
#include <string>

#include "lockstep/collectives/world_access.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

using internal::Stream;

// The launcher's word is all that tells these hosts apart.
void on_hosts(int ranks, int per_host, TransportKind kind, const RankBody& body) {
  expect_success(launch({ranks}, [&](int rank) {
    setenv("LOCAL_RANK", std::to_string(rank % per_host).c_str(), 1);
    setenv("LOCAL_WORLD_SIZE", std::to_string(per_host).c_str(), 1);
    body(init_for_test({.options = test_options().transport(kind)}));
  }));
}

at::Tensor values_of(int rank, std::int64_t count) {
  return at::arange(count, at::kDouble).mul(rank + 1);
}

void expect_right_collectives(const World& world) {
  internal::Transport& group = internal::WorldAccess::runtime(world).transport();
  const int ranks = world.size();
  const int total = ranks * (ranks + 1) / 2;
  for (const std::int64_t length : {0, 1, 100'003}) {
    at::Tensor whole = values_of(world.rank(), length * ranks);
    group.all_gather(Stream::kGather, whole);
    for (int rank = 0; rank < ranks; ++rank)
      EXPECT_TRUE(group.part(whole, rank).equal(group.part(values_of(rank, length * ranks), rank)));

    whole = values_of(world.rank(), length * ranks);
    group.reduce_scatter(Stream::kReduce, whole, ReduceOp::kSum);
    EXPECT_TRUE(group.part(whole, world.rank())
                    .equal(group.part(values_of(total - 1, length * ranks), world.rank())));

    whole = values_of(world.rank(), length + 2);
    group.all_reduce(Stream::kReduce, whole, ReduceOp::kMax);
    EXPECT_TRUE(whole.equal(values_of(ranks - 1, length + 2)));

    for (int root = 0; root < ranks; ++root) {
      whole = values_of(world.rank(), length);
      group.broadcast(Stream::kReduce, whole, root);
      EXPECT_TRUE(whole.equal(values_of(root, length)));
    }
  }
}

TEST(Hosts, CollectivesAreRightOnEqualAndUnequalHosts) {
  on_hosts(6, 2, TransportKind::kAuto, expect_right_collectives);
  on_hosts(6, 3, TransportKind::kGloo, expect_right_collectives);
  on_hosts(3, 2, TransportKind::kAuto, expect_right_collectives);
}

TEST(Hosts, AModelTrainsAcrossThemAndWithinEach) {
  on_hosts(4, 2, TransportKind::kAuto, [](const World& world) {
    for (const int replicas : {1, 2}) {
      expect_parity(world, {.model = [] { return make_mlp(); },
                            .epochs = {make_epoch({3, 0, 2, 1})},
                            .clip = 0.5,
                            .replicas = replicas});
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
