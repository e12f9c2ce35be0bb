// The Join API: hooks, options, and what a joined rank serves by itself.

#include "lockstep/join/join.h"

#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>

#include <optional>

#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

// Counts all ranks' calls, with a collective of its own, and logs what its hook does.
class Counter final : public Joinable {
 public:
  Counter(const World& world, std::string name, std::vector<std::string>& log)
      : world_(world), name_(std::move(name)), log_(log) {}

  void operator()() {
    Join::notify_join_context(*this);
    add(1);
  }
  int total() const { return total_; }

  std::unique_ptr<JoinHook> join_hook() override {
    struct Hook final : JoinHook {
      explicit Hook(Counter& counter) : counter(counter) {}
      void main_hook() override {
        counter.log_.push_back(counter.name_);
        counter.add(0);
      }
      void post_hook(bool is_last_joiner) override {
        counter.log_.push_back(counter.name_ + (is_last_joiner ? " last" : " early"));
        counter.world_.barrier();
      }
      Counter& counter;
    };
    return std::make_unique<Hook>(*this);
  }

 private:
  void add(int calls) {
    const at::Tensor sum = at::full({}, calls);
    world_.all_reduce(sum);
    total_ += sum.item<int>();
  }

  const World& world_;
  std::string name_;
  std::vector<std::string>& log_;
  int total_ = 0;
};

TEST(Hooks, RunInTheOrderInWhichActiveRanksReachThem) {
  on_ranks(4, [](const World& world) {
    std::vector<std::string> log;
    Counter a(world, "a", log);
    Counter b(world, "b", log);
    Join join(world, {&a, &b});
    for (int i = 0; i < std::vector{1, 3, 3, 0}[world.rank()]; ++i) {
      b();
      if (i != 1) a();
    }
    EXPECT_EQ(join.finish(), 2);
    EXPECT_EQ(a.total(), 5);
    EXPECT_EQ(b.total(), 7);
    const std::vector<std::vector<std::string>> expected{
        {"b", "b", "a", "a early", "b early"},
        {"a last", "b last"},
        {"a last", "b last"},
        {"b", "a", "b", "b", "a", "a early", "b early"}};
    EXPECT_EQ(log, expected[world.rank()]);
    a();  // Outside a Join, it is an ordinary collective.
    EXPECT_EQ(a.total(), 9);
  });
}

TEST(Join, ThatIsDisabledDoesNothing) {
  on_ranks(2, [](const World& world) {
    std::vector<std::string> log;
    Counter counter(world, "a", log);
    Join join(world, {&counter}, JoinOptions().enable(false));
    counter();
    EXPECT_EQ(join.finish(), 1);
    EXPECT_THAT(log, ElementsAre());
  });
  expect_all_fail(2, {"different collective calls"}, [](const World& world) {
    Join join(world, JoinOptions().enable(false));
    if (world.rank() == 1) world.all_reduce(at::ones({}));
    join.finish();
    world.barrier();
  });
}

TEST(Join, CanThrowOnEveryRankOnceOneRunsOut) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, sharded);
    const auto epoch = [&](int steps) {
      Join join(world, JoinOptions().throw_on_early_termination(true));
      for (int step = 0; step < steps; ++step) {
        model.loss({}).backward();
        optimizer.step();
      }
      join.finish();
    };
    EXPECT_THAT([&] { epoch(world.rank() == 1 ? 2 : 5); },
                ::testing::ThrowsMessage<EarlyTermination>(::testing::HasSubstr("rank 1 ran out")));
    EXPECT_EQ(optimizer.step_count(), 2);
    optimizer.zero_grad();
    epoch(3);
    EXPECT_EQ(optimizer.step_count(), 5);
  });
}

TEST(Join, LeavesEveryRankWithTheLastJoinersBuffers) {
  on_ranks(3, [](const World& world) {
    const Epoch epoch = make_epoch({1, 4, 2});
    const Trained trained = expect_parity(world, {.model = make_convolutional, .epochs = {epoch}});
    EXPECT_EQ(trained.model.buffers().back().item<int>(), 4);  // The batches that BatchNorm saw.
    for (const at::Tensor& buffer : trained.model.buffers()) {
      EXPECT_TRUE(is_close(world.all_gather(buffer)[1].view(buffer.sizes()), buffer));
    }
  });
}

