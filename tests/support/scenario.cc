#include "lockstep/tests/support/scenario.h"

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim.h>
#include <torch/utils.h>

#include <algorithm>
#include <random>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/own_optimizers.h"
#include "lockstep/tests/support/plain_muon.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

namespace optim = torch::optim;

std::vector<at::Tensor> unique(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> found;
  for (const at::Tensor& tensor : tensors) {
    if (std::ranges::none_of(found, [&](const auto& t) { return t.is_same(tensor); })) {
      found.push_back(tensor);
    }
  }
  return found;
}

// Calls build(type tag, groups, defaults) for the optimizer of this kind.
template <typename Build>
auto with_options(OptimizerKind kind, const std::vector<at::Tensor>& parameters,
                  const Build& build) {
  const auto grouped = [&]<typename Stock, typename Options>(std::type_identity<Stock> stock,
                                                             const Options& options) {
    Optimizer::ParamGroups groups;
    for (const bool matrices : {true, false}) {
      std::vector<at::Tensor> members = parameters;
      std::erase_if(members, [&](const at::Tensor& p) { return (p.dim() >= 2) != matrices; });
      groups.emplace_back(
          members, std::make_unique<Options>(Options(options).weight_decay(matrices ? 0.1 : 0.02)));
    }
    return build(stock, groups, options);
  };
  // A larger eps than usual, or Adam would blow up the rounding in gradients that should be zero.
  switch (kind) {
    case OptimizerKind::kSgd:
      return grouped(std::type_identity<optim::SGD>(), optim::SGDOptions(0.05));
    case OptimizerKind::kMomentum:
      return grouped(std::type_identity<optim::SGD>(), optim::SGDOptions(0.05).momentum(0.9));
    case OptimizerKind::kAdam:
      return grouped(std::type_identity<optim::Adam>(), optim::AdamOptions(0.01).eps(1e-6));
    case OptimizerKind::kRmsprop:
      return grouped(std::type_identity<optim::RMSprop>(), optim::RMSpropOptions(0.003).eps(1e-6));
    case OptimizerKind::kAdagrad:
      return grouped(std::type_identity<optim::Adagrad>(), optim::AdagradOptions(0.02).eps(1e-6));
    case OptimizerKind::kLamb:
    case OptimizerKind::kLambPerTensor:
      return grouped(std::type_identity<Lamb>(), optim::AdamOptions(0.02));
    default:
      return grouped(std::type_identity<optim::AdamW>(),
                     optim::AdamWOptions(0.01).betas({0.8, 0.95}).eps(1e-6));
  }
}

struct ReferenceRun {
  std::vector<std::vector<double>> norms;  // By epoch and step.
  std::int64_t steps = 0;
};

// For fp16. It is never changed, as nothing here overflows.
double loss_scale(const Scenario& scenario) { return scenario.compute_dtype == at::kHalf ? 16 : 1; }

// Gives the unsharded model the same parameters, with the same values.
void give_adapters(const TestModel& plain, const TestModel& model, const ShardedModel& sharded) {
  const auto modules = plain.module->named_modules();
  for (const std::string& name : model.parameter_names()) {
    const at::Tensor parameter = model.parameter(name);
    const std::size_t dot = name.rfind('.');
    if (name.find(".lora_") == std::string::npos) {
      plain.parameter(name).requires_grad_(parameter.requires_grad());
    } else {
      modules[name.substr(0, dot)]->register_parameter(name.substr(dot + 1),
                                                       sharded.full_parameter(parameter).clone());
    }
  }
}

