// A program that uses every public name. Every later release must build and run it, so add to it,
// but change nothing that is here. It needs two ranks, and no more than C++17.

#include <ATen/ops/full.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "lockstep/lockstep.h"

namespace {

namespace fs = std::filesystem;
namespace ls = lockstep;
using torch::Tensor;

struct Net : torch::nn::Module {
  Tensor forward(const Tensor& x) { return second(first(x)); }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(4, 4));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(4, 4));
};

Tensor filled(const ls::World& world, double value) {
  return at::full({2, 4}, value, world.device());
}
double first_of(const Tensor& tensor) { return tensor.flatten()[0].item<double>(); }

template <typename Exception, typename Action>
bool throws(const Action& action) {
  try {
    action();
  } catch (const Exception&) {
    return true;
  }
  return false;
}

void use_collectives(const ls::World& world) {
  TORCH_CHECK(world.size() == 2 && world.local_rank() == world.rank());
  TORCH_CHECK(!world.device_name().empty());
  constexpr ls::CallSite kSite = ls::CallSite::current();
  static_assert(kSite.line() > 0 && *kSite.file() != 0);
  world.barrier(kSite);

  const auto mine = [&] { return filled(world, 2 + world.rank()); };  // 2 and 3.
  using Op = ls::ReduceOp;
  for (const auto& [op, expected] : {std::pair{Op::kSum, 5.0},
                                     {Op::kMean, 2.5},
                                     {Op::kProduct, 6},
                                     {Op::kMin, 2},
                                     {Op::kMax, 3},
                                     {Op::kBitAnd, 2},
                                     {Op::kBitOr, 3},
                                     {Op::kBitXor, 1}}) {
    const Tensor value = mine().to(op == Op::kMean ? at::kFloat : at::kInt);
    world.all_reduce(value, op);
    TORCH_CHECK(first_of(value) == expected);
  }
  const Tensor shared = mine();
  world.broadcast(shared, ls::kFirstActiveRank);
  TORCH_CHECK(first_of(shared) == 2 && first_of(world.all_gather(mine())[1]) == 3);
  TORCH_CHECK(first_of(world.reduce_scatter(mine())) == 5);
  TORCH_CHECK(first_of(world.weighted_mean(mine(), world.rank())) == 3);

  ls::Work work = world.barrier_async();
  TORCH_CHECK(work.wait().empty());
  TORCH_CHECK(first_of(world.broadcast_async(mine(), 1).wait()[0]) == 3);
  TORCH_CHECK(first_of(world.all_reduce_async(mine()).wait()[0]) == 5);
  TORCH_CHECK(world.all_gather_async(mine()).wait().size() == 2);
  TORCH_CHECK(first_of(world.reduce_scatter_async(mine(), Op::kMax).wait()[0]) == 3);
}

void use_groups(const ls::World& world) {
  const ls::Mesh mesh(world, {{"tensor"}});
  const ls::Group reversed = world.group({1, 0});
  TORCH_CHECK(reversed.ranks()[reversed.rank()] == world.rank() &&
              mesh.group("tensor").size() == 2);
  const std::vector<Tensor> parts(2, filled(world, world.rank()));
  TORCH_CHECK(first_of(reversed.all_to_all(parts)[0]) == 1);
  TORCH_CHECK(first_of(world.all_to_all_async(parts).wait()[0]) == 0);
  if (world.rank() == 0) {
    world.send(filled(world, 7), 1);
    TORCH_CHECK(first_of(world.receive_async(1).wait()[0]) == 7);
  } else {
    world.send_async(world.receive(0), 0).wait();
  }
  TORCH_CHECK(ls::DistributedSampler(5, world, mesh).next(8)->size() == 5);
}

