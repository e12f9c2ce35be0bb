#include "lockstep/examples/transformer/model_config.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/config_json.h"
#include "lockstep/examples/transformer/fail.h"

namespace transformer {
namespace {

struct Preset {
  std::string_view name;
  Gpt2Config config;
};

constexpr auto kPresets = std::to_array<Preset>({
    {"tiny", {.vocab_size = 256, .n_positions = 256, .n_embd = 128, .n_layer = 4, .n_head = 4}},
    {"gpt2", {}},
    {"gpt2-medium", {.n_embd = 1024, .n_layer = 24, .n_head = 16}},
    {"gpt2-large", {.n_embd = 1280, .n_layer = 36, .n_head = 20}},
    {"gpt2-xl", {.n_embd = 1600, .n_layer = 48, .n_head = 25}},
});

// What transformers assumes where a file is silent.
constexpr double kDefaultDropout = 0.1;

Gpt2Config read_gpt2_config(ConfigJson& json) {
  json.require("activation_function", {R"("gelu_new")", R"("gelu_pytorch_tanh")"});
  json.require("scale_attn_weights", {"true"});
  json.require("scale_attn_by_inverse_layer_idx", {"false"});
  json.require("reorder_and_upcast_attn", {"false"});
  json.require("n_special", {"0"});
  json.require("tie_word_embeddings", {"true"});
  // These shape other heads than the language model's, or are no longer read by transformers.
  json.ignore({"summary_activation", "summary_first_dropout", "summary_proj_to_labels",
               "summary_type", "summary_use_proj", "n_ctx", "predict_special_tokens"});

  Gpt2Config config;
  config.vocab_size = json.size({"vocab_size"}).value_or(config.vocab_size);
  config.n_positions =
      json.size({"n_positions", "max_position_embeddings"}).value_or(config.n_positions);
  config.n_embd = json.size({"n_embd", "hidden_size"}).value_or(config.n_embd);
  config.n_layer = json.size({"n_layer", "num_hidden_layers"}).value_or(config.n_layer);
  config.n_head = json.size({"n_head", "num_attention_heads"}).value_or(config.n_head);
  config.n_inner = json.size({"n_inner"});
  config.layer_norm_epsilon =
      json.fraction("layer_norm_epsilon").value_or(config.layer_norm_epsilon);
  config.initializer_range = json.fraction("initializer_range").value_or(config.initializer_range);
  config.embd_pdrop = json.fraction("embd_pdrop").value_or(kDefaultDropout);
  config.attn_pdrop = json.fraction("attn_pdrop").value_or(kDefaultDropout);
  config.resid_pdrop = json.fraction("resid_pdrop").value_or(kDefaultDropout);
  if (config.n_embd % config.n_head != 0) {
    fail(json.path(), ": n_head (", config.n_head, ") must divide n_embd (", config.n_embd, ")");
  }
  return config;
}

}  // namespace

Gpt2Config find_model_config(const std::string& name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset != kPresets.end()) return preset->config;

  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(name, error);
  if (status.type() == std::filesystem::file_type::not_found) {
    const auto append_name = [](std::string* out, const Preset& each) { out->append(each.name); };
    fail("unknown model '", name, "': give one of ", absl::StrJoin(kPresets, ", ", append_name),
         ", or the path of a config.json");
  }
  if (std::filesystem::is_directory(status)) {
    fail("model '", name, "' is a folder, and loading weights is not supported; ",
         "give its config.json to train from fresh ones");
  }

  ConfigJson json(name);
  json.require("model_type", {R"("gpt2")"});
  const Gpt2Config config = read_gpt2_config(json);
  json.refuse_unread();
  return config;
}

}  // namespace transformer
