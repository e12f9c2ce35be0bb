// An ordinary libtorch call on a sharded model either works, or throws and says what to do.

#include <torch/script.h>
#include <torch/torch.h>

#include <random>
#include <sstream>
#include <thread>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

void with_twins(const std::function<void(const Twins&)>& body) {
  on_ranks(2, [&](const World& world) { body(make_twins(world, [] { return make_mlp(4); })); });
}

// Applies the same edit to the plain model and the sharded one.
void check_edit(const std::function<void(const TestModel&)>& edit) {
  with_twins([&](const Twins& twins) {
    const torch::NoGradGuard no_grad;
    for (const TestModel* each : {&twins.plain, &twins.model}) {
      each->loss({});  // Leaves units resident, which must not go stale.
      torch::manual_seed(3);
      edit(*each);
    }
    EXPECT_TRUE(is_close(twins.model.loss({}), twins.plain.loss({}), 1e-12));
    expect_same_weights(twins.model, twins.plain, 1e-12);
  });
}

TEST(RawAccess, ThrowsOutsideAScopeEvenIfTheUnitIsResident) {
  with_twins([](const Twins& twins) {
    twins.model.loss({});
    for (const char* name : {"0.weight", "3.weight"}) {
      const at::Tensor weight = twins.model.parameter(name);
      EXPECT_THAT([&] { weight.data_ptr(); }, throws("sharded.unshard()"));
      EXPECT_THAT([&] { weight.const_data_ptr(); }, throws("sharded.unshard()"));
      EXPECT_THAT([&] { (weight.accessor<double, 2>()); }, throws("sharded.unshard()"));
    }
  });
}

TEST(RawAccess, WorksInsideAScope) {
  with_twins([](const Twins& twins) {
    const at::Tensor weight = twins.model.parameter("1.weight");
    {
      const UnshardScope scope = twins.sharded.unshard({weight});
      const void* address = weight.data_ptr();
      twins.model.loss({}).backward();
      EXPECT_EQ(weight.data_ptr(), address);
      EXPECT_TRUE(
          is_close(at::from_blob(weight.data_ptr(), {8, 8}, weight.options().requires_grad(false)),
                   twins.plain.parameter("1.weight")));
      EXPECT_THAT([&] { twins.model.parameter("2.bias").data_ptr(); }, throws("unshard"));
      Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
      EXPECT_THAT([&] { optimizer.step(); }, throws("cannot step while an unshard() scope"));
    }
    EXPECT_THAT([&] { weight.data_ptr(); }, throws("unshard"));
  });
}

TEST(RawAccess, SeesAnOperatorsWriteUnderEveryStrategy) {
  on_ranks(2, [](const World& world) {
    for (const Strategy strategy : {Strategy::kZero3, Strategy::kDdp}) {
      const Twins twins = make_twins(
          world, [] { return make_mlp(); },
          [=](ShardOptions& options) { options.strategy(strategy); });
      const at::Tensor bias = twins.model.parameter("1.bias").detach();
      const UnshardScope scope = twins.sharded.unshard();
      bias.fill_(4);
      EXPECT_EQ(at::from_blob(bias.data_ptr(), {}, bias.options()).item<double>(), 4);
    }
  });
}

TEST(RawAccess, AWriteThroughAPointerIsNotLostInSilence) {
  expect_all_fail(2, {"unit '1' was written through a pointer"}, [](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(); });
    {
      const UnshardScope scope = twins.sharded.unshard();
      const at::Tensor weight = twins.model.parameter("1.weight");
      // The element is in rank 0's shard.
      if (world.rank() == 1)
        at::from_blob(weight.data_ptr(), {1}, weight.options().requires_grad(false)).fill_(5);
    }
    world.barrier();
  });
}

at::Tensor first_element(const at::Tensor& tensor) {
  at::Tensor copy = at::empty({}, tensor.options().requires_grad(false));
  std::jthread([&] {
    const torch::NoGradGuard no_grad;
    copy.copy_(tensor.flatten()[0]);
  }).join();
  EXPECT_NE(tensor.data_ptr(), nullptr);
  return copy;
}
TORCH_LIBRARY(lockstep_test, library) { library.def("first_element", first_element); }

TEST(RawAccess, ARegisteredOperatorMayUsePointersAndThreads) {
  with_twins([](const Twins& twins) {
    const auto op = c10::Dispatcher::singleton()
                        .findSchemaOrThrow("lockstep_test::first_element", "")
                        .typed<at::Tensor(const at::Tensor&)>();
    EXPECT_TRUE(
        is_close(op.call(twins.model.parameter("2.bias")), twins.plain.parameter("2.bias")[0]));
  });
}

