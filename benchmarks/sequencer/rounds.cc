// Measures, on the ranks that it is started with, what a round of the sequencer costs and how many
// a training step takes. Rank 0 prints a row of a Markdown table.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include <utility>
#include "absl/strings/str_format.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/lockstep.h"

namespace {

using lockstep::internal::Runtime;
using lockstep::internal::WorldAccess;

// A barrier is one round and nothing else.
double median_round_microseconds(const lockstep::World& world) {
  constexpr int kBatches = 21;
  constexpr int kRoundsPerBatch = 200;
  std::vector<double> times;
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRoundsPerBatch; ++round) world.barrier();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    times.push_back(took.count() / kRoundsPerBatch);
  }
  std::ranges::sort(times);
  return times[kBatches / 2];
}

// Of GPT-2's blocks and root, in its first step and once it is steady. The counts depend on the
// units, not on their size.
std::pair<std::int64_t, std::int64_t> rounds_per_step(const lockstep::World& world, int blocks,
                                                      int micro_batches) {
  transformer::Gpt2 model(transformer::Gpt2Config{
      .vocab_size = 16, .n_positions = 4, .n_embd = 8, .n_layer = blocks, .n_head = 1});
  const auto sharded = lockstep::fully_shard(
      *model, world, lockstep::ShardOptions().units<transformer::Gpt2BlockImpl>());
  lockstep::AdamW optimizer(sharded);
  Runtime& runtime = WorldAccess::runtime(world);
  std::vector<std::int64_t> rounds;
  for (int step = 0; step < 5; ++step) {
    const std::int64_t before = runtime.channel().folds();
    for (int i = 0; i < micro_batches; ++i) {
      sharded.backward(model(at::zeros({1, 4}, at::dtype(at::kLong).device(world.device()))).sum(),
                       4);
    }
    sharded.clip_grad_norm_(1);
    optimizer.step();
    rounds.push_back(runtime.channel().folds() - before);
  }
  return {rounds.front(), rounds.back()};
}

}  // namespace

int main() {
  const lockstep::World world = lockstep::init(lockstep::InitOptions().device_type(c10::kCPU));
  const double round = median_round_microseconds(world);
  const auto [first, steady] = rounds_per_step(world, 12, 1);
  const std::int64_t deep = rounds_per_step(world, 120, 1).second;
  const std::int64_t accumulating = rounds_per_step(world, 12, 8).second;
  if (world.rank() > 0) return 0;
  std::cout << absl::StrFormat("| %d | %.0f | %d | %d | %d | %d |\n", world.size(), round, first,
                               steady, deep, accumulating);
}
