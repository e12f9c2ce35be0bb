#include "lockstep/examples/transformer/model/stored_names.h"
#include "absl/strings/str_replace.h"

namespace transformer {
namespace {

constexpr char kHead[] = "lm_head.weight";

// A model that was saved without its head has no prefix.
std::string under(const std::string& prefix, const std::string& name) {
  return name.starts_with(prefix) ? name : prefix + name;
}

}  // namespace

std::optional<std::string> name_in_model(const ModelConfig& config, const std::string& stored) {
  if (const auto* llama = std::get_if<LlamaConfig>(&config.architecture)) {
    if (stored.ends_with("rotary_emb.inv_freq")) return std::nullopt;
    if (stored == kHead) return llama->tie_word_embeddings ? "model.embed_tokens.weight" : kHead;
    if (stored.starts_with("lm_head.")) return stored;
    // transformers can also save a Mixtral under the names that it has in memory.
    const bool is_mixtral = llama->mixture && llama->mixture->has_mixtral_names;
    return under("model.", is_mixtral
                               ? absl::StrReplaceAll(stored, {{".mlp.", ".block_sparse_moe."}})
                               : stored);
  }
  if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return std::nullopt;
  return stored == kHead ? "transformer.wte.weight" : under("transformer.", stored);
}

}  // namespace transformer