TEST(Archives, SaveThrowsOutsideAScopeAndWorksInside) {
  with_twins([](const Twins& twins) {
    std::stringstream file;
    EXPECT_THAT([&] { torch::save(twins.model.module, file); }, throws("sharded.unshard()"));
    file.str("");
    {
      const UnshardScope scope = twins.sharded.unshard();
      torch::save(twins.model.module, file);
    }
    TestModel loaded = make_mlp(4);
    torch::load(loaded.module, file);
    expect_same_weights(loaded, twins.plain, 0);
  });
}

TEST(Archives, LoadCopiesIntoTheShards) {
  check_edit([](const TestModel& model) {
    const TestModel other = make_mlp(4);
    other.move_to(model.parameters().front().device());
    std::stringstream file;
    torch::save(other.module, file);
    std::shared_ptr<torch::nn::Module> module = model.module;
    torch::load(module, file);
  });
}

TEST(Archives, AnOptimizerRefusesThem) {
  with_twins([](const Twins& twins) {
    const AdamW optimizer(twins.sharded);
    std::stringstream file;
    EXPECT_THAT([&] { torch::save(optimizer, file); }, throws("sharded optimizer cannot be saved"));
  });
}

TEST(Writes, LateInitialisation) {
  check_edit([](const TestModel& model) {
    torch::nn::init::xavier_uniform_(model.parameter("0.weight"));
    torch::nn::init::orthogonal_(model.parameter("3.weight"));
    model.module->children()[2]->as<torch::nn::Linear>()->reset_parameters();
  });
}

TEST(Writes, InPlaceThroughViewsAndIntoOut) {
  check_edit([](const TestModel& model) {
    model.parameter("3.weight").clamp_(-0.1, 0.1);
    model.parameter("2.weight").t()[5].zero_();
    model.parameter("1.weight").data().mul_(2).add_(model.parameter("1.weight").t().clone());
    at::Tensor bias = model.parameter("3.bias");
    at::sin_out(bias, model.parameter("0.bias"));
    model.parameter("0.weight").index_put_({model.parameter("0.weight") > 0}, 1);
  });
}

TEST(Writes, ForeachOperators) {
  check_edit([](const TestModel& model) {
    const std::vector<at::Tensor> halves = at::_foreach_mul(model.parameters(), 0.5);
    at::_foreach_lerp_(model.parameters(), halves, 0.25);
    at::_foreach_addcmul_(model.parameters(), halves, halves, at::arange(8, at::kDouble));
  });
}

TEST(Writes, StatisticsThatBatchNormDoesNotDeclare) {
  check_edit([](const TestModel& model) {
    const at::Tensor mean = model.parameter("0.bias").detach();
    const at::Tensor variance = model.parameter("3.bias").detach();
    at::batch_norm(random_values({4, 8}, 1).to(mean.device()), {}, {}, mean, variance, true, 0.1,
                   1e-5, false);
  });
}

TEST(Writes, ForeachStaysWithinTheBudget) {
  with_twins([](const Twins& twins) {
    const std::vector<at::Tensor> norms = at::_foreach_norm(twins.model.parameters());
    EXPECT_TRUE(
        is_close(at::stack(norms), at::stack(at::_foreach_norm(twins.plain.parameters())), 1e-12));
    const ShardStats stats = twins.sharded.stats();
    EXPECT_EQ(stats.peak_gathered_bytes, stats.parameter_bytes);  // Two of four, on two ranks.
  });
}

TEST(Writes, UnseededRanksEndUpWithOneModel) {
  on_ranks(3, [](const World& world) {
    torch::manual_seed(std::random_device()());
    const TestModel model = make_mlp(2, 32);
    const ShardedModel sharded = fully_shard(*model.module, world, model.units);
    const at::Tensor weight = model.parameter("0.weight");
    torch::nn::init::orthogonal_(weight);
    // A mix of the ranks' results would not be orthogonal.
    EXPECT_TRUE(is_close(weight.mm(weight.t()), at::eye(32), 1e-5));
    for (const at::Tensor& parameter : model.parameters()) {
      for (const at::Tensor& theirs : world.all_gather(parameter)) {
        EXPECT_TRUE(is_close(theirs, parameter));
      }
    }
  });
}

TEST(Writes, ThatCannotWorkAreRefused) {
  with_twins([](const Twins& twins) {
    at::Tensor weight = twins.model.parameter("0.weight");
    const at::Tensor rows = at::zeros({1}, weight.options().dtype(at::kLong).requires_grad(false));
    EXPECT_THAT([&] { weight.mul_(2); }, throws("NoGradGuard"));
    const torch::NoGradGuard no_grad;
    EXPECT_THAT([&] { weight.t_(); }, throws("shape or strides"));
    EXPECT_THAT([&] { at::embedding_renorm_(weight, rows, 1, 2); }, throws("max_norm"));
    EXPECT_THAT([&] { weight.set_(at::zeros({2}, weight.options())); }, throws("shape [2]"));
    EXPECT_THAT([&] { at::empty({0}, weight.options()).set_(weight); }, throws("clone()"));
    expect_same_weights(twins.model, twins.plain, 0);
  });
}

