#include "lockstep/tools/transformer/model_config.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "lockstep/tools/transformer/config_json.h"
#include "lockstep/tools/transformer/fail.h"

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

// Building more would fill memory a little at a time, for minutes.
constexpr std::int64_t kMostLayers = 4096;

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

// transformers 5 has all of it in rope_parameters. Before, theta stood beside rope_scaling.
void read_rope(ConfigJson& json, LlamaConfig& config) {
  config.rope_theta = json.positive("rope_theta").value_or(config.rope_theta);
  std::optional<ConfigJson> rope = json.section("rope_scaling");
  if (std::optional<ConfigJson> newer = json.section("rope_parameters")) {
    if (rope && rope->unread() != newer->unread()) {
      fail(json.path(), ": rope_scaling and rope_parameters disagree");
    }
    rope = std::move(newer);
  }
  if (!rope) return;
  config.rope_theta = rope->positive("rope_theta").value_or(config.rope_theta);
  const auto needed = [&](std::string_view name) {
    const std::optional<double> value = rope->positive(name);
    if (!value) fail(rope->path(), ": ", name, " is missing");
    return *value;
  };
  const std::string type =
      rope->choice({"rope_type", "type"}, {"default", "linear", "llama3"}).value_or("default");
  RopeScaling& scaling = config.rope_scaling;
  if (type != "default") scaling.factor = needed("factor");
  if (type == "llama3") {
    scaling.original_positions =
        rope->size({"original_max_position_embeddings"}).value_or(config.max_position_embeddings);
    scaling.low_freq_factor = needed("low_freq_factor");
    scaling.high_freq_factor = needed("high_freq_factor");
    if (scaling.high_freq_factor <= scaling.low_freq_factor) {
      fail(rope->path(), ": high_freq_factor must exceed low_freq_factor");
    }
  }
  rope->refuse_unread();
}

LlamaConfig read_llama_config(ConfigJson& json) {
  json.choice({"hidden_act"}, {"silu", "swish"});
  json.require("rope_interleaved", {"false"});
  json.require("is_llama_config", {"true"});
  json.ignore({"pretraining_tp"});  // transformers no longer reads it.

  LlamaConfig config;
  for (const auto& [name, size] :
       {std::pair("vocab_size", &config.vocab_size),
        std::pair("max_position_embeddings", &config.max_position_embeddings),
        std::pair("hidden_size", &config.hidden_size),
        std::pair("intermediate_size", &config.intermediate_size),
        std::pair("num_hidden_layers", &config.num_hidden_layers),
        std::pair("num_attention_heads", &config.num_attention_heads)}) {
    *size = json.size({name}).value_or(*size);
  }
  const std::int64_t heads = config.num_attention_heads;
  config.num_key_value_heads = json.size({"num_key_value_heads"}).value_or(heads);
  config.head_dim = json.size({"head_dim"}).value_or(config.hidden_size / heads);
  config.rms_norm_eps = json.fraction("rms_norm_eps").value_or(config.rms_norm_eps);
  config.initializer_range = json.fraction("initializer_range").value_or(config.initializer_range);
  config.attention_dropout = json.fraction("attention_dropout").value_or(0);
  config.attention_bias = json.flag("attention_bias").value_or(false);
  config.mlp_bias = json.flag("mlp_bias").value_or(false);
  config.tie_word_embeddings = json.flag("tie_word_embeddings").value_or(false);
  config.pad_token_id = json.index("pad_token_id", config.vocab_size);
  read_rope(json, config);
  if (config.hidden_size % heads != 0 || heads % config.num_key_value_heads != 0) {
    fail(json.path(), ": num_attention_heads (", heads, ") must divide hidden_size (",
         config.hidden_size, "), and num_key_value_heads (", config.num_key_value_heads,
         ") must divide it");
  }
  if (config.head_dim % 2 != 0) fail(json.path(), ": head_dim must be even, not ", config.head_dim);
  return config;
}

// Checkpoints hold fp32 masters, which another dtype here would have transformers round.
std::string json_to_save(nlohmann::json settings, bool is_llama) {
  settings.erase("_name_or_path");
  settings["model_type"] = is_llama ? "llama" : "gpt2";
  settings["architectures"] = {is_llama ? "LlamaForCausalLM" : "GPT2LMHeadModel"};
  settings["dtype"] = "float32";
  if (settings.contains("torch_dtype")) settings["torch_dtype"] = "float32";
  return settings.dump(2) + "\n";
}