void backward_through_sums(const Scenario& scenario, const TestModel& model, const Batch& batch) {
  const LoraOptions& lora = *scenario.lora;
  const TestModel merged = scenario.model();
  merged.move_to(model.parameters().front().device());
  const std::vector<std::string> names = model.parameter_names();
  std::vector<std::pair<at::Tensor, at::Tensor>> sums;
  for (const std::string& name : merged.parameter_names()) {
    at::Tensor sum = model.parameter(name);
    const std::string layer = name.substr(0, name.rfind('.'));
    if (name.ends_with(".weight") && std::ranges::count(names, layer + ".lora_a") > 0) {
      const at::Tensor update =
          model.parameter(layer + ".lora_a").mm(model.parameter(layer + ".lora_b"));
      sum = sum + ((lora.fan_in_fan_out() ? update : update.t()) *
                   (*lora.alpha() / static_cast<double>(lora.rank())));
    }
    merged.parameter(name).detach().copy_(sum.detach());
    if (sum.requires_grad()) sums.emplace_back(sum, merged.parameter(name).requires_grad_());
  }
  merged.loss(batch).backward();
  for (const auto& [sum, copy] : sums) {
    if (copy.grad().defined()) sum.backward(copy.grad());
  }
}

void reference_backward(const Scenario& scenario, const TestModel& model, const Batch& batch) {
  if (scenario.lora) {
    backward_through_sums(scenario, model, batch);
    return;
  }
  if (!scenario.compute_dtype) {
    model.loss(batch).backward();
    return;
  }
  const std::vector<at::Tensor> masters = model.parameters();
  const TestModel rounded = scenario.model();
  rounded.move_to(masters.front().device());
  rounded.convert_to(*scenario.compute_dtype);
  const std::vector<at::Tensor> copies = rounded.parameters();
  for (std::size_t i = 0; i < masters.size(); ++i) copies[i].detach().copy_(masters[i].detach());
  (rounded.loss(batch) * loss_scale(scenario)).backward();
  for (std::size_t i = 0; i < masters.size(); ++i) {
    if (!masters[i].requires_grad()) continue;
    masters[i].backward(copies[i].grad().to(at::kDouble) / loss_scale(scenario));
  }
}

// Returns what the summed gradients are to be divided by.
double accumulate_step(const Scenario& scenario, const TestModel& model, const Epoch& epoch,
                       std::size_t step) {
  double weight = 0;
  double contributors = 0;
  for (const RankEpoch& windows : epoch) {
    if (step >= windows.size() || windows[step].empty()) continue;
    ++contributors;
    for (const Batch& batch : windows[step]) {
      reference_backward(scenario, model, batch);
      weight += static_cast<double>(batch.items);
    }
  }
  if (scenario.divisor == Divisor::kWeight && contributors > 0) return weight;
  return scenario.divisor == Divisor::kWorldSize ? static_cast<double>(epoch.size())
                                                 : std::max(contributors, 1.0);
}

ReferenceRun run_reference(const Scenario& scenario, const TestModel& model) {
  const auto optimizer = make_reference_optimizer(scenario.optimizer, model);
  const double base_lr = optimizer->defaults().get_lr();
  const std::vector<at::Tensor> parameters = unique(model.parameters());
  ReferenceRun run;
  for (const Epoch& epoch : scenario.epochs) {
    std::vector<double>& norms = run.norms.emplace_back();
    for (std::size_t step = 0; step < std::ranges::max(epoch, {}, &RankEpoch::size).size();
         ++step) {
      optimizer->zero_grad();
      const double divisor = accumulate_step(scenario, model, epoch, step);
      norms.push_back(0);
      if (divisor == 0) continue;
      for (const at::Tensor& parameter : parameters) {
        if (parameter.grad().defined()) parameter.grad().div_(divisor);
      }
      if (scenario.clip)
        norms.back() = torch::nn::utils::clip_grad_norm_(parameters, *scenario.clip);
      for (auto& group : optimizer->param_groups()) {
        group.options().set_lr(base_lr * (scenario.schedule ? scenario.schedule(run.steps) : 1));
      }
      optimizer->step();
      ++run.steps;
    }
  }
  return run;
}

