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
#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/known_models.h"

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

std::string json_to_save(nlohmann::json settings, const Family& family) {
  settings.erase("_name_or_path");
  settings["model_type"] = family.model_type;
  settings["architectures"] = {family.model_class};
  return settings.dump();
}

std::string describe(const RopeConfig& rope) {
  return absl::StrCat(
      "RoPE ", rope.theta, " scaled by ", rope.factor, "/", rope.slow_turns, "/", rope.fast_turns,
      "/", rope.original_positions,
      rope.stretch == RopeConfig::Stretch::kYarn
          ? absl::StrCat(" by YaRN ", rope.attention_factor, rope.truncate ? "" : " untruncated")
          : "");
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
  return {config, json_to_save(settings, kFamilies.front())};
}

// A file or a folder of the same name comes first.
const KnownModel* find_known(const std::string& name) {
  const auto found = std::ranges::find(known_models(), name, &KnownModel::name);
  std::error_code error;
  return found == known_models().end() || std::filesystem::exists(name, error) ? nullptr : &*found;
}

ModelConfig from_json(ConfigJson json) {
  const nlohmann::json settings = json.unread();
  ConfigJson::Names types;
  for (const Family& family : kFamilies) types.push_back(family.model_type);
  const std::optional<std::string> type = json.choice({"model_type"}, types);
  const Family& family =
      type ? *std::ranges::find(kFamilies, *type, &Family::model_type) : kFamilies.front();
  ModelConfig config{.architecture = family.read(json), .settings = json_to_save(settings, family)};
  json.refuse_unread(type ? "" : " for gpt2, which is assumed since model_type is missing");
  return config;
}

}  // namespace

std::int64_t ModelConfig::vocab_size() const {
  return std::visit([](const auto& config) { return config.vocab_size; }, architecture);
}

std::int64_t ModelConfig::positions() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  if (llama == nullptr) return std::get<Gpt2Config>(architecture).n_positions;
  if (llama->rope.stretch != RopeConfig::Stretch::kYarn) return llama->max_position_embeddings;
  // People add YaRN to a config, and leave its positions as they were.
  const double stretched = llama->rope.factor * static_cast<double>(llama->rope.original_positions);
  return std::max(llama->max_position_embeddings,
                  static_cast<std::int64_t>(std::min(stretched, 1e9)));
}

std::optional<double> ModelConfig::logit_cap() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  return llama != nullptr ? llama->final_logit_softcapping : std::nullopt;
}

const MixtureConfig* ModelConfig::mixture() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  return llama != nullptr && llama->mixture ? &*llama->mixture : nullptr;
}

std::int64_t ModelConfig::unchosen_parameters() const {
  const auto* llama = std::get_if<LlamaConfig>(&architecture);
  return llama != nullptr ? llama->mixing_layers() * llama->unchosen_parameters() : 0;
}

std::string ModelConfig::json(std::string_view dtype) const {
  nlohmann::json all = nlohmann::json::parse(settings);
  all["dtype"] = dtype;
  if (all.contains("torch_dtype")) all["torch_dtype"] = dtype;
  return all.dump(2) + "\n";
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
  std::string text = absl::StrCat(llama.num_attention_heads, " heads, eps ", llama.rms_norm_eps,
                                  ", ", describe(llama.rope));
  if (!llama.slides.empty()) {
    absl::StrAppend(&text, ", a window of ", *llama.sliding_window, " in layers ");
    for (const bool slides : llama.slides) text += slides ? '1' : '0';
    if (llama.sliding_rope) absl::StrAppend(&text, " with ", describe(*llama.sliding_rope));
  }
  if (llama.mixture) {
    absl::StrAppend(&text, ", ", llama.mixture->chosen, " experts chosen",
                    llama.mixture->normalises_gates ? " and normalised" : "");
  }
  if (llama.is_gemma) {
    absl::StrAppend(&text, ", query scalar ", *llama.query_pre_attn_scalar, ", soft caps ",
                    llama.attn_logit_softcapping.value_or(0), "/",
                    llama.final_logit_softcapping.value_or(0));
  }
  return text;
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
  return std::ranges::count(kPresets, name, &Preset::name) > 0 || find_known(name) != nullptr;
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
  if (const KnownModel* known = find_known(name))
    return from_json({name, nlohmann::json::parse(known->settings)});
  const std::filesystem::file_status status = std::filesystem::status(name, error);
  if (status.type() == std::filesystem::file_type::not_found) {
    const auto append_name = [](std::string* out, const auto& each) { out->append(each.name); };
    fail("unknown model '", name, "': give one of ", absl::StrJoin(kPresets, ", ", append_name),
         ", ", absl::StrJoin(known_models(), ", ", append_name),
         ", or the path of a Hugging Face folder or config.json");
  }
  if (!std::filesystem::is_directory(status)) return from_json(ConfigJson(name));
  ModelConfig config = from_json(ConfigJson(std::filesystem::path(name) / "config.json"));
  config.folder = name;
  return config;
}

}  // namespace transformer
