// Users' own optimizers, against the same optimizer on an unsharded model.

#include <sys/resource.h>
#include <unistd.h>
#include <fstream>

#include <array>
#include <cstdlib>
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/own_optimizers.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

using Groups = Optimizer::ParamGroups;
using Scope = std::optional<UpdateScope>;

constexpr std::array<Scope, 3> kScopes{std::nullopt, UpdateScope::kPerTensor,
                                       UpdateScope::kElementwise};

TestModel square_mlp() { return make_mlp(3, 24); }

// All ranks have the same batches, so it makes no difference how many are active.
template <typename Type, typename Options>
struct Pair {
  Pair(const World& world, const Options& options, Scope scope = std::nullopt,
       const std::function<void(ShardOptions&)>& configure = {})
      : twins(make_twins(world, square_mlp, configure)),
        optimizer(Optimizer::wrap<Type>(twins.sharded, options, scope)),
        reference(Groups{twins.plain.parameters()}, options) {}

  void step_sharded(std::uint64_t seed) {
    twins.model.loss({seed}).backward();
    optimizer.step();
  }
  void step_reference(std::uint64_t seed) {
    reference.zero_grad();
    twins.plain.loss({seed}).backward();
    reference.step(nullptr);
  }
  void step_both(std::uint64_t seed) {
    step_sharded(seed);
    step_reference(seed);
  }
  void expect_same() const { expect_same_weights(twins.model, twins.plain); }

  Checkpointer checkpointer() {
    Checkpointer made(twins.sharded.world());
    made.add("model", twins.sharded);
    made.add("optimizer", optimizer);
    return made;
  }

  Twins twins;
  Optimizer optimizer;
  Type reference;
};

template <typename Options>
void set_keep(torch::optim::Optimizer& optimizer, double keep) {
  dynamic_cast<Options&>(optimizer.param_groups()[0].options()).keep = keep;
}

template <typename Type, typename Options>
void expect_equal_to_unsharded(const World& world, const Options& options, Scope scope) {
  Pair<Type, Options> pair(world, options, scope);
  Join join(world);
  for (std::uint64_t step = 0; step < 4; ++step) {
    if (world.rank() == world.size() - 1 || step == 0) pair.step_sharded(step);
    pair.step_reference(step);
  }
  join.finish();
  pair.expect_same();
  // The owner's copies must follow a write.
  for (const TestModel& each : {pair.twins.model, pair.twins.plain})
    each.parameter("1.weight").detach().mul_(0.5);
  pair.step_both(9);
  pair.expect_same();
}

TEST(OwnOptimizers, AreRightByDefaultEvenIfTheOwnerHasJoined) {
  for (const int ranks : {1, 3}) {
    on_ranks(ranks, [](const World& world) {
      for (const Scope scope : {Scope(), Scope(UpdateScope::kPerTensor)}) {
        expect_equal_to_unsharded<Lamb>(world, torch::optim::AdamOptions(0.05), scope);
        expect_equal_to_unsharded<MatrixDecay>(world, torch::optim::SGDOptions(0.05), scope);
      }
      expect_equal_to_unsharded<Clipping>(world, torch::optim::SGDOptions(0.5).momentum(0.9),
                                          std::nullopt);
    });
  }
}

TEST(OwnOptimizers, OneThatIsElementwiseMayUseSetData) {
  struct Replacing : OwnOptimizer<torch::optim::SGDOptions> {
    using OwnOptimizer::OwnOptimizer;
    at::Tensor step(LossClosure /*closure*/) override {
      for_each_gradient<torch::optim::SGDOptions>(
          *this, [](const auto& options, at::Tensor& parameter) {
            if (parameter.requires_grad())
              parameter.set_data(parameter - (options.lr() * parameter.grad()));
          });
      return {};
    }
  };
  on_ranks(3, [](const World& world) {
    expect_equal_to_unsharded<Replacing>(world, torch::optim::SGDOptions(0.05),
                                         UpdateScope::kElementwise);
  });
}