void accumulate_sharded(const Scenario& scenario, const Trained& trained, const Window& window,
                        const GradScaler& scaler, const std::function<void()>& after_forward) {
  for (const Batch& batch : window) {
    const bool is_last = &batch == &window.back();
    trained.sharded.set_requires_gradient_sync(is_last || !scenario.sync_last_only);
    trained.sharded.set_requires_all_reduce(is_last || !scenario.all_reduce_last_only);
    const at::Tensor loss = scaler.scale(trained.model.loss(batch));
    after_forward();
    if (scenario.divisor == Divisor::kWeight) {
      trained.sharded.backward(loss, static_cast<double>(batch.items));
    } else {
      loss.backward();
    }
  }
}

}  // namespace

Epoch make_epoch(const std::vector<int>& steps, int micro_batches, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Epoch epoch;
  for (const int count : steps) {
    for (Window& window : epoch.emplace_back(count, Window(micro_batches))) {
      for (Batch& batch : window) batch = {random(), static_cast<std::int64_t>(1 + (random() % 4))};
    }
  }
  return epoch;
}

Twins make_twins(const World& world, const ModelFactory& factory,
                 const std::function<void(ShardOptions&)>& configure) {
  torch::manual_seed(7);
  TestModel plain = factory();
  plain.move_to(world.device());
  torch::manual_seed(7 + world.rank());
  TestModel model = factory();
  ShardOptions options = model.units;
  if (configure) configure(options);
  ShardedModel sharded = fully_shard(*model.module, world, options);
  return {std::move(plain), std::move(model), std::move(sharded)};
}

std::unique_ptr<optim::Optimizer> make_reference_optimizer(OptimizerKind kind,
                                                           const TestModel& model) {
  return with_options(
      kind, unique(model.parameters()),
      [kind]<typename Stock>(std::type_identity<Stock>, const auto& groups,
                             const auto& defaults) -> std::unique_ptr<optim::Optimizer> {
        if constexpr (std::is_same_v<Stock, optim::AdamW>) {
          if (kind == OptimizerKind::kMuon) return std::make_unique<PlainMuon>(groups, defaults);
        }
        return std::make_unique<Stock>(groups, defaults);
      });
}

Optimizer make_optimizer(OptimizerKind kind, const ShardedModel& sharded,
                         const std::optional<std::vector<at::Tensor>>& parameters) {
  return with_options(
      kind, parameters.value_or(sharded.parameters()),
      [&]<typename Stock>(std::type_identity<Stock>, const auto& groups,
                          const auto& defaults) -> Optimizer {
        if constexpr (std::is_same_v<Stock, optim::AdamW>) {
          if (kind != OptimizerKind::kMuon) return AdamW(sharded, groups, defaults);
          const auto muon = MuonOptions(defaults.lr()).momentum(PlainMuon::kMomentum);
          return Optimizer(sharded, {group_of(groups[0].params(), muon), groups[1]});
        } else {
          return Optimizer::wrap<Stock>(sharded, groups, defaults,
                                        kind == OptimizerKind::kLambPerTensor
                                            ? std::optional(UpdateScope::kPerTensor)
                                            : std::nullopt);
        }
      });
}

void expect_same_weights(const TestModel& actual, const TestModel& expected, double tolerance) {
  for (const std::string& name : expected.parameter_names()) {
    // A copy into double gets the master values, whatever the parameter computes in.
    const torch::NoGradGuard no_grad;
    const at::Tensor wanted = expected.parameter(name);
    EXPECT_TRUE(is_close(at::empty_like(wanted).copy_(actual.parameter(name)), wanted, tolerance))
        << name;
  }
}

