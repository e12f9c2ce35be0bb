#include <torch/nn/module.h>
#include <torch/utils.h>
#include <unistd.h>
#include <csignal>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

using enum PipelineSchedule;
using ::testing::ElementsAre;
using Tensors = PipelinePlan::Tensors;
using Change = std::function<void(PipelinePlan&)>;

Twins piped_twins(const World& world, int stages, const Change& change = {}) {
  PipelinePlan plan;
  const auto factory = [&] {
    TestModel model = make_layered();
    plan = *model.layers;
    return model;
  };
  return make_twins(world, factory, [&](ShardOptions& options) {
    if (change) change(plan);
    options.mesh(Mesh(world, {{"pipeline", stages}, {"shard"}})).pipeline(plan);
  });
}

std::vector<MicroBatch> micro_batches(const TestModel& model, std::uint64_t count) {
  std::vector<MicroBatch> made;
  for (std::uint64_t seed = 0; seed < count; ++seed) made.push_back(model.micro_batch({seed}));
  return made;
}

class EachSchedule : public ::testing::TestWithParam<PipelineSchedule> {};
INSTANTIATE_TEST_SUITE_P(All, EachSchedule,
                         ::testing::Values(kGPipe, k1F1B, kInterleaved, kZeroBubble));

TEST_P(EachSchedule, EqualsOneRankWithFewerMicroBatchesThanStagesOrNone) {
  Epoch epoch = make_epoch({4}, 6);
  epoch[0][1].resize(1);
  epoch[0][2].clear();
  expect_parity_on_ranks({.model = [] { return make_layered(); },
                          .epochs = {epoch},
                          .clip = 0.5,
                          .pipeline = GetParam(),
                          .stages = 4});
}

TEST_P(EachSchedule, PipelinesMayHoldFiveOneAndNoMicroBatchesInAStep) {
  Epoch epoch = make_epoch({3, 2, 1}, 5);
  epoch[1][0].resize(1);
  epoch[2][0].clear();
  expect_parity_on_ranks({.model = [] { return make_layered({.recomputes = true}); },
                          .epochs = {epoch},
                          .clip = 0.5,
                          .pipeline = GetParam(),
                          .stages = 2});
}

TEST_P(EachSchedule, CutTensorsCrossTheBoundaries) {
  expect_parity_on_ranks({.model = [] { return make_layered(); },
                          .epochs = {make_epoch({2}, 3)},
                          .tensor_size = 2,
                          .context_size = 2,
                          .token_dimension = 1,
                          .pipeline = GetParam(),
                          .stages = 2});
}

TEST_P(EachSchedule, EveryStageGetsTheLossAndTheResults) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] =
        piped_twins(world, 3, [](PipelinePlan& plan) { plan.schedule(GetParam()); });
    const Pipeline pipeline(sharded);
    const at::Tensor expected = plain.loss({0}) + plain.loss({1});
    EXPECT_TRUE(is_close(pipeline.evaluate(micro_batches(model, 2)), expected, 1e-12));
    EXPECT_TRUE(is_close(pipeline.step(micro_batches(model, 2)), expected, 1e-12));
    EXPECT_EQ(pipeline.step({}).item<double>(), 0);

    const std::vector<Tensors> results = pipeline.forward(micro_batches(model, 2));
    const at::Tensor logits = at::linear(results.at(1).at(0), plain.parameter("embed.weight"));
    EXPECT_TRUE(is_close(3 * at::cross_entropy_loss(logits.flatten(0, 1),
                                                    plain.micro_batch({1}).target[0].flatten()),
                         plain.loss({1}), 1e-12));
    EXPECT_TRUE(results[1].at(3).is_cpu());
    EXPECT_FALSE(results[1].at(4).defined());
    const auto finish = [&](const Tensors& /*in*/, const MicroBatch& /*batch*/) {
      return Tensors{at::scalar_tensor(world.rank())};
    };
    EXPECT_EQ(pipeline.forward(micro_batches(model, 1), finish)[0][0].item<int>(), 2);
  });
}