void use_loading_and_keeping(const ls::World& world, const fs::path& folder) {
  Net saved;
  ls::save_archive(saved, ls::fully_shard(saved, world), folder / "to-load.pt");
  const auto net = ls::deferred_load([] { return std::make_shared<Net>(); });
  const ls::ShardedModel sharded = ls::fully_shard(*net, world);
  ls::load_weights(sharded, folder / "to-load.pt");
  const auto options = ls::RecomputeOptions().keep({"linear"});
  const auto all = [&](const std::vector<Tensor>& inputs) {
    return std::vector{net->second(inputs[0])};
  };
  ls::recompute(options, all, std::vector{ls::recompute(options, net->first, filled(world, 1))})[0]
      .sum()
      .backward();
  TORCH_CHECK(sharded.full_gradient(net->first->weight).defined());
}

void use_edits(const ls::World& world) {
  Net net;
  Net average;
  const ls::ShardedModel sharded = ls::fully_shard(net, world);
  const ls::ShardedModel sharded_average = ls::fully_shard(average, world);
  static_assert(ls::UpdateScope::kWholeModel != ls::UpdateScope::kElementwise);
  auto sgd = ls::Optimizer::wrap<torch::optim::SGD>(
      sharded, {torch::optim::OptimizerParamGroup(net.first->parameters())},
      torch::optim::SGDOptions(1), ls::UpdateScope::kPerTensor);
  sgd.add_param_group(net.second->parameters());
  const float before = first_of(net.second->bias);
  net.forward(filled(world, 1)).sum().backward();
  sharded.clip_grad_norm_(1e9, /*norm_type=*/1);
  sharded.clip_grad_value_(0.5);
  sharded.edit_gradient(net.second->bias, [](Tensor& gradient) { gradient.neg_(); });
  sgd.step();
  sharded_average.lerp_(sharded, 1);
  TORCH_CHECK(first_of(average.second->bias) == before + 0.5F);
}

void use_own_store() {
  static_assert(ls::TransportKind::kNccl != ls::TransportKind::kSharedMemory);
  const auto options = ls::InitOptions()
                           .timeout(std::chrono::seconds(60))
                           .transport(ls::TransportKind::kGloo)
                           .device_type(c10::kCPU);
  const ls::World alone = ls::init(0, 1, c10::make_intrusive<c10d::HashStore>(), options);
  alone.abort("on purpose");
  TORCH_CHECK(throws<ls::WorldError>([&] { alone.barrier(); }));
}

void use_unsharded_helpers(const ls::World& world) {
  torch::manual_seed(world.rank());
  const Net net;
  torch::optim::SGD sgd(net.parameters(), 1.0 + world.rank());
  ls::broadcast_parameters(net, world);
  ls::broadcast_optimizer_state(sgd, world, /*root=*/1);
  const std::vector<Tensor> weights = world.all_gather(net.first->weight);
  TORCH_CHECK(weights[0].equal(weights[1]) && sgd.param_groups()[0].options().get_lr() == 2);
}

// Trains for a step, and returns the counters.
ls::ShardStats train(const ls::World& world, const ls::ShardOptions& options) {
  const auto net = ls::deferred_init([] { return std::make_shared<Net>(); });
  const ls::ShardedModel sharded = ls::fully_shard(*net, world, options);
  ls::AdamW optimizer(sharded);
  const Tensor before = sharded.full_parameter(net->first->weight);
  net->forward(filled(world, 1)).sum().backward();
  optimizer.step();
  TORCH_CHECK(!before.equal(sharded.full_parameter(net->first->weight)));
  return sharded.stats();
}