TEST(OwnOptimizers, JoinedRanksAdoptOwnOptionsAndSkippedStepsDoNotCount) {
  on_ranks(2, [](const World& world) {
    for (const Scope scope : kScopes) {
      Pair<Drift<DriftOptions>, DriftOptions> pair(world, {}, scope);
      Join join(world);
      for (std::uint64_t step = 0; step < 3; ++step) {
        set_keep<DriftOptions>(pair.reference, 0.3 * static_cast<double>(step));
        pair.step_reference(step);
        if (world.rank() == 0) continue;
        set_keep<DriftOptions>(pair.optimizer, 0.3 * static_cast<double>(step));
        pair.step_sharded(step);
        (pair.twins.model.loss({}) * INFINITY).backward();
        pair.twins.sharded.clip_grad_norm_(1);
        pair.optimizer.step();
        pair.twins.sharded.backward(pair.twins.model.loss({}), 0);
        pair.optimizer.step();
      }
      join.finish();
      pair.expect_same();
    }
  });
}

TEST(OwnOptimizers, OptionsThatCannotBeSentAreRefusedOnlyOnceTheyMustBe) {
  expect_all_fail(2, {"OpaqueOptions, which cannot be passed on to a rank that has joined"},
                  [](const World& world) {
                    Pair<Drift<OpaqueOptions>, OpaqueOptions> pair(world, {});
                    set_keep<OpaqueOptions>(pair.optimizer, 0.1);
                    set_keep<OpaqueOptions>(pair.reference, 0.1);
                    pair.step_both(0);
                    Join first(world);
                    if (world.rank() == 1) pair.step_sharded(1);
                    first.finish();
                    pair.step_reference(1);
                    pair.expect_same();
                    if (::testing::Test::HasFailure()) return;
                    Join second(world);
                    if (world.rank() == 1) {
                      set_keep<OpaqueOptions>(pair.optimizer, 0.2);
                      pair.step_sharded(2);
                    }
                    second.finish();
                  });
}

TEST(OwnOptimizers, WhatCannotBeShardedIsNamed) {
  struct Decaying : torch::optim::SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure closure) override {
      param_groups()[0].options().set_lr(0.01);
      return SGD::step(closure);
    }
  };
  expect_all_fail(2, {"Decaying changes its groups' options in step()"}, [](const World& world) {
    Pair<Decaying, torch::optim::SGDOptions>(world, {0.1}).step_sharded(0);
    world.barrier();
  });
  struct Sharpness : torch::optim::SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure closure) override {
      param_groups()[0].params()[0].data().add_(0.1);
      return SGD::step(closure);
    }
  };
  expect_all_fail(2, {"Sharpness evaluates its closure again, or at other weights"},
                  [](const World& world) {
                    Pair<Clipping, torch::optim::SGDOptions>(world, {0.1}).optimizer.step([] {
                      return at::Tensor();
                    });
                    Pair<Sharpness, torch::optim::SGDOptions>(world, {0.1}).optimizer.step([] {
                      return at::Tensor();
                    });
                    world.barrier();
                  });
}

TEST(OwnOptimizers, AnOwnerWithoutRoomIsRefusedWithTheRemedy) {
  if (test_device_type() != c10::kCPU || std::getenv("LOCKSTEP_TEST_SANITIZED") != nullptr)
    GTEST_SKIP() << "it limits the address space";
  on_ranks(2, [](const World& world) {
    const TestModel model = make_mlp(4, 1500);
    const ShardedModel sharded = fully_shard(*model.module, world, model.units);
    std::uint64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{(pages * getpagesize()) + (200U << 20U), RLIM_INFINITY};
    setrlimit(RLIMIT_AS, &limit);
    const torch::optim::AdamOptions options;
    EXPECT_THAT([&] { Optimizer::wrap<Lamb>(sharded, options); },
                throws("UpdateScope::kPerTensor"));
    Optimizer::wrap<Lamb>(sharded, options, UpdateScope::kPerTensor);
  });
}