TEST(Pipelines, AStageHoldsOnlyItsOwnParametersAndAllCanBeReadAndWritten) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = piped_twins(world, 2);
    EXPECT_THAT(Pipeline(sharded).leg_sizes(), ElementsAre(4, 4));
    const Twins whole_model = piped_twins(world, 1);
    EXPECT_LT(sharded.stats().parameter_bytes, 1.3 * whole_model.sharded.stats().parameter_bytes);
    {
      const torch::NoGradGuard no_grad;
      for (const TestModel* each : {&model, &plain}) {
        for (const char* name : {"embed.weight", "0.up.weight", "5.down.bias"})
          each->parameter(name).mul_(2);
      }
    }
    expect_same_weights(model, plain);
    EXPECT_TRUE(
        is_close(Pipeline(sharded).evaluate(micro_batches(model, 1)), plain.loss({0}), 1e-12));
    whole_model.sharded.lerp_(sharded, 1);
    expect_same_weights(whole_model.model, plain);
    if (world.rank() < 2) {
      EXPECT_THAT([&] { model.parameter("5.up.weight").sum(); },
                  throws("stage 0 does not have unit '5' of stage 1"));
    }
  });
}

TEST(Pipelines, OtherStagesWeightsAreReadWithTheirAdaptersAndNotRun) {
  on_ranks(2, [](const World& world) {
    const TestModel model = make_layered();
    const ShardedModel sharded = fully_shard(*model.module, world,
                                             ShardOptions()
                                                 .mesh(Mesh(world, {{"pipeline"}}))
                                                 .pipeline(model.layers)
                                                 .lora(LoraOptions(2, {"up"})));
    const torch::NoGradGuard no_grad;
    model.parameter("5.up.lora_b").fill_(1);
    const auto whole = [&](const char* name) {
      return sharded.full_parameter(model.parameter(name));
    };
    const at::Tensor a = whole("5.up.lora_a");
    const at::Tensor expected = whole("5.up.weight") + a.sum(1);
    EXPECT_TRUE(is_close(model.parameter("5.up.weight").clone(), expected, 1e-12));
    EXPECT_THAT([&] { model.loss({0}); }, throws("Run the model with Pipeline::forward"));
  });
}

TEST(Pipelines, AnEvaluationMayBeLong) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = piped_twins(world, 2);
    at::Tensor expected = plain.loss({0});
    for (std::uint64_t seed = 1; seed < 35; ++seed) expected = expected + plain.loss({seed});
    EXPECT_TRUE(is_close(Pipeline(sharded).evaluate(micro_batches(model, 35)), expected, 1e-10));
  });
}

TEST(Pipelines, ZeroBubbleRefusesAnInputThatIsOverwrittenBeforeItsTurn) {
  expect_all_fail(2, {"written in place before the zero-bubble"}, [](const World& world) {
    const TestModel model = make_mlp(2);
    const at::Tensor state = at::ones({1, 8}, at::dtype(at::kDouble).device(world.device()));
    const auto plan =
        PipelinePlan()
            .layer({"0"}, [](const at::Tensor& x) { return x; })
            .loss({"1"},
                  [&](const Tensors& in, const MicroBatch& /*batch*/) {
                    return at::linear(state.copy_(in[0]), model.parameter("1.weight")).sum();
                  })
            .schedule(kZeroBubble);
    const ShardedModel sharded = fully_shard(
        *model.module, world, ShardOptions().mesh(Mesh(world, {{"pipeline"}})).pipeline(plan));
    Pipeline(sharded).step({{{state * 2}}, {{state * 3}}});
    world.barrier();
  });
}

