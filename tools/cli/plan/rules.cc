#include "lockstep/tools/cli/plan/rules.h"

namespace lockstep::internal::cli {
namespace {

// Of a sample, on each rank. With fewer, attention cannot hide the ring.
constexpr std::int64_t kLongContextShare = 4096;

}  // namespace

std::string_view obstacle_to(const Recipe& recipe, const ModelSize& model) {
  if (recipe.ranks % (std::int64_t{recipe.stages} * recipe.context * recipe.tensor) != 0)
    return "--pipeline_parallel × --context_parallel × --tensor_parallel must divide the ranks";
  if (model.heads % recipe.tensor != 0 || model.mlp_width % recipe.tensor != 0)
    return "--tensor_parallel must divide the heads and the MLP's width";
  if (recipe.stages * recipe.legs_per_stage() > model.layers)
    return "--pipeline_parallel must leave a layer for each leg";
  if (recipe.stages == 1 && recipe.schedule != Schedule::k1F1B)
    return "--pipeline_schedule needs --pipeline_parallel";
  if (recipe.teams() % recipe.replicas != 0) return "--replicas must divide the teams";
  if (recipe.strategy == Sharding::kDdp && (recipe.replicas > 1 || recipe.expert_ranks > 1))
    return "--strategy=ddp takes neither --replicas nor --expert_parallel";
  if (recipe.expert_ranks > 1 && recipe.expert_ranks > model.expert_count)
    return "--expert_parallel needs at least as many experts";
  if (recipe.shards() * recipe.tensor % recipe.expert_ranks != 0)
    return "--expert_parallel must divide the ranks of a stage's replica";
  if (recipe.work.samples_per_step % (recipe.teams() * recipe.batch_size) != 0)
    return "the teams × --batch_size must divide --samples_per_step";
  return {};
}

std::vector<std::string_view> rules_broken_by(const Recipe& recipe, const ModelSize& model,
                                              const Hardware& hardware) {
  std::vector<std::string_view> broken;
  if (model.key_value_heads % recipe.tensor != 0)
    broken.emplace_back("tensor parallelism should divide the key and value heads");
  if (hardware.ranks_per_node % recipe.tensor != 0)
    broken.emplace_back("tensor parallelism should stay within a node");
  if (hardware.on_gpu && recipe.strategy == Sharding::kZero3 && recipe.shards() > 1 &&
      recipe.tensor > 2)
    broken.emplace_back("tensor parallelism should be 1 or 2 under ZeRO-3");
  if (recipe.context > 1 && recipe.work.seq_len / recipe.context < kLongContextShare)
    broken.emplace_back("context parallelism should leave each rank 4,096 tokens of a sample");
  if (recipe.accumulate() < recipe.stages)
    broken.emplace_back("a pipeline should have a micro-batch for each stage");
  if (recipe.schedule == Schedule::kGPipe)
    broken.emplace_back("1f1b is as quick as gpipe, and holds less");
  if (model.expert_count % recipe.expert_ranks != 0)
    broken.emplace_back("expert parallelism should divide the experts");
  if (model.expert_count > 0 && recipe.tensor > recipe.expert_ranks)
    broken.emplace_back("expert parallelism should be raised before tensor parallelism");
  return broken;
}

}  // namespace lockstep::internal::cli