void use_options(const ls::World& world, const fs::path& folder) {
  for (const ls::Strategy strategy :
       {ls::Strategy::kZero2, ls::Strategy::kZero1, ls::Strategy::kDdp}) {
    train(world, ls::ShardOptions().strategy(strategy).min_unit_elements(8));
  }
  const ls::Mesh mesh(world, {ls::Mesh::Dimension{"replicate", 1}, {"shard"}});
  TORCH_CHECK(mesh.dimensions()[1].name == "shard" && mesh.dimensions()[1].size == 2);
  TORCH_CHECK(mesh.size("shard") == 2 &&
              mesh.ranks("shard")[mesh.coordinate("shard")] == world.rank());
  const auto policy = ls::MixedPrecisionPolicy()
                          .param_dtype(at::kBFloat16)
                          .reduce_dtype(at::kFloat)
                          .output_dtype(at::kFloat)
                          .cast_forward_inputs(true);
  const ls::ShardStats stats =
      train(world, ls::ShardOptions()
                       .strategy(ls::Strategy::kZero3)
                       .units<torch::nn::LinearImpl>()
                       .mesh(mesh)
                       .mixed_precision(policy)
                       .reshard_after_forward(true)
                       .reshard_group_size(std::nullopt)
                       .unit_options("second", ls::UnitOptions()
                                                   .mixed_precision(policy)
                                                   .reshard_after_forward(false)
                                                   .reshard_group_size(std::nullopt))
                       .gather_budget_bytes(1 << 20)
                       .ignored_parameters({})
                       .cache_host_memory(false));
  TORCH_CHECK(stats.parameter_bytes > 0 && stats.peak_gathered_bytes >= stats.gathered_bytes);
  TORCH_CHECK(stats.gathers > 0 && stats.gather_traffic_bytes > 0 && stats.buffer_bytes > 0);
  TORCH_CHECK(stats.reduces > 0 && stats.reduce_traffic_bytes > 0 && stats.unreduced_bytes == 0);
  TORCH_CHECK(stats.rounded_bytes >= 0);
  TORCH_CHECK(stats.gradient_bytes >= 0 && stats.resharded_bytes == 0 && stats.prefetches >= 0);

  std::atomic<int> hooks = 0;
  const ls::CustomCollective hook = [&](const Tensor& part, const ls::ShardGroup& group) {
    const Tensor ranks = at::full({1}, group.rank(), part.options());
    group.all_reduce(ranks);
    hooks += first_of(ranks) == group.size() - 1 ? 1 : 0;
  };
  const ls::ShardOptions::UnitPredicate is_first =
      [](const std::string& path, const torch::nn::Module&) { return path == "first"; };
  train(world,
        ls::ShardOptions()
            .units(is_first)
            .custom_all_gather([](const Tensor& all, const auto& group) { group.all_gather(all); })
            .custom_reduce_scatter(
                [](const Tensor& all, const auto& group) { group.reduce_scatter(all); })
            .reduce_hook(hook));
  TORCH_CHECK(hooks == 2);

  const ls::OffloadPolicy cpu = ls::CPUOffloadPolicy().optimizer_only(true).pin_memory(false);
  train(world, ls::ShardOptions().offload(cpu));
  const auto nvme = ls::NVMeOffloadPolicy("")
                        .folder(folder)
                        .shards_in_host_memory(false)
                        .host_budget_bytes(1 << 20)
                        .io({});
  const ls::ShardStats swapped = train(world, ls::ShardOptions().offload(nvme));
  TORCH_CHECK(swapped.swap_bytes > 0 && swapped.staging_bytes > 0);

  torch::jit::Module script("Script");
  script.register_parameter("weight", filled(world, world.rank()), /*is_buffer=*/false);
  const ls::ShardedModel sharded = ls::fully_shard(script, world);
  TORCH_CHECK(first_of(sharded.full_parameter(sharded.parameters()[0])) == 0);
}

