// Measures parts of the engine alone, on the ranks that it is started with. Rank 0 prints one JSON
// object, of medians in seconds and of bytes.
//
// Usage: engine collectives|join|depth|steps|cuts|bubbles|experts|fp8|muon|save

#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <unistd.h>

#include <ATen/ops/randn.h>
#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/examples/transformer/model/mixture.h"
#include "lockstep/fsdp/stages/simulator.h"
#include "lockstep/lockstep.h"
#include "lockstep/offload/host_cache.h"
#include "lockstep/tests/support/operator_count.h"

namespace {

using lockstep::World;
using Figures = std::map<std::string, double>;
using Work = std::function<void()>;

double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The measurements take turns, and the first two rounds are not counted.
Figures alternate(const World& world, int rounds,
                  const std::map<std::string, std::function<double()>>& measurements) {
  std::map<std::string, std::vector<double>> times;
  for (int round = -2; round < rounds; ++round) {
    for (const auto& [name, measure] : measurements) {
      world.barrier();
      const double seconds = measure();
      if (round >= 0) times[name].push_back(seconds);
    }
  }
  Figures medians;
  for (const auto& [name, values] : times) medians[name] = median(values);
  return medians;
}

class Training {
 public:
  Training(const World& world, const transformer::Gpt2Config& config, std::int64_t batch_size)
      : model_(config),
        sharded_(lockstep::fully_shard(
            *model_, world, lockstep::ShardOptions().units<transformer::Gpt2BlockImpl>())),
        optimizer_(sharded_),
        tokens_(at::randint(config.vocab_size, {batch_size, config.n_positions}, at::kLong)) {}

  void step() {
    sharded_.backward(model_(tokens_).log_softmax(-1).mean().neg(), 1);
    optimizer_.step();
  }

  void add_to(lockstep::Checkpointer& checkpointer) {
    checkpointer.add("model", sharded_);
    checkpointer.add("optimizer", optimizer_);
  }
  // This rank's weights and their two moments.
  std::int64_t state_bytes() const { return 3 * sharded_.stats().parameter_bytes; }