TEST(Pipelines, TheUserMaySetTheLegs) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] =
        piped_twins(world, 2, [](PipelinePlan& plan) { plan.leg_sizes({7, 1}); });
    EXPECT_THAT(Pipeline(sharded).leg_sizes(), ElementsAre(7, 1));
    Pipeline(sharded).step(micro_batches(model, 1));
    (plain.loss({0}) / 3).backward();
    EXPECT_TRUE(is_close(sharded.full_gradient(model.parameter("embed.weight")),
                         plain.parameter("embed.weight").grad(), 1e-12));
  });
}

TEST(Pipelines, ALastStageMayMakeCollectivesOfItsOwnBetweenCalls) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = piped_twins(world, 2);
    for (int call = 0; call < 3 + (world.rank() % 2); ++call) {
      const at::Tensor loss = Pipeline(sharded).evaluate(micro_batches(model, 1));
      if (world.rank() < 2 || call == 3) continue;
      world.group({2, 3}).all_reduce(loss);
      EXPECT_TRUE(is_close(loss, 2 * plain.loss({0}), 1e-12));
    }
  });
}

TEST(Pipelines, APlanThatCannotBeIsRefusedByName) {
  on_ranks(2, [](const World& world) {
    const auto expect_refused = [&](const Change& change, const std::string& message) {
      EXPECT_THAT([&] { piped_twins(world, 2, change); }, throws(message));
    };
    const auto same = [](const at::Tensor& x) { return x; };
    const auto first = [](const Tensors& in, const MicroBatch& /*batch*/) { return in[0]; };
    expect_refused([&](PipelinePlan& plan) { plan.layer({"6"}, same); },
                   "the pattern '6' of the PipelinePlan matches no");
    expect_refused([&](PipelinePlan& plan) { plan = PipelinePlan().layer({"*"}, same); },
                   "needs a loss");
    expect_refused(
        [&](PipelinePlan& plan) {
          plan = PipelinePlan().layer({"[0-4]"}, same).loss({"embed"}, first);
        },
        "names '5.up.weight' among its modules");
    expect_refused([&](PipelinePlan& plan) { plan.layer({}, same, -1); }, "cost must be finite");
    expect_refused([](PipelinePlan& plan) { plan.leg_sizes({4, 3}); }, "add up to 8, not 4, 3");
    expect_refused([](PipelinePlan& plan) { plan.schedule(kInterleaved).legs_per_stage(5); },
                   "has 10 legs");
    const TestModel model = make_mlp();
    EXPECT_THAT(
        [&] {
          (void)fully_shard(*model.module, world, ShardOptions().mesh(Mesh(world, {{"pipeline"}})));
        },
        throws("needs ShardOptions::pipeline"));
    EXPECT_THAT([&] { Pipeline(fully_shard(*model.module, world)); },
                throws("a Pipeline needs a model"));
  });
}

TEST(Pipelines, StagesThatDisagreeAreNamed) {
  expect_all_fail(2, {"Pipeline::step(1 micro-batches)", "Pipeline::step(2 micro-batches)"},
                  [](const World& world) {
                    const Twins twins = piped_twins(world, 2);
                    Pipeline(twins.sharded).step(micro_batches(twins.model, 1 + world.rank()));
                  });
  expect_all_fail(2, {"rank 1", "All stages of a pipeline join together"}, [](const World& world) {
    const Twins twins = piped_twins(world, 2);
    Join join(world);
    if (world.rank() == 0) Pipeline(twins.sharded).step(micro_batches(twins.model, 1));
    join.finish();
  });
}

// Two pipelines of two stages. Rank 3 calls `mishap` in its second micro-batch.
std::vector<Outcome> with_mishap(const std::function<void(const World&)>& mishap,
                                 int stuck_rank = -1) {
  const auto body = [&](const World& world) {
    int calls = 0;
    const Twins twins = piped_twins(world, 2, [&](PipelinePlan& plan) {
      plan.layer({}, [&](const at::Tensor& x) {
        if (world.rank() == 3 && ++calls == 2) mishap(world);
        return x;
      });
    });
    Pipeline(twins.sharded).step(micro_batches(twins.model, 4));
    twins.sharded.sync_gradients();
  };
  WorldSetup setup;
  if (stuck_rank >= 0) setup.options.timeout(std::chrono::seconds(6));
  return launch_world({.ranks = 4, .stuck_rank = stuck_rank}, body, setup);
}

