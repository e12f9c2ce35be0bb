#include "lockstep/tools/transformer/known_models.h"

#include <array>

namespace transformer {
namespace {

// The Llama 3 models are those of 3.1 and 3.2, and Mistral is v0.3.
constexpr auto kModels = std::to_array<KnownModel>({
    {"gemma2-9b", R"(
      {"model_type":"gemma2", "vocab_size":256000, "hidden_size":3584,
       "intermediate_size":14336, "num_hidden_layers":42, "num_attention_heads":16,
       "num_key_value_heads":8, "max_position_embeddings":8192})"},
    {"gemma2-27b", R"(
      {"model_type":"gemma2", "vocab_size":256000, "hidden_size":4608,
       "intermediate_size":36864, "num_hidden_layers":46, "num_attention_heads":32,
       "num_key_value_heads":16, "max_position_embeddings":8192, "head_dim":128,
       "query_pre_attn_scalar":144})"},
    {"llama2-7b", R"(
      {"model_type":"llama", "vocab_size":32000, "hidden_size":4096, "intermediate_size":11008,
       "num_hidden_layers":32, "num_attention_heads":32, "num_key_value_heads":32,
       "max_position_embeddings":4096, "rms_norm_eps":1e-5})"},
    {"llama2-13b", R"(
      {"model_type":"llama", "vocab_size":32000, "hidden_size":5120, "intermediate_size":13824,
       "num_hidden_layers":40, "num_attention_heads":40, "num_key_value_heads":40,
       "max_position_embeddings":4096, "rms_norm_eps":1e-5})"},
    {"llama2-70b", R"(
      {"model_type":"llama", "vocab_size":32000, "hidden_size":8192, "intermediate_size":28672,
       "num_hidden_layers":80, "num_attention_heads":64, "num_key_value_heads":8,
       "max_position_embeddings":4096, "rms_norm_eps":1e-5})"},
    {"llama3-1b", R"(
      {"model_type":"llama", "vocab_size":128256, "hidden_size":2048, "intermediate_size":8192,
       "num_hidden_layers":16, "num_attention_heads":32, "num_key_value_heads":8,
       "max_position_embeddings":131072, "tie_word_embeddings":true, "rope_theta":500000,
       "rms_norm_eps":1e-5, "rope_scaling":{"rope_type":"llama3", "factor":32,
       "low_freq_factor":1, "high_freq_factor":4, "original_max_position_embeddings":8192}})"},
    {"llama3-3b", R"(
      {"model_type":"llama", "vocab_size":128256, "hidden_size":3072, "intermediate_size":8192,
       "num_hidden_layers":28, "num_attention_heads":24, "num_key_value_heads":8,
       "max_position_embeddings":131072, "tie_word_embeddings":true, "rope_theta":500000,
       "rms_norm_eps":1e-5, "rope_scaling":{"rope_type":"llama3", "factor":32,
       "low_freq_factor":1, "high_freq_factor":4, "original_max_position_embeddings":8192}})"},
    {"llama3-8b", R"(
      {"model_type":"llama", "vocab_size":128256, "hidden_size":4096, "intermediate_size":14336,
       "num_hidden_layers":32, "num_attention_heads":32, "num_key_value_heads":8,
       "max_position_embeddings":131072, "rope_theta":500000, "rms_norm_eps":1e-5,
       "rope_scaling":{"rope_type":"llama3", "factor":8, "low_freq_factor":1,
       "high_freq_factor":4, "original_max_position_embeddings":8192}})"},
    {"llama3-70b", R"(
      {"model_type":"llama", "vocab_size":128256, "hidden_size":8192, "intermediate_size":28672,
       "num_hidden_layers":80, "num_attention_heads":64, "num_key_value_heads":8,
       "max_position_embeddings":131072, "rope_theta":500000, "rms_norm_eps":1e-5,
       "rope_scaling":{"rope_type":"llama3", "factor":8, "low_freq_factor":1,
       "high_freq_factor":4, "original_max_position_embeddings":8192}})"},
    {"llama3-405b", R"(
      {"model_type":"llama", "vocab_size":128256, "hidden_size":16384,
       "intermediate_size":53248, "num_hidden_layers":126, "num_attention_heads":128,
       "num_key_value_heads":8, "max_position_embeddings":131072, "rope_theta":500000,
       "rms_norm_eps":1e-5, "rope_scaling":{"rope_type":"llama3", "factor":8,
       "low_freq_factor":1, "high_freq_factor":4, "original_max_position_embeddings":8192}})"},
    {"mistral-7b", R"(
      {"model_type":"mistral", "vocab_size":32768, "hidden_size":4096,
       "intermediate_size":14336, "num_hidden_layers":32, "num_attention_heads":32,
       "num_key_value_heads":8, "max_position_embeddings":32768, "sliding_window":null,
       "rms_norm_eps":1e-5, "rope_theta":1000000})"},
    {"mixtral-8x7b", R"(
      {"model_type":"mixtral", "vocab_size":32000, "hidden_size":4096,
       "intermediate_size":14336, "num_hidden_layers":32, "num_attention_heads":32,
       "num_key_value_heads":8, "max_position_embeddings":32768})"},
    {"mixtral-8x22b", R"(
      {"model_type":"mixtral", "vocab_size":32000, "hidden_size":6144,
       "intermediate_size":16384, "num_hidden_layers":56, "num_attention_heads":48,
       "num_key_value_heads":8, "max_position_embeddings":65536})"},
    {"qwen2.5-7b", R"(
      {"model_type":"qwen2", "vocab_size":152064, "hidden_size":3584, "intermediate_size":18944,
       "num_hidden_layers":28, "num_attention_heads":28, "num_key_value_heads":4,
       "max_position_embeddings":131072, "rope_theta":1000000})"},
    {"qwen2.5-72b", R"(
      {"model_type":"qwen2", "vocab_size":152064, "hidden_size":8192, "intermediate_size":29568,
       "num_hidden_layers":80, "num_attention_heads":64, "num_key_value_heads":8,
       "max_position_embeddings":131072, "rms_norm_eps":1e-5, "rope_theta":1000000})"},
    {"qwen3-8b", R"(
      {"model_type":"qwen3", "vocab_size":151936, "hidden_size":4096, "intermediate_size":12288,
       "num_hidden_layers":36, "num_attention_heads":32, "num_key_value_heads":8,
       "max_position_embeddings":40960, "rope_theta":1000000})"},
    {"qwen3-32b", R"(
      {"model_type":"qwen3", "vocab_size":151936, "hidden_size":5120, "intermediate_size":25600,
       "num_hidden_layers":64, "num_attention_heads":64, "num_key_value_heads":8,
       "max_position_embeddings":40960, "rope_theta":1000000})"},
    {"qwen3-30b-a3b", R"(
      {"model_type":"qwen3_moe", "vocab_size":151936, "hidden_size":2048,
       "intermediate_size":6144, "num_hidden_layers":48, "num_attention_heads":32,
       "num_key_value_heads":4, "max_position_embeddings":40960, "head_dim":128,
       "norm_topk_prob":true, "rope_theta":1000000})"},
    {"qwen3-235b-a22b", R"(
      {"model_type":"qwen3_moe", "vocab_size":151936, "hidden_size":4096,
       "intermediate_size":12288, "num_hidden_layers":94, "num_attention_heads":64,
       "num_key_value_heads":4, "max_position_embeddings":40960, "head_dim":128,
       "moe_intermediate_size":1536, "norm_topk_prob":true, "rope_theta":1000000})"},
    {"smollm2-135m", R"(
      {"model_type":"llama", "vocab_size":49152, "hidden_size":576, "intermediate_size":1536,
       "num_hidden_layers":30, "num_attention_heads":9, "num_key_value_heads":3,
       "max_position_embeddings":8192, "tie_word_embeddings":true, "rope_theta":100000,
       "rms_norm_eps":1e-5})"},
});

}  // namespace

std::span<const KnownModel> known_models() { return kModels; }

}  // namespace transformer