 private:
  transformer::Gpt2 model_;
  lockstep::ShardedModel sharded_;
  lockstep::AdamW optimizer_;
  at::Tensor tokens_;
};

// So small that nearly all of a step is overhead.
transformer::Gpt2Config tiny(std::int64_t layers) {
  return {.vocab_size = 16, .n_positions = 4, .n_embd = 8, .n_layer = layers, .n_head = 1};
}

Figures collectives(const World& world) {
  using lockstep::internal::Stream;
  lockstep::internal::Transport& transport =
      lockstep::internal::WorldAccess::runtime(world).transport();
  const at::Tensor whole = at::ones({16 << 20});
  const at::Tensor other = whole.clone();
  const auto timed = [](const Work& work) { return [work] { return seconds_of(work); }; };
  return alternate(world, 41,
                   {{"copy", timed([&] { whole.copy_(other); })},
                    {"all_gather", timed([&] { transport.all_gather(Stream::kGather, whole); })},
                    {"reduce_scatter", timed([&] {
                       transport.reduce_scatter(Stream::kReduce, whole, lockstep::ReduceOp::kSum);
                     })}});
}

Figures join(const World& world) {
  Training training(
      world, {.vocab_size = 256, .n_positions = 128, .n_embd = 384, .n_layer = 6, .n_head = 6}, 2);
  const auto step = [&] { training.step(); };
  // A Join for every step, so that its start and end are counted at their worst.
  const auto joined_step = [&] {
    lockstep::Join join(world);
    training.step();
    join.finish();
  };
  return alternate(world, 21,
                   {{"without", [&] { return seconds_of(step); }},
                    {"inside", [&] { return seconds_of(joined_step); }}});
}

Figures depth(const World& world) {
  Training shallow(world, tiny(24), 1);
  Training deep(world, tiny(240), 1);
  return alternate(world, 11,
                   {{"24", [&] { return seconds_of([&] { shallow.step(); }) / 24; }},
                    {"240", [&] { return seconds_of([&] { deep.step(); }) / 240; }}});
}

// The time of one operator, with autograd recording, on tensors so small that it is all the host's.
Figures cuts(const World& world) {
  transformer::Gpt2 model(tiny(1));
  const lockstep::ShardedModel sharded = lockstep::fully_shard(
      *model, world, lockstep::ShardOptions().mesh(lockstep::Mesh(world, {{"context"}})));
  const at::Tensor whole = at::ones({2, 8, 4}).requires_grad_();
  const auto time_of = [](const at::Tensor& x) {
    constexpr int kRepeats = 500;
    constexpr int kOperators = 8;
    return seconds_of([&] {
             for (int i = 0; i < kRepeats; ++i) {
               const at::Tensor heads = x.mul(x).relu().view({2, 8, 2, 2}).transpose(1, 2);
               (void)heads.contiguous().add(heads).softmax(-1).sum(-1);
             }
           }) /
           (kRepeats * kOperators);
  };
  return alternate(world, 21,
                   {{"whole", [&] { return time_of(whole); }},
                    {"cut", [&] { return time_of(sharded.cut_tokens(whole, 1)); }}});
}

// Simulated, for 16 stages and 64 micro-batches.
Figures bubbles(const World& /*world*/) {
  using enum lockstep::PipelineSchedule;
  const auto bubble = [](lockstep::PipelineSchedule schedule, int legs) {
    return simulate(lockstep::internal::make_timetable(schedule, 16, legs, 64)).bubble;
  };
  return {{"GPipe", bubble(kGPipe, 16)},
          {"1F1B", bubble(k1F1B, 16)},
          {"interleaved", bubble(kInterleaved, 32)},
          {"zero-bubble", bubble(kZeroBubble, 16)}};
}

// What a narrow Mixtral layer takes for a forward and a backward, with its router.
Figures experts(const World& world) {
  Figures figures;
  for (const std::int64_t count : {16, 160}) {
    const transformer::LlamaConfig config{
        .hidden_size = 64, .mixture = {{.experts = count, .intermediate_size = 128}}};
    transformer::Mixture layer(config, /*fused=*/true);
    const auto sharded = lockstep::fully_shard(
        *layer, world, lockstep::ShardOptions().expert_parallel(world.size()));
    const at::Tensor x = at::randn({1, 512, 64}).requires_grad_();
    const std::int64_t operators =
        lockstep::testing::count_operators([&] { layer(x, at::Tensor()).x.sum().backward(); });
    const lockstep::ShardStats stats = sharded.stats();
    figures[absl::StrCat("operators ", count)] = static_cast<double>(operators);
    figures[absl::StrCat("collectives ", count)] =
        static_cast<double>(stats.expert_collectives + stats.gathers + stats.reduces);
  }
  return figures;
}

// The bytes of one gather of a block of the preset "tiny".
Figures fp8(const World& world) {
  Figures figures;
  for (const std::string name : {"fp8", "bf16"}) {
    transformer::Gpt2Block block(transformer::Gpt2Config{.n_embd = 128, .n_head = 4});
    auto policy = lockstep::MixedPrecisionPolicy().param_dtype(at::kBFloat16);
    if (name == "fp8") policy.fp8(lockstep::Fp8Options());
    const auto sharded =
        lockstep::fully_shard(*block, world, lockstep::ShardOptions().mixed_precision(policy));
    const lockstep::UnshardScope gathered = sharded.unshard();
    figures[name] = static_cast<double>(sharded.stats().gather_traffic_bytes);
  }
  return figures;
}

// Of the matrices of four blocks of width 512.
Figures muon(const World& world) {
  torch::nn::ModuleList blocks;
  for (int i = 0; i < 4; ++i)
    blocks->push_back(transformer::Gpt2Block(transformer::Gpt2Config{.n_embd = 512, .n_head = 8}));
  const auto sharded =
      lockstep::fully_shard(*blocks, world, lockstep::ShardOptions().units_named("*"));
  std::vector<at::Tensor> matrices = sharded.parameters();
  std::erase_if(matrices, [](const at::Tensor& each) { return each.dim() != 2; });
  lockstep::Optimizer optimizer(sharded, {{matrices, std::make_unique<lockstep::MuonOptions>()}});
  const auto step = [&] {
    for (const at::Tensor& matrix : matrices) matrix.sin().sum().backward();
    sharded.sync_gradients();
    return seconds_of([&] { optimizer.step(); });
  };
  return alternate(world, 3, {{"step", step}});
}

// Saves are far apart, so neither side finds memory that the cache has kept for it.
Figures save(const World& world) {
  Training training(world, {.n_positions = 8}, 1);
  training.step();
  lockstep::Checkpointer checkpointer(world);
  training.add_to(checkpointer);
  const at::Tensor state = at::ones({training.state_bytes() / 4});
  const auto from_cold = [&](const Work& work) {
    while (lockstep::internal::host_cache_idle_bytes() > 0) lockstep::internal::age_host_cache();
    world.barrier();
    const double seconds = seconds_of(work);
    checkpointer.wait();
    return seconds;
  };
  const auto in_background = [&] {
    checkpointer.save("checkpoint", lockstep::SaveOptions().background(true).replace(true));
  };
  return alternate(world, 3,
                   {{"save", [&] { return from_cold(in_background); }},
                    {"copy", [&] { return from_cold([&] { (void)state.clone(); }); }}});
}

double resident_bytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

Figures steps(const World& world) {
  Training training(world, tiny(4), 1);
  lockstep::Profiler profiler(world);
  lockstep::Join join(world);
  Figures figures;
  for (int step = 1; step <= 2000; ++step) {
    training.step();
    profiler.take_exposed_time();
    if (step == 200 || step == 2000) figures[std::to_string(step)] = resident_bytes();
  }
  join.finish();
  return figures;
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, Figures (*)(const World&)> benchmarks{{"collectives", collectives},
                                                                    {"join", join},
                                                                    {"depth", depth},
                                                                    {"steps", steps},
                                                                    {"cuts", cuts},
                                                                    {"bubbles", bubbles},
                                                                    {"experts", experts},
                                                                    {"fp8", fp8},
                                                                    {"muon", muon},
                                                                    {"save", save}};
  const auto chosen = argc == 2 ? benchmarks.find(argv[1]) : benchmarks.end();
  if (chosen == benchmarks.end()) {
    std::cerr << "Usage: engine collectives|join|depth|steps|cuts|bubbles|experts|fp8|muon|save\n";
    return 2;
  }
  const World world = lockstep::init(lockstep::InitOptions().device_type(c10::kCPU));
  const Figures figures = chosen->second(world);
  if (world.rank() > 0) return 0;
  const auto member = [](std::string* out, const auto& figure) {
    absl::StrAppendFormat(out, "\"%s\": %.9g", figure.first, figure.second);
  };
  std::cout << "{" << absl::StrJoin(figures, ", ", member) << "}\n";
}
