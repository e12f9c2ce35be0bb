// Joins around libtorch's DataLoader, with Lockstep's sampler.

#include <torch/data.h>
#include <torch/nn/module.h>
#include <torch/serialize.h>

#include <numeric>
#include <sstream>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

using Indices = std::vector<std::int64_t>;

auto make_loader(const DistributedSampler& sampler, std::int64_t size, std::size_t batch_size,
                 std::size_t workers = 0) {
  return torch::data::make_data_loader(
      torch::data::datasets::TensorDataset(torch::arange(size))
          .map(torch::data::transforms::Stack<torch::data::TensorExample>()),
      sampler, torch::data::DataLoaderOptions(batch_size).workers(workers));
}

// What all ranks read in one pass, or in its first `limit` steps.
Indices read_together(const World& world, auto& loader, int limit = -1) {
  std::vector<at::Tensor> mine{torch::empty({0}, at::kLong)};
  for (const auto& batch : *loader) {
    if (limit-- == 0) break;
    mine.push_back(batch.data);
  }
  const at::Tensor all = torch::cat(world.all_gather(torch::cat(mine)));
  return {all.data_ptr<std::int64_t>(), all.data_ptr<std::int64_t>() + all.numel()};
}

auto is_each_of(std::int64_t size) {
  Indices all(size);
  std::iota(all.begin(), all.end(), 0);
  return ::testing::UnorderedElementsAreArray(all);
}

TEST(Sampler, GivesEachSampleOnceAndReshufflesEachEpoch) {
  on_ranks(3, [](const World& world) {
    const DistributedSampler sampler(23, world);
    auto loader = make_loader(sampler, 23, 4, /*workers=*/2);
    const Indices first = read_together(world, loader);
    const Indices second = read_together(world, loader);
    EXPECT_THAT(first, is_each_of(23));
    EXPECT_THAT(second, is_each_of(23));
    EXPECT_NE(first, second);

    auto in_order = make_loader({5, world, SamplerOptions().shuffle(false)}, 5, 4);
    EXPECT_THAT(read_together(world, in_order), ::testing::ElementsAre(0, 3, 1, 4, 2));
  });
}

TEST(Sampler, KeepsTheOrderThatStoredPositionsReferTo) {
  on_ranks(1, [](const World& world) {
    DistributedSampler sampler(8, world, SamplerOptions().seed(5));
    sampler.seek({.epoch = 2});
    EXPECT_THAT(*sampler.next(8), ::testing::ElementsAre(7, 0, 6, 5, 2, 4, 3, 1));
    EXPECT_THAT([&] { sampler.seek({0, 9}); }, throws("dataset that has 8"));
  });
}

TEST(Sampler, ResumesOnAnotherNumberOfRanks) {
  on_ranks(3, [](const World& world) {
    const DistributedSampler sampler(50, world);
    auto loader = make_loader(sampler, 50, 4, /*workers=*/2);
    read_together(world, loader);
    EXPECT_EQ(sampler.position_after(5).epoch, 1);
    Indices seen = read_together(world, loader, /*limit=*/2);
    const SamplerPosition position = sampler.position_after(2);
    EXPECT_EQ(position.samples, 24);

    unsetenv("RANK");
    unsetenv("WORLD_SIZE");
    const World alone = init(InitOptions().device_type(c10::kCPU));
    DistributedSampler saved(50, alone);
    saved.seek(position);
    const std::vector<std::size_t> batch = *saved.next(7);
    seen.insert(seen.end(), batch.begin(), batch.end());
    std::stringstream file;
    torch::save(saved, file);
    DistributedSampler resumed(50, alone);
    torch::load(resumed, file);
    auto rest = make_loader(resumed, 50, 3);
    for (const std::int64_t index : read_together(alone, rest)) seen.push_back(index);
    EXPECT_THAT(seen, is_each_of(50));
  });
}

TEST(Sampler, RefusesWhatWouldSkipOrRepeatSamples) {
  on_ranks(2, [](const World& world) {
    DistributedSampler uneven(50, world);
    DistributedSampler seeded_by_rank(60, world, SamplerOptions().seed(world.rank()));
    DistributedSampler sized_by_rank(60 + world.rank(), world);
    uneven.next(2 + world.rank());
    world.barrier();
    EXPECT_THAT([&] { uneven.position_after(1); }, throws("different batch sizes"));
    EXPECT_THAT([&] { seeded_by_rank.next(1); }, throws("one seed on all ranks"));
    EXPECT_THAT([&] { sized_by_rank.next(1); }, throws("one dataset"));
  });
}

TEST(Evaluation, CountsEachSampleOnce) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, make_gpt);
    const torch::NoGradGuard no_grad;
    for (const std::int64_t size : {10, 2}) {
      at::Tensor sum = torch::zeros({}, at::kDouble);
      double count = 0;
      auto loader = make_loader({static_cast<std::size_t>(size), world}, size, 1);
      for (const auto& batch : *loader) {
        sum += model.loss({static_cast<std::uint64_t>(batch.data.item<std::int64_t>())}).cpu();
        ++count;
      }
      at::Tensor expected = torch::zeros({}, at::kDouble);
      for (std::uint64_t i = 0; std::cmp_less(i, size); ++i)
        expected += plain.loss({i}).cpu() / size;
      EXPECT_TRUE(is_close(world.weighted_mean(sum / count, count), expected, 1e-12));
    }
  });
}

TEST(Saving, AfterRankZeroHasJoinedHoldsItsShards) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(2, 32); });
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, sharded);
    std::stringstream file;
    Join join(world);
    if (world.rank() > 0) {
      model.loss({}).backward();
      optimizer.step();
      EXPECT_EQ(torch::cat(world.all_gather(torch::ones({}))).numel(), 2);
      world.broadcast(torch::ones({}), 2);
      const UnshardScope scope = sharded.unshard();
      torch::save(model.module, file);
    }
    join.finish();
    if (world.rank() == 0) return;
    plain.loss({}).backward();
    make_reference_optimizer(OptimizerKind::kSgd, plain)->step();
    TestModel loaded = make_mlp(2, 32);
    torch::load(loaded.module, file);
    expect_same_weights(loaded, plain);
  });
}

}  // namespace
}  // namespace lockstep::testing