Trained expect_parity(const World& world, const Scenario& scenario) {
  std::optional<PipelinePlan> layers;  // Of the latest model.
  const auto factory = [&] {
    TestModel made = scenario.model();
    layers = made.layers;
    return made;
  };
  auto [plain, model, sharded] = make_twins(world, factory, [&](ShardOptions& options) {
    if (scenario.replicas > 1)
      options.mesh(Mesh(world, {{"replicate", scenario.replicas}, {"shard"}}));
    if (scenario.compute_dtype) {
      options.mixed_precision(
          MixedPrecisionPolicy().param_dtype(scenario.compute_dtype).reduce_dtype(at::kDouble));
    }
    options.lora(scenario.lora).expert_parallel(scenario.expert_ranks);
    if (scenario.configure) scenario.configure(options);
    if (scenario.pipeline) options.pipeline(layers->schedule(*scenario.pipeline));
    if (scenario.team_size() == 1) return;
    const int replicas = options.strategy() == Strategy::kDdp ? world.size() / scenario.team_size()
                                                              : scenario.replicas;
    options.mesh(Mesh(world, {{"pipeline", scenario.stages},
                              {"replicate", replicas},
                              {"shard"},
                              {"context", scenario.context_size},
                              {"tensor", scenario.tensor_size}}));
  });
  if (scenario.lora) give_adapters(plain, model, sharded);
  const std::vector<at::Tensor> all = plain.parameters();
  const at::Tensor& trained =
      *std::ranges::find_if(all, [](const at::Tensor& p) { return p.requires_grad(); });
  const at::Tensor start = trained.detach().clone();
  const ReferenceRun reference = run_reference(scenario, plain);
  EXPECT_TRUE(reference.steps == 0 || !start.equal(trained));

  Optimizer optimizer = make_optimizer(scenario.optimizer, sharded);
  if (scenario.schedule) optimizer.set_schedule(scenario.schedule);
  GradScaler scaler(
      world,
      GradScalerOptions().init_scale(loss_scale(scenario)).enabled(loss_scale(scenario) != 1));
  for (std::size_t epoch = 0; epoch < scenario.epochs.size(); ++epoch) {
    Join join(world,
              JoinOptions().divide_by_initial_world_size(scenario.divisor == Divisor::kWorldSize));
    const RankEpoch& windows =
        scenario.epochs[epoch].at(world.rank() % (world.size() / scenario.stages) /
                                  (scenario.context_size * scenario.tensor_size));
    for (std::size_t step = 0; step < windows.size(); ++step) {
      optimizer.zero_grad();
      bool visited = false;
      const auto visit_once = [&] {
        if (scenario.in_each_step && !std::exchange(visited, true)) {
          scenario.in_each_step(world, epoch, step);
        }
      };
      Window window = windows[step];
      for (Batch& batch : window)
        batch.cut = [&](const at::Tensor& input) {
          return sharded.cut_tokens(input, scenario.token_dimension);
        };
      if (scenario.pipeline) {
        Pipeline(sharded).step(c10::fmap(window, model.micro_batch), scaler);
      } else {
        accumulate_sharded(scenario, {model, sharded}, window, scaler, visit_once);
      }
      visit_once();
      if (scenario.clip) {
        scaler.unscale_(optimizer);
        const double expected = reference.norms[epoch][step];
        EXPECT_NEAR(sharded.clip_grad_norm_(*scenario.clip).item<double>(), expected,
                    10 * scenario.tolerance * (1 + expected));
      }
      scaler.step(optimizer);
      scaler.update();
    }
    join.finish();
  }
  EXPECT_EQ(optimizer.step_count(), reference.steps);
  expect_same_weights(model, plain, scenario.tolerance);
  return {std::move(model), std::move(sharded)};
}

void expect_parity_on_ranks(Scenario scenario) {
  on_ranks(static_cast<int>(scenario.epochs.front().size()) * scenario.team_size(),
           [&](const World& world) {
             for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
               SCOPED_TRACE(kind == OptimizerKind::kSgd ? "SGD" : "AdamW");
               scenario.optimizer = kind;
               expect_parity(world, scenario);
             }
           });
}

}  // namespace lockstep::testing