void use_controls(const ls::World& world, const fs::path& folder) {
  ls::Profiler profiler(world, ls::ProfilerOptions().trace(true));
  Net net;
  const auto sharded = ls::fully_shard(
      net, world, ls::ShardOptions().units({net.first.ptr()}).units_named("second"));
  TORCH_CHECK(sharded.world().size() == 2 && sharded.summary().find("second") != std::string::npos);
  sharded.set_requires_gradient_sync(false);
  sharded.set_requires_all_reduce(false);
  sharded.set_reshard_after_backward(false);
  sharded.set_forward_prefetch("first", {"second"});
  sharded.set_backward_prefetch("second", {"first"});
  sharded.set_gradient_divide_factor(4);
  const auto last = [&](const std::vector<Tensor>& inputs) {
    return std::vector{net.second(inputs[0])};
  };
  ls::recompute(last, std::vector{ls::recompute(net.first, filled(world, 1))})[0].sum().backward();
  sharded.sync_gradients();
  TORCH_CHECK(first_of(sharded.full_gradient(net.second->bias)) == 1);
  TORCH_CHECK(first_of(sharded.clip_grad_norm_({net.second->bias}, 100)) == 2);
  TORCH_CHECK(first_of(sharded.clip_grad_norm_(1)) >= 2);
  sharded.zero_grad();

  Net plain;
  sharded.snapshot_into(plain);
  {
    const ls::KeepGatheredScope kept = sharded.keep_gathered();
    ls::UnshardScope coming = sharded.unshard_async({net.first->weight});
    coming.wait();
    const ls::UnshardScope some = sharded.unshard({net.second->weight});
    const ls::UnshardScope all = sharded.unshard();
    TORCH_CHECK(net.first->weight.data_ptr() != nullptr);
    TORCH_CHECK(first_of(net.first->weight) == first_of(plain.first->weight));
  }
  sharded.reshard();
  TORCH_CHECK(profiler.take_exposed_time().count() > 0);
  TORCH_CHECK(profiler.poll_exposed_time().count() == 0);
  profiler.save_trace(folder / "trace.json");
}

void use_weights(const Net& net, const ls::ShardedModel& sharded, const fs::path& file) {
  ls::save_archive(net, sharded, file);
  const ls::WeightOptions::Rename rename = [](const std::string& name) {
    return name == "first.bias" ? "other" : name;
  };
  const ls::WeightOptions::Transpose transpose = [](const std::string&) { return false; };
  const ls::WeightReport report = ls::load_weights(
      sharded, file, ls::WeightOptions().rename(rename).transpose(transpose).strict(false));
  TORCH_CHECK(report.missing.at(0) == "first.bias" && report.unexpected.at(0) == "other");
}

void use_optimizers_and_checkpoints(const ls::World& world, const fs::path& folder) {
  Net net;
  const auto sharded = ls::fully_shard(net, world);
  ls::AdamW adamw(sharded, ls::Optimizer::ParamGroups{net.first->parameters()},
                  torch::optim::AdamWOptions(0.5));
  auto sgd = ls::Optimizer::wrap<torch::optim::SGD>(
      sharded, {torch::optim::OptimizerParamGroup(net.second->parameters())},
      torch::optim::SGDOptions(1));
  const ls::Schedule warmup = ls::warmup_schedule(4);
  adamw.set_schedule(warmup);
  sgd.set_schedule(ls::cosine_schedule(0, 1, 0.5));
  ls::GradScaler scaler(world, ls::GradScalerOptions()
                                   .init_scale(8)
                                   .growth_factor(2)
                                   .backoff_factor(0.5)
                                   .growth_interval(1)
                                   .enabled(true));
  adamw.zero_grad();
  sgd.zero_grad(/*set_to_none=*/true);
  sharded.backward(scaler.scale(net.forward(filled(world, 1)).sum()), /*weight=*/2);
  scaler.unscale_(adamw);
  scaler.step(adamw);
  scaler.step(sgd);
  scaler.update();
  TORCH_CHECK(adamw.next_lr() == 0.25 && sgd.next_lr(0) == 0.5 &&
              first_of(scaler.get_scale()) == 16);
  torch::serialize::OutputArchive archive;
  TORCH_CHECK(throws<ls::Error>([&] { adamw.save(archive); }));

  ls::DistributedSampler sampler(5, world, ls::SamplerOptions().shuffle(false).seed(1));
  sampler.seek(ls::SamplerPosition{/*epoch=*/3, /*samples=*/1});
  sampler.reset();
  TORCH_CHECK(sampler.next(1)->size() == 1 && sampler.dataset_size() == 5 &&
              sampler.options().seed() == 1);
  TORCH_CHECK(sampler.position_after(1).epoch == 3 && sampler.position_after(1).samples == 3);

  std::string restored;
  ls::Checkpointer checkpointer(world);
  checkpointer.add("model", sharded);
  checkpointer.add("adamw", adamw);
  checkpointer.add("scaler", scaler);
  checkpointer.add("data", sampler, [] { return 1; });
  checkpointer.add_shared(
      "shared", [] { return "a"; }, [&](const std::string& bytes) { restored += bytes; });
  checkpointer.add_per_rank(
      "own", [] { return "b"; },
      [&](const std::vector<std::string>& all) { restored += all.at(1); });
  checkpointer.add_file("config.json", "{}");
  checkpointer.save(folder / "step-0");
  checkpointer.save(
      folder / "step-1",
      ls::SaveOptions().background(true).keep_last(1).replace(true).hidden_tensors({"first.bias"}));
  checkpointer.wait();
  TORCH_CHECK(ls::is_checkpoint(folder / "step-1") && !fs::exists(folder / "step-0"));
  TORCH_CHECK(ls::read_shared(ls::list_checkpoints(folder).at(0), "shared") == "a");
  TORCH_CHECK(first_of(adamw.step([&] { return filled(world, 7); })) == 7);
  checkpointer.load(folder / "step-1", ls::LoadOptions().skip({"own"}).keep_hyperparameters(true));
  TORCH_CHECK(restored == "a" && adamw.step_count() == 1);
  TORCH_CHECK(checkpointer.load_newest(folder) == folder / "step-1" && restored.size() == 3);
  use_weights(net, sharded, folder / "model.pt");
}