TEST(Join, ServesEveryCollectiveWithoutAHook) {
  on_ranks(3, [](const World& world) {
    Join join(world);
    if (world.rank() > 0) {
      const auto reduced = [&](ReduceOp op, at::ScalarType dtype, int sign = 1) {
        const at::Tensor value = at::full({2}, sign * (world.rank() == 1 ? 3 : 6), dtype);
        world.all_reduce(value, op);
        return value[1].item<double>();
      };
      for (const auto dtype : {at::kFloat, at::kHalf, at::kChar, at::kLong}) {
        EXPECT_EQ(reduced(ReduceOp::kSum, dtype), 9);
        EXPECT_EQ(reduced(ReduceOp::kProduct, dtype), 18);
        EXPECT_EQ(reduced(ReduceOp::kMin, dtype), 3);
        EXPECT_EQ(reduced(ReduceOp::kMax, dtype, -1), -3);
      }
      EXPECT_EQ(reduced(ReduceOp::kMean, at::kDouble), 4.5);
      EXPECT_EQ(reduced(ReduceOp::kMin, at::kBool), 1);
      EXPECT_EQ(reduced(ReduceOp::kBitAnd, at::kByte), 2);
      EXPECT_EQ(reduced(ReduceOp::kBitAnd, at::kInt), 2);
      EXPECT_EQ(reduced(ReduceOp::kBitOr, at::kInt), 7);
      EXPECT_EQ(reduced(ReduceOp::kBitXor, at::kInt), 5);

      const std::vector<at::Tensor> all = world.all_gather(at::ones({world.rank(), 2}));
      for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE(is_close(all[rank], at::ones({rank, 2})));
      const at::Tensor sent = at::full({}, world.rank());
      world.broadcast(sent, kFirstActiveRank);
      EXPECT_EQ(sent.item<int>(), 1);
      EXPECT_EQ(world.reduce_scatter(at::ones({3})).item<int>(), 2);
      EXPECT_EQ(world.weighted_mean(at::full({}, 4.0 * world.rank()), 5 - (2 * world.rank()))
                    .item<double>(),
                5);
      world.barrier();
    }
    EXPECT_EQ(join.finish(), 2);
  });
}

TEST(Join, AJoinedRankAdoptsChangedOptionsAndWrites) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(2, 32); });
    const auto train = [](const TestModel& each, torch::optim::Optimizer& optimizer) {
      for (std::uint64_t step = 0; step < 3; ++step) {
        optimizer.param_groups()[0].options().set_lr(0.1 / static_cast<double>(step + 1));
        optimizer.zero_grad();
        each.loss({step}).backward();
        optimizer.step();
        each.parameter("1.weight").detach().clamp_(-0.1, 0.1);
      }
    };
    Optimizer optimizer = make_optimizer(OptimizerKind::kMomentum, sharded);
    Join join(world);
    if (world.rank() == 1) train(model, optimizer);
    join.finish();
    train(plain, *make_reference_optimizer(OptimizerKind::kMomentum, plain));
    expect_same_weights(model, plain);
    EXPECT_DOUBLE_EQ(optimizer.next_lr(), 0.1 / 3);
  });
}

TEST(Join, MisuseIsRefused) {
  on_ranks(2, [](const World& world) {
    EXPECT_THAT([&] { Join(world, std::vector<Joinable*>{nullptr}); }, throws("null pointer"));
    Join join(world);
    EXPECT_THAT([&] { Join{world}; }, throws("inside a Join already"));
    join.finish();
    EXPECT_THAT([&] { join.finish(); }, throws("this Join is over"));
  });
}

TEST(Join, WhatAJoinedRankCannotServeFailsEverywhere) {
  const auto check = [](const std::string& message, const RankBody& active) {
    expect_all_fail(2, {message}, [&](const World& world) {
      Join join(world);
      if (world.rank() == 1) active(world);
      join.finish();
    });
  };
  check("cannot broadcast from rank 0, which has joined",
        [](const World& world) { world.broadcast(at::ones({}), 0); });
  check("rank 1: fully_shard()", [](const World& world) { make_twins(world, make_gpt); });
}

}  // namespace
}  // namespace lockstep::testing
