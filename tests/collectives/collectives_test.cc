#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

// Different on each rank and in each element.
at::Tensor values_of(int rank, std::int64_t count, at::ScalarType dtype = at::kDouble) {
  return at::arange(count, at::kLong).mul(rank + 2).add(rank).remainder(7).add(1).to(dtype);
}

class Collectives : public ::testing::TestWithParam<int> {};
// Six ranks make the tree three deep.
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, ::testing::Values(1, 2, 3, 6));

TEST_P(Collectives, KnowTheirPlace) {
  on_ranks(GetParam(), [](const World& world) {
    EXPECT_EQ(world.size(), GetParam());
    EXPECT_EQ(world.rank(), std::stoi(std::getenv("RANK")));
    if (std::getenv("LOCAL_RANK") == nullptr) {
      EXPECT_EQ(world.local_rank(), world.rank());
    }
  });
}

TEST_P(Collectives, AllReduceOfEveryKind) {
  on_ranks(GetParam(), [](const World& world) {
    using Fold = at::Tensor (at::Tensor::*)(const at::Tensor&) const;
    const auto check = [&](ReduceOp op, at::ScalarType dtype, const auto& fold) {
      for (const std::int64_t count : {0, 1, 5, 100}) {
        at::Tensor expected = values_of(0, count, dtype);
        for (int rank = 1; rank < world.size(); ++rank) {
          expected = std::invoke(fold, expected, values_of(rank, count, dtype));
        }
        if (op == ReduceOp::kMean) expected = expected.div(world.size());
        const at::Tensor tensor = values_of(world.rank(), count, dtype).to(world.device());
        world.all_reduce(tensor, op);
        EXPECT_TRUE(is_close(tensor, expected, 1e-12)) << static_cast<int>(op) << " " << dtype;
      }
    };
    const auto add = [](const at::Tensor& a, const at::Tensor& b) { return a.add(b); };
    for (const auto dtype : {at::kFloat, at::kBFloat16, at::kInt, at::kBool}) {
      check(ReduceOp::kSum, dtype, add);
      check(ReduceOp::kMin, dtype, Fold{&at::Tensor::minimum});
      check(ReduceOp::kMax, dtype, Fold{&at::Tensor::maximum});
    }
    check(ReduceOp::kMean, at::kDouble, add);
    check(ReduceOp::kProduct, at::kLong, Fold{&at::Tensor::mul});
    check(ReduceOp::kBitAnd, at::kInt, Fold{&at::Tensor::bitwise_and});
    check(ReduceOp::kBitOr, at::kByte, Fold{&at::Tensor::bitwise_or});
    check(ReduceOp::kBitXor, at::kLong, Fold{&at::Tensor::bitwise_xor});
  });
}

TEST_P(Collectives, LargeTensorsTravelInPieces) {
  on_ranks(GetParam(), [](const World& world) {
    const std::int64_t count = 1'300'003;
    at::Tensor expected = values_of(0, count);
    for (int rank = 1; rank < world.size(); ++rank) expected += values_of(rank, count);
    const at::Tensor tensor = values_of(world.rank(), count);
    world.all_reduce(tensor);
    EXPECT_TRUE(is_close(tensor, expected));
  });
}

TEST_P(Collectives, BroadcastFromEveryRoot) {
  on_ranks(GetParam(), [](const World& world) {
    for (int root = 0; root < world.size(); ++root) {
      const at::Tensor tensor = values_of(world.rank(), 12).view({3, 4}).t();
      world.broadcast(tensor, root);
      EXPECT_TRUE(is_close(tensor, values_of(root, 12).view({3, 4}).t()));
    }
  });
}

TEST_P(Collectives, AllGatherOfDifferingLengths) {
  on_ranks(GetParam(), [](const World& world) {
    const auto rows_of = [](int rank) { return values_of(rank, 3 * rank).view({rank, 3}); };
    const std::vector<at::Tensor> all = world.all_gather(rows_of(world.rank()));
    const std::vector<at::Tensor> scalars = world.all_gather(at::full({}, world.rank()));
    ASSERT_EQ(all.size(), world.size());
    for (int rank = 0; rank < world.size(); ++rank) {
      EXPECT_TRUE(is_close(all[rank], rows_of(rank)));
      EXPECT_TRUE(is_close(scalars[rank], at::full({1}, rank)));
    }
  });
}