struct Counter : ls::Joinable {
  struct Hook : ls::JoinHook {
    explicit Hook(Counter& owner) : counter(owner) {}
    void main_hook() override { ++counter.served; }
    void post_hook(bool is_last_joiner) override { counter.was_last = is_last_joiner; }
    Counter& counter;
  };
  std::unique_ptr<ls::JoinHook> join_hook() override { return std::make_unique<Hook>(*this); }

  int served = 0;
  bool was_last = false;
};

void use_join(const ls::World& world) {
  Net net;
  auto sgd = ls::Optimizer::wrap<torch::optim::SGD>(ls::fully_shard(net, world),
                                                    torch::optim::SGDOptions(1));
  const bool has_work = world.rank() == 0;
  Counter counter;
  {
    ls::Join join(world, {&counter},
                  ls::JoinOptions().enable(true).divide_by_initial_world_size(true));
    if (has_work) ls::Join::notify_join_context(counter);
    TORCH_CHECK(join.finish() == 0 && counter.served == world.rank() &&
                counter.was_last == has_work);
  }
  TORCH_CHECK(throws<ls::EarlyTermination>([&] {
    ls::Join join(world, ls::JoinOptions().throw_on_early_termination(true));
    if (has_work) sgd.step();
    join.finish();
  }));
}

void use_tensor_io(const fs::path& file) {
  ls::AioHandle io = ls::aio_handle(
      ls::AioOptions().block_size(4096).queue_depth(2).parallelism(1).direct(false).io_uring(
          false));
  const Tensor buffer = ls::pinned_empty({4}, at::kFloat).fill_(1);
  io.write(buffer, file);
  const ls::AioRequest request = io.write_async(buffer.fill_(2), file, /*offset=*/16);
  request.wait();
  io.read_async(buffer, file);
  io.wait();
  TORCH_CHECK(request.is_done() && io.options().queue_depth() == 2 && first_of(buffer) == 1);
  TORCH_CHECK(throws<ls::DamagedFile>([&] { ls::gds_handle().read(buffer, file, 20); }));
}

void use_fused_operators() {
  const Tensor ones = at::ones({1, 1, 1, 2});
  const Tensor zeros = at::zeros({1, 1});
  TORCH_CHECK(first_of(ls::rms_norm(3 * ones, ones.flatten(), /*eps=*/0)) == 1);
  TORCH_CHECK(first_of(ls::rope(ones, /*cos=*/zeros, /*sin=*/zeros + 1)) == -1);
  TORCH_CHECK(first_of(ls::swiglu(zeros, zeros) + ls::geglu(zeros, zeros, "tanh")) == 0);
  const auto options = ls::LinearCrossEntropyOptions()
                           .bias(at::zeros({1}))
                           .ignore_index(-1)
                           .soft_cap(30)
                           .reduction(at::Reduction::Sum)
                           .max_logit_bytes(1 << 20);
  TORCH_CHECK(first_of(ls::linear_cross_entropy(zeros, zeros, zeros[0].to(at::kLong), options)) ==
              0);
}