class OwnState : public ScratchTest {
 protected:
  template <typename Type, typename Options>
  void expect_resumes(
      Scope saved_scope, int saving_ranks, Scope scope, int ranks,
      const std::function<void(torch::optim::Optimizer&)>& change = [](auto&) {}) {
    clear();
    on_ranks(saving_ranks, [&](const World& world) {
      Pair<Type, Options> pair(world, Options(), saved_scope);
      change(pair.optimizer);
      for (std::uint64_t step = 0; step < 2; ++step) pair.step_sharded(step);
      pair.checkpointer().save(folder_ / "saved");
    });
    on_ranks(ranks, [&](const World& world) {
      Pair<Type, Options> pair(world, Options(), scope);
      change(pair.reference);
      for (std::uint64_t step = 0; step < 2; ++step) pair.step_reference(step);
      pair.checkpointer().load(folder_ / "saved");
      pair.step_both(2);
      pair.expect_same();
    });
  }
};

TEST_F(OwnState, WhatSaveWritesIsRestoredWithOwnOptions) {
  for (const Scope scope : kScopes) {
    expect_resumes<Drift<DriftOptions>, DriftOptions>(
        scope, 3, scope, scope == UpdateScope::kElementwise ? 3 : 2,
        [](auto& optimizer) { set_keep<DriftOptions>(optimizer, 0.8); });
  }
  on_ranks(2, [&](const World& world) {
    for (const Scope scope : kScopes) {
      Pair<Drift<DriftOptions>, DriftOptions> pair(world, {}, scope);
      EXPECT_THAT([&] { pair.checkpointer().load(folder_ / "saved"); },
                  throws("the same UpdateScope"));
    }
  });
}

TEST_F(OwnState, LibtorchsKindOfStateResumesInAnyScope) {
  expect_resumes<Lamb, torch::optim::AdamOptions>(UpdateScope::kPerTensor, 3, std::nullopt, 2);
  expect_resumes<torch::optim::Adam, torch::optim::AdamOptions>(std::nullopt, 3,
                                                                UpdateScope::kPerTensor, 2);
  expect_resumes<torch::optim::Adam, torch::optim::AdamOptions>(UpdateScope::kWholeModel, 2,
                                                                std::nullopt, 3);
}

TEST_F(OwnState, WhatACheckpointWouldLackIsRefused) {
  on_ranks(2, [&](const World& world) {
    Pair<Forgetful<DriftOptions>, DriftOptions> forgetful(world, {});
    EXPECT_THAT([&] { forgetful.checkpointer(); }, throws("Override its save and load"));
    Pair<Drift<OpaqueOptions>, OpaqueOptions> opaque(world, {});
    opaque.optimizer.param_groups()[0].options().set_lr(0.2);
    opaque.checkpointer().save(folder_ / "first");
    set_keep<OpaqueOptions>(opaque.optimizer, 0.1);
    EXPECT_THAT([&] { opaque.checkpointer().save(folder_ / "second"); },
                throws("cannot be passed on to a checkpoint"));
  });
}

TEST_F(OwnState, AGroupCanBeAddedLaterWhileARankHasJoined) {
  on_ranks(2, [&](const World& world) {
    for (const OffloadPolicy& offload :
         {OffloadPolicy(), OffloadPolicy(NVMeOffloadPolicy(folder_).host_budget_bytes(1 << 20))}) {
      for (const OptimizerKind kind : {OptimizerKind::kAdamW, OptimizerKind::kAdagrad,
                                       OptimizerKind::kLamb, OptimizerKind::kLambPerTensor}) {
        const auto [plain, model, sharded] =
            make_twins(world, square_mlp, [&](ShardOptions& options) { options.offload(offload); });
        std::vector<at::Tensor> first = sharded.parameters();
        const at::Tensor late = first.back();
        first.pop_back();
        Optimizer optimizer = make_optimizer(kind, sharded, first);
        const auto reference = make_reference_optimizer(kind, plain);
        Join join(world);
        for (std::uint64_t step = 0; step < 3; ++step) {
          reference->zero_grad();
          plain.loss({step}).backward();
          if (step == 0) plain.parameters().back().mutable_grad().reset();
          reference->step();
          if (world.rank() == 0) continue;
          if (step == 1)
            optimizer.add_param_group({{late}, optimizer.param_groups()[1].options().clone()});
          sharded.zero_grad();
          model.loss({step}).backward();
          optimizer.step();
        }
        join.finish();
        expect_same_weights(model, plain);
      }
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
