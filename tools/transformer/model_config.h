#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>

#include <string_view>
#include "lockstep/tools/transformer/gpt2_config.h"
#include "lockstep/tools/transformer/llama_config.h"

namespace transformer {

struct ModelConfig {
  std::variant<Gpt2Config, LlamaConfig> architecture;
  /// All of its config.json, as JSON.
  std::string settings;
  /// Where its weights and tokenizer are, unless it starts afresh.
  std::optional<std::filesystem::path> folder = std::nullopt;

  std::int64_t vocab_size() const;
  std::int64_t positions() const;
  std::int64_t width() const;
  std::int64_t layers() const;
  std::optional<double> logit_cap() const;
  /// Null unless some layers have experts.
  const MixtureConfig* mixture() const;
  /// Those of all experts that a token does not reach.
  std::int64_t unchosen_parameters() const;
  /// A config.json with which transformers opens the model's weights, as PyTorch names their
  /// `dtype`.
  std::string json(std::string_view dtype) const;
  /// The settings that change what the weights mean, but not their shapes. Checkpoints store it.
  std::string signature() const;
  /// Replaces every dropout rate, for this run alone.
  void set_dropout(double rate);
  /// Likewise. It needs a mixture.
  void set_router_loss(double weight) {
    std::get<LlamaConfig>(architecture).mixture->loss_weight = weight;
  }
};

bool is_preset(const std::string& name);

/// Returns the preset of that name, or reads a Hugging Face config.json or folder at that path.
/// Settings that the file leaves out take transformers' defaults. Throws on any that the model does
/// not implement.
ModelConfig find_model_config(const std::string& name);

}  // namespace transformer