void use_lora(const ls::World& world, const fs::path& folder) {
  auto lora = ls::LoraOptions(1, {})
                  .rank(2)
                  .targets({"first"})
                  .alpha(4)
                  .fan_in_fan_out(false)
                  .modules_to_save({"second"});
  lora.labels(ls::LoraOptions::Labels{{"task_type", "FEATURE_EXTRACTION"}});
  Net net;
  const auto sharded = ls::fully_shard(net, world, ls::ShardOptions().lora(lora));
  ls::save_adapter(sharded, folder / "adapter");
  TORCH_CHECK(ls::read_adapter_options(folder / "adapter").rank() == 2);
  ls::load_adapter(sharded, folder / "adapter");
  ls::export_weights(
      sharded, folder / "export",
      ls::ExportOptions().dtype(at::kHalf).files(ls::ExportOptions::Files{{"a", "b"}}));
  TORCH_CHECK(ls::stored_dtypes(folder / "export").at("first.weight") == at::kHalf);
  ls::Checkpointer checkpointer(world);
  checkpointer.add("model", sharded);
  checkpointer.save(folder / "slim", ls::SaveOptions().frozen_weights(false).merge_lora(false));

  const Tensor ones = at::ones({1, 2, 1, 2});
  const auto options =
      ls::AttentionOptions().lengths({1, 1}).window(1).scale(1).soft_cap(1).dropout(0);
  TORCH_CHECK(first_of(ls::causal_attention(ones, ones, ones, options)) == 1);
}

void use_teams(const ls::World& world) {
  auto plan = ls::TensorParallelPlan().columns("first").vocabulary("first").rows("second");
  plan.fan_in_fan_out(false).sequence_parallel(true);
  Net net;
  const auto sharded = ls::fully_shard(
      net, world, ls::ShardOptions().mesh(ls::Mesh(world, {{"context"}})).tensor_parallel(plan));
  TORCH_CHECK(first_of(ls::whole(sharded.cut_tokens(at::ones({1, 8}), 1).mul(2))) == 2);
  const ls::ShardStats stats = sharded.stats();
  TORCH_CHECK(stats.team_traffic_bytes >= stats.team_collectives &&
              stats.operators_without_rule.empty());
}

void use_pipeline(const ls::World& world) {
  using Schedule = ls::PipelineSchedule;
  using Tensors = ls::PipelinePlan::Tensors;
  const ls::PipelinePlan::Layer pass = [](const Tensors& in, const ls::MicroBatch& /*batch*/) {
    return in;
  };
  for (const auto schedule :
       {Schedule::kGPipe, Schedule::k1F1B, Schedule::kInterleaved, Schedule::kZeroBubble}) {
    Net net;
    const ls::PipelinePlan::Loss loss = [&](const Tensors& /*in*/, const ls::MicroBatch& batch) {
      return net.parameters().front().sum() * batch.target.front() * batch.weight;
    };
    auto plan =
        ls::PipelinePlan().layer({}, pass).layer({}, pass).layer({}, pass).loss({"*"}, loss);
    plan.schedule(schedule).legs_per_stage(1).leg_sizes({});
    const ls::Pipeline pipeline(ls::fully_shard(
        net, world, ls::ShardOptions().mesh(ls::Mesh(world, {{"pipeline"}})).pipeline(plan)));
    const std::vector<ls::MicroBatch> batches{{{at::ones({1})}, {at::ones({})}, 1}};
    TORCH_CHECK(pipeline.step(batches).equal(pipeline.evaluate(batches)));
    TORCH_CHECK(pipeline.forward(batches)[0][0].equal(batches[0].data[0]));
  }
}