void expect_survivors_say(const std::vector<Outcome>& outcomes, const std::string& cause) {
  for (const int rank : {0, 1, 2}) expect_failure(outcomes[rank], {"rank 3", cause});
}

TEST(Pipelines, AStageThatThrowsIsNamedOnEverySurvivor) {
  expect_survivors_say(with_mishap([](const World&) { throw std::runtime_error("no such luck"); }),
                       "no such luck");
  expect_survivors_say(with_mishap([](const World& world) { world.barrier(); }),
                       "is not possible inside a layer of a Pipeline");
}

TEST(Pipelines, SoIsOneThatDies) {
  expect_survivors_say(with_mishap([](const World&) { std::raise(SIGKILL); }), "is gone");
}

TEST(Pipelines, SoIsOneThatFreezesOrIsStuck) {
  expect_survivors_say(with_mishap([](const World&) { std::raise(SIGSTOP); }, 3),
                       "does not respond");
  expect_survivors_say(with_mishap([](const World&) { pause(); }, 3), "is busy or stuck");
}

class PipelineCheckpoints : public ScratchTest {};

TEST_F(PipelineCheckpoints, ResumeUnderAnyOtherLayout) {
  on_ranks(4, [&](const World& world) {
    const Twins reference = piped_twins(world, 1);
    const auto reference_optimizer =
        make_reference_optimizer(OptimizerKind::kAdamW, reference.plain);
    std::uint64_t step = 0;
    for (const int stages : {4, 2, 1, 4}) {
      const auto [unused, model, sharded] = piped_twins(world, stages);
      Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, sharded);
      Checkpointer checkpointer(world);
      checkpointer.add("model", sharded);
      checkpointer.add("optimizer", optimizer);
      if (step > 0) checkpointer.load(folder_ / std::to_string(step));
      Pipeline(sharded).step({model.micro_batch({step})});
      optimizer.step();
      reference_optimizer->zero_grad();
      (reference.plain.loss({step}) / 3).backward();
      reference_optimizer->step();
      expect_same_weights(model, reference.plain);
      checkpointer.save(folder_ / std::to_string(++step));
    }
  });
}

// It counts its micro-batches in a buffer, on the last stage.
TestModel make_counting() {
  TestModel model = make_layered();
  model.layers->layer({}, [count = model.module->register_buffer("count", at::zeros({}))](
                              const Tensors& in, const MicroBatch& /*batch*/) {
    count.add_(1);
    return in;
  });
  return model;
}

TEST_F(PipelineCheckpoints, AndSnapshotsHaveTheBuffersOfTheStageThatRanThem) {
  on_ranks(2, [&](const World& world) {
    const TestModel model = make_counting();
    const ShardedModel sharded =
        fully_shard(*model.module, world,
                    ShardOptions().mesh(Mesh(world, {{"pipeline"}})).pipeline(model.layers));
    Pipeline(sharded).step(micro_batches(model, 3));
    const TestModel other = make_counting();
    if (world.rank() == 0) {
      sharded.snapshot_into(*other.module);
      EXPECT_EQ(other.buffers()[0].item<int>(), 3);
    }
    Checkpointer saver(world);
    saver.add("model", sharded);
    saver.save(folder_ / "saved");
    const TestModel resumed = make_counting();
    const ShardedModel unpiped = fully_shard(*resumed.module, world);
    Checkpointer loader(world);
    loader.add("model", unpiped);
    loader.load(folder_ / "saved");
    EXPECT_EQ(resumed.buffers()[0].item<int>(), 3);
  });
}

}  // namespace
}  // namespace lockstep::testing
