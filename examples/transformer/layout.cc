#include "lockstep/examples/transformer/layout.h"

#include <cstdint>
#include <string>
#include <variant>

#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

std::int64_t heads_of(const Gpt2Config& config) { return config.n_head; }
std::int64_t heads_of(const LlamaConfig& config) { return config.num_attention_heads; }

lockstep::TensorParallelPlan plan_for(const Gpt2Config& /*config*/, int /*ranks*/) {
  return lockstep::TensorParallelPlan()
      .vocabulary("transformer.wte")
      .columns("transformer.h.*.attn.c_attn", /*groups=*/3)
      .columns("transformer.h.*.mlp.c_fc")
      .rows("transformer.h.*.*.c_proj")
      .fan_in_fan_out(true);
}

lockstep::TensorParallelPlan plan_for(const LlamaConfig& config, int ranks) {
  const std::string block = "model.layers.*.";
  lockstep::TensorParallelPlan plan;
  plan.vocabulary("model.embed_tokens")
      .columns(block + "self_attn.q_proj")
      .rows(block + "self_attn.o_proj");
  if (config.mixing_layers() < config.num_hidden_layers)
    plan.columns(block + "mlp.gate_proj")
        .columns(block + "mlp.up_proj")
        .rows(block + "mlp.down_proj");
  // Otherwise several ranks need one head, and these small layers stay whole.
  if (config.num_key_value_heads % ranks == 0) plan.columns(block + "self_attn.[kv]_proj");
  if (!config.tie_word_embeddings) plan.vocabulary("lm_head");
  return plan;
}

void check_experts(const ModelConfig& config, const ModelOptions& options, int world_size) {
  const int ranks = options.expert_ranks;
  if (ranks == 1) return;
  if (config.mixture() == nullptr) fail("--expert_parallel needs a model with experts");
  if (options.strategy == lockstep::Strategy::kDdp)
    fail("--expert_parallel contradicts --strategy=ddp. Use zero1");
  if (const int sharing = world_size / options.team.stages / options.replicas; sharing % ranks != 0)
    fail("--expert_parallel (", ranks, ") must divide the number of ranks in a stage's replica (",
         sharing, ")");
  if (ranks > config.mixture()->experts)
    fail("--expert_parallel (", ranks, ") must not exceed the model's ", config.mixture()->experts,
         " experts");
}

}  // namespace

void check_layout(const ModelConfig& config, const ModelOptions& options, int world_size) {
  const TeamOptions& team = options.team;
  if (world_size % team.stages != 0 ||
      world_size / team.stages % (std::int64_t{team.context} * team.tensor) != 0) {
    fail("--pipeline_parallel (", team.stages, ") times --context_parallel (", team.context,
         ") times --tensor_parallel (", team.tensor, ") must divide the number of ranks (",
         world_size, ")");
  }
  if (const int teams = world_size / team.size(); teams % options.replicas != 0) {
    fail("--replicas (", options.replicas, ") must divide the number of ",
         team.size() == 1 ? "ranks" : "teams", " (", teams, ")");
  }
  check_experts(config, options, world_size);
  const std::int64_t heads =
      std::visit([](const auto& each) { return heads_of(each); }, config.architecture);
  if (heads % team.tensor != 0)
    fail("--tensor_parallel (", team.tensor, ") must divide the model's ", heads, " heads");
}

lockstep::ShardOptions layout_for(const ModelConfig& config, const ModelOptions& options,
                                  const lockstep::World& world) {
  const TeamOptions& team = options.team;
  const int replicas =
      options.strategy == lockstep::Strategy::kDdp ? world.size() / team.size() : options.replicas;
  lockstep::ShardOptions layout;
  layout.strategy(options.strategy)
      .expert_parallel(options.expert_ranks)
      .mesh(lockstep::Mesh(world, {{"pipeline", team.stages},
                                   {"replicate", replicas},
                                   {"shard"},
                                   {"context", team.context},
                                   {"tensor", team.tensor}}));
  if (team.tensor == 1) return layout;
  return layout.tensor_parallel(
      std::visit([&](const auto& each) { return plan_for(each, team.tensor); }, config.architecture)
          .sequence_parallel(team.sequence_parallel));
}

}  // namespace transformer