ModelConfig from_preset(const Gpt2Config& config) {
  nlohmann::json settings = {
      {"vocab_size", config.vocab_size}, {"n_positions", config.n_positions},
      {"n_embd", config.n_embd},         {"n_layer", config.n_layer},
      {"n_head", config.n_head},         {"embd_pdrop", config.embd_pdrop},
      {"attn_pdrop", config.attn_pdrop}, {"resid_pdrop", config.resid_pdrop}};
  // The defaults are those of GPT-2's own tokenizer.
  if (config.vocab_size != Gpt2Config().vocab_size) {
    settings["bos_token_id"] = settings["eos_token_id"] = nullptr;
  }
  return {config, json_to_save(settings, /*is_llama=*/false)};
}

ModelConfig from_file(const std::string& path) {
  ConfigJson json(path);
  const nlohmann::json settings = json.unread();
  const bool is_llama = json.choice({"model_type"}, {"gpt2", "llama"}) == "llama";
  ModelConfig config{.architecture = {}, .json = json_to_save(settings, is_llama)};
  if (is_llama) {
    config.architecture = read_llama_config(json);
  } else {
    config.architecture = read_gpt2_config(json);
  }
  json.refuse_unread();
  if (config.layers() > kMostLayers)
    fail(path, ": a model can have ", kMostLayers, " layers at most, not ", config.layers());
  return config;
}

}  // namespace

std::int64_t ModelConfig::vocab_size() const {
  return std::visit([](const auto& config) { return config.vocab_size; }, architecture);
}

std::int64_t ModelConfig::positions() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  return llama != nullptr ? llama->max_position_embeddings
                          : std::get<Gpt2Config>(architecture).n_positions;
}

std::int64_t ModelConfig::width() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  return llama != nullptr ? llama->hidden_size : std::get<Gpt2Config>(architecture).n_embd;
}

std::int64_t ModelConfig::layers() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  return llama != nullptr ? llama->num_hidden_layers : std::get<Gpt2Config>(architecture).n_layer;
}

std::string ModelConfig::signature() const {
  if (const auto* gpt2 = std::get_if<Gpt2Config>(&architecture)) {
    return absl::StrCat(gpt2->n_head, " heads, eps ", gpt2->layer_norm_epsilon);
  }
  const auto& llama = std::get<LlamaConfig>(architecture);
  const RopeScaling& rope = llama.rope_scaling;
  return absl::StrCat(llama.num_attention_heads, " heads, eps ", llama.rms_norm_eps, ", RoPE ",
                      llama.rope_theta, " scaled by ", rope.factor, "/", rope.low_freq_factor, "/",
                      rope.high_freq_factor, "/", rope.original_positions.value_or(0));
}

void ModelConfig::set_dropout(double rate) {
  if (auto* llama = std::get_if<LlamaConfig>(&architecture)) {
    llama->attention_dropout = rate;
  } else {
    auto& gpt2 = std::get<Gpt2Config>(architecture);
    gpt2.embd_pdrop = gpt2.attn_pdrop = gpt2.resid_pdrop = rate;
  }
}

bool is_preset(const std::string& name) {
  return std::ranges::count(kPresets, name, &Preset::name) > 0;
}

ModelConfig find_model_config(const std::string& name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  std::error_code error;
  if (preset != kPresets.end()) {
    if (std::filesystem::exists(std::filesystem::path(name) / "config.json", error)) {
      fail("model '", name, "' is both a preset and a folder here: write ./", name,
           " for its weights, or ", name, "/config.json for fresh ones");
    }
    return from_preset(preset->config);
  }
  const std::filesystem::file_status status = std::filesystem::status(name, error);
  if (status.type() == std::filesystem::file_type::not_found) {
    const auto append_name = [](std::string* out, const Preset& each) { out->append(each.name); };
    fail("unknown model '", name, "': give one of ", absl::StrJoin(kPresets, ", ", append_name),
         ", or the path of a Hugging Face folder or config.json");
  }
  if (!std::filesystem::is_directory(status)) return from_file(name);
  ModelConfig config = from_file(std::filesystem::path(name) / "config.json");
  config.folder = name;
  return config;
}

}  // namespace transformer