TEST_P(Collectives, ReduceScatterLeavesItsInputAlone) {
  on_ranks(GetParam(), [](const World& world) {
    const auto input_of = [&](int rank) { return values_of(rank, 6 * world.size()).view({-1, 3}); };
    at::Tensor total = input_of(0);
    for (int rank = 1; rank < world.size(); ++rank) total += input_of(rank);
    const at::Tensor input = input_of(world.rank());
    EXPECT_TRUE(is_close(world.reduce_scatter(input), total.narrow(0, 2 * world.rank(), 2)));
    EXPECT_TRUE(is_close(input, input_of(world.rank())));
  });
}

TEST_P(Collectives, SeveralAreInFlightAtOnce) {
  on_ranks(GetParam(), [](const World& world) {
    const at::Tensor summed = at::ones({1000}).to(world.device());
    const at::Tensor sent = values_of(world.rank(), 9);
    Work sum = world.all_reduce_async(summed);
    Work gather = world.all_gather_async(at::full({1}, world.rank()));
    Work scatter = world.reduce_scatter_async(at::ones({world.size()}));
    {
      const Work waited_for_by_its_destructor = world.broadcast_async(sent, world.size() - 1);
    }
    world.barrier_async().wait();
    EXPECT_TRUE(is_close(sent, values_of(world.size() - 1, 9)));
    EXPECT_EQ(scatter.wait().front().item<int>(), world.size());
    EXPECT_EQ(gather.wait().back().item<int>(), world.size() - 1);
    EXPECT_TRUE(sum.wait().front().is_same(summed));
    EXPECT_TRUE(is_close(summed, at::full({1000}, world.size())));
  });
}

TEST(Collectives, WeightedMeanIgnoresValuesOfNoWeight) {
  on_ranks(3, [](const World& world) {
    const std::vector<double> values{NAN, 2, 6};
    const std::vector<double> weights{0, 1, 3};
    const at::Tensor value = at::full({}, values[world.rank()]);
    EXPECT_EQ(world.weighted_mean(value, weights[world.rank()]).item<double>(), 5);
    EXPECT_TRUE(std::isnan(world.weighted_mean(value, 0).item<double>()));
  });
}

TEST(Collectives, TakeTensorsFromInferenceModeAndAutograd) {
  on_ranks(2, [](const World& world) {
    const at::Tensor tracked = at::ones({2}).requires_grad_().mul(3);
    world.all_reduce(tracked);
    EXPECT_TRUE(is_close(tracked, at::full({2}, 6)));
    const c10::InferenceMode inference;
    for (const at::Tensor& tensor : {at::ones({2, 2}), at::ones({2, 2}).t()}) {
      world.all_reduce(tensor);
      EXPECT_TRUE(is_close(tensor, at::full({2, 2}, 2)));
    }
  });
}

TEST(Collectives, BadArgumentsLeaveTheWorldUsable) {
  on_ranks(2, [](const World& world) {
    EXPECT_THAT([&] { world.broadcast(at::ones({1}), 2); }, throws("a root from 0 to 1, not 2"));
    EXPECT_THAT([&] { world.all_reduce({}); }, throws("defined"));
    EXPECT_THAT([&] { world.reduce_scatter(at::ones({3})); }, throws("divides by 2"));
    EXPECT_THAT([&] { world.all_reduce(at::ones({1}, at::kInt), ReduceOp::kMean); },
                throws("floating-point"));
    EXPECT_THAT([&] { world.all_reduce(at::ones({1}), ReduceOp::kBitOr); }, throws("integer"));
    EXPECT_THAT([&] { world.all_reduce(at::ones({1}).to(at::kUInt16)); }, throws("arithmetic"));
    EXPECT_THAT([&] { world.weighted_mean(at::ones({1}), -1); }, throws("weight"));
    world.barrier();
  });
}

}  // namespace
}  // namespace lockstep::testing
