#include "lockstep/tools/transformer/model_config.h"

#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace transformer {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

ModelConfig read_any(const std::string& text) {
  const std::string path = testing::TempDir() + "/config.json";
  std::ofstream(path, std::ios::binary) << text;
  return find_model_config(path);
}

Gpt2Config read(const std::string& text) {
  return std::get<Gpt2Config>(read_any(text).architecture);
}

TEST(ModelConfig, PresetsHaveThePublishedParameterCounts) {
  const auto count = [](const std::string& name) {
    const auto config = std::get<Gpt2Config>(find_model_config(name).architecture);
    const auto block = (12 * config.n_embd) + 13;
    return config.n_embd * (config.vocab_size + config.n_positions + (config.n_layer * block) + 2);
  };
  EXPECT_EQ(count("gpt2"), 124'439'808);
  EXPECT_EQ(count("gpt2-medium"), 354'823'168);
  EXPECT_EQ(count("gpt2-large"), 774'030'080);
  EXPECT_EQ(count("gpt2-xl"), 1'557'611'200);
}

TEST(ModelConfig, MissingSettingsTakeTheDefaultsOfTransformers) {
  const Gpt2Config config = read(R"({"n_layer": 2, "n_inner": null, "attn_pdrop": 0})");
  EXPECT_EQ(config.n_layer, 2);
  EXPECT_EQ(config.n_embd, 768);
  EXPECT_FALSE(config.n_inner.has_value());
  EXPECT_EQ(config.attn_pdrop, 0);
  EXPECT_EQ(config.resid_pdrop, 0.1);
}

TEST(ModelConfig, ReadsAliasesAndWindowsText) {
  EXPECT_EQ(read("\xEF\xBB\xBF{\r\n\r\n\"hidden_size\": 24.0\r\n}\r\n").n_embd, 24);
}

TEST(ModelConfig, IgnoresWhatCannotChangeTheResult) {
  EXPECT_EQ(
      read_any(
          R"({"model_type": "llama", "num_hidden_layers": 3, "unsloth_version": "2024.9", "unsloth_fixed": true,
      "sliding_window": null, "quantization_config": {}, "_commit_hash": "a", "image_token_id": 3, "use_sliding_window": false})")
          .layers(),
      3);
}

TEST(ModelConfig, NamesTheFileAndWhatItRefuses) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model_type": "phi3"})", R"(model_type = "phi3")"},
      {R"({"model_type": "mistral", "layer_types": ["full_attention"]})",
       "'layer_types' is not implemented"},
      {R"({"model_type": "qwen2", "use_mrope": true})", "use_mrope = true"},
      {R"({"model_type": "qwen3", "layer_types": ["full_attention"]})", "a list of 32"},
      {R"({"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["sliding_attention"]})",
       "sliding_window is off"},
      {R"({"model_type": "gemma2", "num_hidden_layers": 1, "layer_types": ["chunked"]})",
       R"(layer_types = "chunked")"},
      {R"({"model_type": "gemma2", "num_hidden_layers": 1000000})", "4096 layers at most"},
      {R"({"model_type": "gemma3_text", "use_bidirectional_attention": true})",
       "use_bidirectional_attention"},
      {R"({"model_type": "gemma3_text", "rope_parameters": {"rope_type": "linear"}})",
       "'rope_type' is not implemented"},
      {R"({"model_type": "llama", "sliding_window": 8})", "'sliding_window' is not implemented"},
      {R"({"model_type": "llama", "hidden_act": "gelu"})", R"(hidden_act = "gelu")"},
      {R"({"model_type": "llama", "rope_scaling": {"type": "longrope"}})", R"(type = "longrope")"},
      {R"({"model_type": "llama", "rope_scaling": {"type": "linear"}})", "factor is missing"},
      {R"({"model_type": "llama", "rope_parameters": {"partial_rotary_factor": 0.5}})", "partial"},
      {R"({"model_type": "llama", "num_key_value_heads": 5})", "must divide"},
      {R"({"model_type": "llama", "pad_token_id": 32000})", "pad_token_id must be"},
      {R"({"model_type": "llama", "mlp_bias": "no"})", "true or false"},
      {std::string(1 << 20, ' '), "is over"},
      {R"({"activation_function": "relu"})", R"(activation_function = "relu")"},
      {R"({"tie_word_embeddings": false})", "tie_word_embeddings = false"},
      {R"({"scale_attn_weights": false})", "scale_attn_weights"},
      {R"({"add_cross_attention": true})", "add_cross_attention"},
      {R"({"n_layers": 2})", "'n_layers' is not implemented"},
      {R"({"intermediate_size": 8})", "model_type is missing"},
      {R"({"n_layer": 1000000})", "4096 layers at most"},
      {R"({"is_causal": false})", "is_causal"},
      {R"({"n_layer": 0})", "n_layer must be"},
      {R"({"n_layer": 1.5})", "n_layer must be"},
      {R"({"n_layer": "2"})", "n_layer must be"},
      {R"({"n_embd": 24, "hidden_size": 48})", "disagree"},
      {R"({"n_head": 5})", "must divide"},
      {R"({"attn_pdrop": 1})", "attn_pdrop must be"},
      {"[]", "JSON object"},
      {"", "not JSON"},
      {std::string(100, '['), "nested"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT([&] { read_any(text); }, ThrowsMessage<std::runtime_error>(
                                             AllOf(HasSubstr("config.json"), HasSubstr(message))));
  }
}

}  // namespace
}  // namespace transformer
