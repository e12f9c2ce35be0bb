#include "lockstep/tools/cli/plan/memory_model.h"

#include <algorithm>

namespace lockstep::internal::cli {
namespace {

constexpr double kMib = 1 << 20;
constexpr double kFloat = 4;
// The process itself, as measured.
constexpr double kCpuRuntime = 160 * kMib;
// An allowance for CUDA's context, cuBLAS and NCCL.
constexpr double kGpuRuntime = 2048 * kMib;
// The trainer's default --offload_budget_mib.
constexpr double kSwapBudget = 256 * kMib;
// The most that linear_cross_entropy holds by default.
constexpr double kCpuLogitRows = 512;
constexpr double kCpuLogits = 256 * kMib;
constexpr double kGpuLogits = 1024 * kMib;

double real(std::int64_t value) { return static_cast<double>(value); }

void measure(const transformer::Gpt2Config& config, double rank, ModelSize& size) {
  const double d = size.width;
  const double inner = real(config.n_inner.value_or(4 * config.n_embd));
  size.layers = real(config.n_layer);
  size.root = (size.vocabulary + real(config.n_positions) + 2) * d;
  size.block = (4 * d * d) + (2 * d * inner) + (9 * d) + inner;
  size.trainable_block = rank * ((8 * d) + (2 * inner));
  // Two norms' inputs and outputs, queries, keys, values, attention's output, and both sides of
  // GELU.
  size.saved = (8 * d) + (2 * inner) + (config.resid_pdrop > 0 ? 2 * d : 0);
  size.widest = inner;
  size.dropping_heads = config.attn_pdrop > 0 ? real(config.n_head) : 0;
}

void measure(const transformer::LlamaConfig& config, double rank, ModelSize& size) {
  const double d = size.width;
  const double inner = real(config.intermediate_size);
  const double queries = real(config.num_attention_heads * config.head_dim);
  const double keys = real(config.num_key_value_heads * config.head_dim);
  size.layers = real(config.num_hidden_layers);
  size.root = ((config.tie_word_embeddings ? 1 : 2) * size.vocabulary * d) + d;
  size.block = (2 * d * (queries + keys)) + (3 * d * inner) + ((config.is_gemma ? 4 : 2) * d) +
               (config.normalises_heads ? 2 * real(config.head_dim) : 0) +
               (config.qkv_bias ? queries + (2 * keys) : 0) + (config.output_bias ? d : 0) +
               (config.mlp_bias ? (2 * inner) + d : 0);
  size.trainable_block = rank * ((7 * d) + (2 * (queries + keys)) + (3 * inner));
  size.saved = ((config.is_gemma ? 6 : 4) * d) +
               ((config.normalises_heads ? 3 : 2) * (queries + keys)) + (3 * inner);
  size.widest = inner;
  if (config.mixture) {
    // As if every layer mixed, and so none had adapters in its MLP.
    const double own = real(config.mixture->intermediate_size);
    const double chosen = real(config.mixture->chosen);
    size.block += (real(config.mixture->experts) * d * ((3 * own) + 1)) - (3 * d * inner);
    size.trainable_block -= 3 * rank * (d + inner);
    size.saved += (chosen * ((3 * own) + (2 * d))) - (3 * inner);
    size.widest = 2 * chosen * own;
  }
  size.dropping_heads = config.attention_dropout > 0 ? real(config.num_attention_heads) : 0;
}

}  // namespace

ModelSize::ModelSize(const transformer::ModelConfig& config, std::int64_t lora_rank)
    : width(real(config.width())), vocabulary(real(config.vocab_size())) {
  std::visit([&](const auto& architecture) { measure(architecture, real(lora_rank), *this); },
             config.architecture);
  if (lora_rank > 0) {
    block += trainable_block;
  } else {
    trainable_root = root;
    trainable_block = block;
  }
}

Memory estimate(const ModelSize& model, const Recipe& recipe) {
  const double compute = recipe.in_bf16 ? 2 : kFloat;
  const double shards = recipe.shards();
  Memory memory{.runtime = recipe.on_gpu ? kGpuRuntime : kCpuRuntime,
                .parameters = kFloat * model.parameters() / shards,
                .gradients = kFloat * model.trainable() / shards,
                .optimizer = 2 * kFloat * model.trainable() / shards};
  // The rounded shards.
  const double rounded = recipe.offload == Offload::kNone ? model.trainable() : model.parameters();
  if (recipe.in_bf16) memory.parameters += compute * rounded / shards;
  if (recipe.offload != Offload::kNone) {
    memory.offloaded = memory.parameters + memory.gradients + memory.optimizer;
    memory.parameters = memory.gradients = memory.optimizer = 0;
    if (recipe.offload == Offload::kNvme && !recipe.on_gpu) memory.staging = 0.75 * kSwapBudget;
  }

  const bool reads_shards = shards == 1 && recipe.offload == Offload::kNone &&
                            (!recipe.in_bf16 || model.trainable() == model.parameters());
  const bool evicts = recipe.strategy == Sharding::kZero3;
  if (!reads_shards) {
    memory.gathered = compute * (evicts ? model.root + (std::min(model.layers, 2.0) * model.block)
                                        : model.parameters());
  }
  // One block's gradients as autograd made them, one staged and one being reduced. The root's are
  // staged last, in its own buffer if that has just been freed and is large enough.
  const bool root_reuses = evicts && !reads_shards && !recipe.in_bf16;
  memory.in_flight = ((compute + (2 * kFloat)) * model.trainable_block) +
                     ((compute + (root_reuses ? 0 : kFloat)) * model.trainable_root);

  const double tokens = real(recipe.batch_size * recipe.seq_len);
  const double attention =
      recipe.on_gpu ? 0 : 3 * kFloat * model.dropping_heads * real(recipe.seq_len);
  const double per_block = (compute * model.saved) + attention;
  const double kept = recipe.recompute ? (model.layers * compute * model.width) + per_block
                                       : model.layers * per_block;
  memory.activations = tokens * (kept + (compute * 2 * model.widest));
  const double row = model.vocabulary * compute;
  memory.logits = std::min(tokens * row,
                           recipe.on_gpu ? kGpuLogits : std::min(kCpuLogitRows * row, kCpuLogits));
  return memory;
}

}  // namespace lockstep::internal::cli