void use_experts(const ls::World& world) {
  const ls::ExpertFunction function = [](const at::Tensor& rows, const ls::LocalExperts& own) {
    return own.linear(rows, "weight") + own.by_row("bias");
  };
  ls::ExpertWeight weight{"weight", at::ones({2, 4, 4})};
  weight.stored_as = {"weight"};
  ls::Experts layer(std::vector<ls::ExpertWeight>{weight, {"bias", at::ones({2, 4})}}, function);
  const ls::ExpertsImpl& same = *layer;
  TORCH_CHECK(same.function() && same.weights()[0].name == "weight" &&
              same.weights()[0].values.dim() == 3);
  const ls::ShardedModel sharded =
      ls::fully_shard(*layer, world, ls::ShardOptions().expert_parallel(world.size()));
  const at::Tensor ones = at::ones({3, 1}, world.device());
  TORCH_CHECK(
      layer->forward(ones.expand({3, 4}), ones.to(at::kLong), ones).eq(5).all().item<bool>());
  TORCH_CHECK(sharded.stats().expert_collectives >= 0 && sharded.stats().expert_traffic_bytes >= 0);
}

void use_rules(const ls::World& world) {
  for (const auto scaling : {ls::MuonScaling::kOriginal, ls::MuonScaling::kMatchRmsAdamW}) {
    torch::nn::Linear layer(16, 16);
    const ls::Fp8Options::Filter all = [](const std::string& /*path*/) { return true; };
    auto fp8 = ls::Fp8Options().filter(all).scaling(ls::Fp8Scaling::kPerRow);
    // Not every GPU has it.
    TORCH_CHECK(ls::MixedPrecisionPolicy().fp8(fp8.scaling(ls::Fp8Scaling::kPerTensor)).fp8());
    const ls::ShardedModel sharded = ls::fully_shard(*layer, world);
    auto muon = ls::MuonOptions()
                    .lr(0.1)
                    .weight_decay(0)
                    .momentum(0.9)
                    .nesterov(false)
                    .eps(1e-7)
                    .ns_steps(2)
                    .adjust_lr_fn(scaling);
    muon.ns_coefficients(ls::MuonOptions::Coefficients(1.5, -0.5, 0)).set_lr(muon.get_lr());
    const auto one_bit = ls::OneBitAdamOptions(0.1, 5).compress_after(1).betas(
        ls::OneBitAdamOptions::Betas(0.9, 0.99));
    ls::Optimizer optimizer(sharded,
                            {{{layer->weight}, std::make_unique<ls::MuonOptions>(muon)},
                             {{layer->bias}, std::make_unique<ls::OneBitAdamOptions>(one_bit)}});
    layer(at::ones({16}, world.device())).sum().backward();
    optimizer.step();
    TORCH_CHECK(sharded.stats().replica_traffic_bytes == 0);
  }
}

// fs::remove_all crashes in a program that links PyTorch's wheel.
void remove_tree(const fs::path& path) {
  if (fs::is_directory(path)) {
    for (const auto& entry : fs::directory_iterator(path)) remove_tree(entry);
  }
  fs::remove(path);
}

}  // namespace

int main() {
  const ls::World world = ls::init(ls::InitOptions().transport(ls::TransportKind::kAuto));
  const Tensor id = at::full({}, getpid());
  world.broadcast(id, 0);
  const fs::path folder =
      fs::temp_directory_path() / ("every-name-" + std::to_string(id.item<int>()));
  fs::create_directories(folder);

  use_collectives(world);
  use_own_store();
  use_fused_operators();
  use_unsharded_helpers(world);
  use_options(world, folder);
  use_controls(world, folder);
  use_optimizers_and_checkpoints(world, folder);
  use_join(world);
  use_groups(world);
  use_loading_and_keeping(world, folder);
  use_edits(world);
  use_lora(world, folder);
  use_teams(world);
  use_pipeline(world);
  use_experts(world);
  use_rules(world);
  use_tensor_io(folder / ("tensor-" + std::to_string(world.rank())));

  world.barrier();
  if (world.rank() == 0) remove_tree(folder);
}
