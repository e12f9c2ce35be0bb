// Collectives among some of the ranks, all-to-all, and sends.

#include <ATen/ATen.h>

#include "lockstep/collectives/mesh.h"
#include "lockstep/join/join.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

at::Tensor filled(const World& world, at::IntArrayRef sizes, double value,
                  at::ScalarType dtype = at::kFloat) {
  return at::full(sizes, value, at::dtype(dtype).device(world.device()));
}

TEST(Groups, OfAMeshDoDifferentThingsAtOnce) {
  on_ranks(6, [](const World& world) {
    const Mesh mesh(world, {{"row", 2}, {"column", 3}});
    const Group row = mesh.group("column");
    EXPECT_EQ(row.ranks(), mesh.ranks("column"));
    EXPECT_EQ(row.rank(), world.rank() % 3);
    const at::Tensor value = filled(world, {3}, world.rank());
    if (mesh.coordinate("row") == 0) {
      row.all_reduce(value);
      EXPECT_TRUE(is_close(row.reduce_scatter(value), filled(world, {1}, 9)));
      row.barrier();
    } else {
      row.broadcast(value, 2);
    }
    mesh.group("row").all_reduce(value, ReduceOp::kMean);
    EXPECT_TRUE(is_close(value, filled(world, {3}, 4)));
    mesh.group("absent").all_reduce(value);
    EXPECT_TRUE(is_close(world.weighted_mean(value, 1), filled(world, {3}, 4)));
  });
}

TEST(Groups, AreAnyListInAnyOrderAndOthersMayWaitOrLeave) {
  on_ranks(5, [](const World& world) {
    if (world.rank() == 1) return;
    if (world.rank() != 2) {
      const Group group = world.group({4, 0, 3});
      const at::Tensor all = at::cat(group.all_gather(filled(world, {group.rank()}, world.rank())));
      EXPECT_TRUE(is_close(all, at::tensor({0, 3, 3})));
    }
    const at::Tensor count = filled(world, {}, 1);
    world.group({0, 2, 3, 4}).all_reduce(count);
    EXPECT_EQ(count.item<int>(), 4);
  });
}

// What `from` sends `to`. Some are empty, and one is larger than a transport's buffers.
at::Tensor part_for(const World& world, int from, int to) {
  const std::int64_t rows = from == 1 && to == 2 ? 1'000'003 : (from + (2 * to)) % 4;
  return at::arange(rows * 3, at::dtype(at::kInt).device(world.device())).view({rows, 3}) +
         ((10 * from) + to);
}

TEST(AllToAll, TakesUnevenSizes) {
  on_ranks(4, [](const World& world) {
    for (const Group& group :
         {Group(world), world.group({3, 1, 0, 2}), Mesh(world, {{"a", 2}, {"b"}}).group("a")}) {
      std::vector<at::Tensor> parts;
      for (int to = 0; to < group.size(); ++to) parts.push_back(part_for(world, group.rank(), to));
      const std::vector<at::Tensor> received = group.all_to_all(parts);
      ASSERT_EQ(received.size(), group.size());
      for (int from = 0; from < group.size(); ++from)
        EXPECT_TRUE(is_close(received[from], part_for(world, from, group.rank())));
    }
  });
}

TEST(Send, CarriesAnyShapeAlongAChain) {
  on_ranks(3, [](const World& world) {
    const std::vector<at::Tensor> tensors{filled(world, {}, 3), filled(world, {0, 2}, 0, at::kLong),
                                          part_for(world, 1, 2).t(),
                                          filled(world, {2, 1, 2}, 1, at::kBool)};
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor mine = world.rank() == 2 ? tensor : world.receive(world.rank() + 1);
      EXPECT_EQ(mine.dtype(), tensor.dtype());
      EXPECT_TRUE(is_close(mine, tensor));
      if (world.rank() > 0) world.send(mine, world.rank() - 1);
    }
  });
}

TEST(Groups, JoinedMembersContributeNothing) {
  on_ranks(4, [](const World& world) {
    Join join(world);
    if (world.rank() % 2 == 1) {
      const Group pair = Mesh(world, {{"a", 2}, {"b"}}).group("b");
      const at::Tensor value = filled(world, {2}, world.rank());
      pair.all_reduce(value, ReduceOp::kMean);
      pair.broadcast(value, kFirstActiveRank);
      const std::vector<at::Tensor> received = pair.all_to_all({value.narrow(0, 0, 0), value});
      EXPECT_EQ(received[0].numel(), 0);
      EXPECT_TRUE(is_close(received[1], filled(world, {2}, world.rank())));
    }
    join.finish();
  });
}

TEST(Groups, NothingIsSentToAJoinedRankInSilence) {
  for (const bool all_to_all : {true, false}) {
    expect_all_fail(2, {"has joined"}, [=](const World& world) {
      Join join(world);
      const at::Tensor value = filled(world, {1}, 1);
      if (world.rank() == 0 && all_to_all) world.all_to_all({value, value});
      if (world.rank() == 0 && !all_to_all) world.send(value, 1);
      join.finish();
    });
  }
}

TEST(Groups, CallsThatCanNeverMeetAreNamed) {
  expect_all_fail(
      3,
      {"rank 0: send(Float[1], to rank 1)", "rank 2: send(Float[1], to rank 0)", "use all_to_all"},
      [](const World& world) { world.send(filled(world, {1}, 1), (world.rank() + 1) % 3); });
  expect_all_fail(
      3, {"rank 0: barrier() in the group {0, 1}", "barrier() in the group {1, 2}"},
      [](const World& world) {
        world.group(world.rank() == 1 ? std::vector{1, 2} : std::vector{world.rank(), 1}).barrier();
      });
}

TEST(Groups, BadArgumentsLeaveTheWorldUsable) {
  on_ranks(2, [](const World& world) {
    const int other = 1 - world.rank();
    for (const std::vector<int>& ranks :
         {std::vector<int>(), {other}, {0, 1, 1}, {0, 1, 2}, {-1, 0, 1}}) {
      EXPECT_THAT([&] { world.group(ranks); }, throws("needs that rank among different ones"));
    }
    const at::Tensor row = filled(world, {1, 2}, 0);
    EXPECT_THAT([&] { world.all_to_all({row}); }, throws("a part for each of 2 ranks"));
    EXPECT_THAT([&] { world.all_to_all({row, row.t()}); }, throws("differ only in their rows"));
    EXPECT_THAT([&] { world.all_to_all({row, row.sum()}); }, throws("not scalars"));
    EXPECT_THAT([&] { world.send(row, world.rank()); }, throws("needs another of those ranks"));
    EXPECT_THAT([&] { world.receive(2); }, throws("needs another of those ranks"));
    world.barrier();
  });
}

}  // namespace
}  // namespace lockstep::testing