TEST(Writes, ByOneRankAloneFailEverywhere) {
  expect_all_fail(2, {"rank 1: a write to '0.bias'", "rank 0: barrier()"}, [](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(); });
    if (world.rank() == 1) twins.model.parameter("0.bias").detach().zero_();
    world.barrier();
  });
}

TEST(StockTools, ThatReadGradientsThrowAndNameTheReplacement) {
  with_twins([](const Twins& twins) {
    twins.model.loss({}).backward();
    const std::vector<at::Tensor> parameters = twins.model.parameters();
    EXPECT_THAT([&] { torch::optim::SGD(parameters, 0.1).step(); }, throws("Optimizer::wrap"));
    EXPECT_THAT([&] { torch::optim::AdamW(parameters).step(); }, throws("lockstep::AdamW"));
    EXPECT_THAT([&] { torch::nn::utils::clip_grad_norm_(parameters, 1); },
                throws("ShardedModel::clip_grad_norm_"));
    EXPECT_THAT([&] { torch::nn::utils::clip_grad_value_(parameters, 1); }, throws("placeholder"));
    EXPECT_THAT([&] { parameters[0].grad().sum(); }, throws("placeholder"));
    parameters[0].mutable_grad() = at::ones_like(parameters[0]);
    EXPECT_THAT([&] { twins.sharded.sync_gradients(); }, throws("'0.weight' was assigned to"));
  });
}

TEST(StockTools, ASchedulerWorks) {
  with_twins([](const Twins& twins) {
    Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, twins.sharded);
    const auto reference = make_reference_optimizer(OptimizerKind::kAdamW, twins.plain);
    const auto train = [](const TestModel& model, torch::optim::Optimizer& any) {
      torch::optim::StepLR scheduler(any, 1, 0.5);
      for (std::uint64_t step = 0; step < 4; ++step) {
        any.zero_grad();
        model.loss({step}).backward();
        any.step();
        scheduler.step();
      }
    };
    train(twins.model, optimizer);
    train(twins.plain, *reference);
    expect_same_weights(twins.model, twins.plain);
  });
}

TEST(Moves, ToAnotherDtypeThrowAndToTheSamePlacePass) {
  with_twins([](const Twins& twins) {
    EXPECT_THAT([&] { twins.model.module->to(at::kFloat); }, throws("before fully_shard"));
    twins.model.module->to(at::kDouble);
    twins.model.module->to(twins.sharded.world().device());
    EXPECT_THAT([&] { twins.model.parameters()[0].data_ptr(); }, throws("sharded"));
    expect_same_weights(twins.model, twins.plain, 0);
  });
}

TEST(Copies, AreOrdinaryTensors) {
  with_twins([](const Twins& twins) {
    const at::Tensor weight = twins.model.parameter("0.weight").detach();
    const std::vector<at::Tensor> copies{
        weight.clone(), weight._lazy_clone(), weight.t().contiguous().t(),
        twins.model.module->children()[0]->clone()->parameters()[0]};
    twins.model.loss({}).backward();
    for (const at::Tensor& copy : copies) {
      EXPECT_NE(copy.data_ptr(), nullptr);
      EXPECT_TRUE(is_close(copy, twins.plain.parameter("0.weight")));
    }
  });
}

TEST(Modes, InferenceDoesNotTaintLaterTraining) {
  with_twins([](const Twins& twins) {
    {
      const c10::InferenceMode inference;
      EXPECT_TRUE(is_close(twins.model.loss({}), twins.plain.loss({})));
    }
    twins.model.loss({}).backward();
    make_optimizer(OptimizerKind::kSgd, twins.sharded).step();
    twins.plain.loss({}).backward();
    make_reference_optimizer(OptimizerKind::kSgd, twins.plain)->step();
    expect_same_weights(twins.model, twins.plain);
  });
}

TEST(TorchScript, AFunctionOfShardedParametersWorks) {
  with_twins([](const Twins& twins) {
    const auto unit = torch::jit::compile("def f(w, b):\n  return torch.tanh(w * b + b) * w\n");
    const auto run = [&](const TestModel& model) {
      return unit->run_method("f", model.parameter("0.weight"), model.parameter("3.bias"))
          .toTensor();
    };
    // The executor optimises after a few runs.
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(is_close(run(twins.model), run(twins.plain), 1e-12));
  });
}

TEST(Threads, OtherThanTheTrainersAreRefused) {
  with_twins([](const Twins& twins) {
    std::jthread([&] {
      EXPECT_THAT([&] { twins.model.loss({}); }, throws("a thread other than the one that trains"));
    }).join();
    std::jthread([&] {
      twins.sharded.zero_grad();
      EXPECT_TRUE(is_close(twins.model.loss({}), twins.plain.loss({})));
    }).join();
  });
}

}  // namespace
}  // namespace lockstep::testing
