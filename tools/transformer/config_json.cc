#include "lockstep/tools/transformer/config_json.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "absl/strings/str_join.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

using nlohmann::json;

// Products of two sizes stay far from overflow.
constexpr std::int64_t kMaxSize = std::int64_t{1} << 24;
// Copying and printing a value recurse.
constexpr int kMaxDepth = 32;
// Real ones have a few thousand. The parser is quadratic in the worst case.
constexpr std::uintmax_t kMaxFileBytes = 128 << 10;

// Tools leave their own marks, and transformers writes out settings that are off.
bool changes_nothing(std::string_view name, const json& value) {
  return value.is_null() || (value.is_structured() && value.empty()) || name.starts_with('_') ||
         name.starts_with("unsloth_") || name.ends_with("_version") ||
         name.ends_with("_token_id") || name.ends_with("_token_ids");
}

json parse_file(const std::string& path) {
  std::error_code unknown;
  if (std::filesystem::file_size(path, unknown) > kMaxFileBytes && !unknown) {
    fail(path, " is over ", kMaxFileBytes, " bytes, and so is no model's config.json");
  }
  std::ifstream stream(path);
  if (!stream) fail("cannot read model config '", path, "': ", std::strerror(errno));
  const auto limit_depth = [&path](int depth, json::parse_event_t /*event*/, json& /*value*/) {
    if (depth > kMaxDepth) fail(path, " is nested more than ", kMaxDepth, " levels deep");
    return true;
  };
  try {
    return json::parse(stream, limit_depth);
  } catch (const json::exception& error) {
    fail(path, " is not JSON in UTF-8: ", error.what());
  }
}

}  // namespace

ConfigJson::ConfigJson(const std::string& path) : ConfigJson(path, parse_file(path)) {}

ConfigJson::ConfigJson(std::string path, json settings)
    : path_(std::move(path)), unread_(std::move(settings)) {
  if (!unread_.is_object()) fail(path_, " must hold a JSON object");
}

bool ConfigJson::take_null(std::string_view name) {
  const auto found = unread_.find(name);
  return found != unread_.end() && found->is_null() && take(name);
}

std::optional<std::int64_t> ConfigJson::count(std::string_view name) {
  const auto found = unread_.find(name);
  return found != unread_.end() && *found == 0 && take(name) ? 0 : size({name});
}

std::optional<std::int64_t> ConfigJson::size(const Names& names) {
  std::optional<std::int64_t> result;
  for (const std::string_view name : names) {
    const std::optional<json> value = take(name);
    if (!value || value->is_null()) continue;
    const double number = value->is_number() ? value->get<double>() : 0;
    if (number < 1 || number > kMaxSize || number != std::floor(number)) {
      fail(path_, ": ", name, " must be a whole number from 1 to ", kMaxSize, ", not ",
           value->dump());
    }
    const auto whole = static_cast<std::int64_t>(number);
    if (result && result != whole) fail(path_, ": ", absl::StrJoin(names, " and "), " disagree");
    result = whole;
  }
  return result;
}

std::optional<double> ConfigJson::fraction(std::string_view name) {
  const std::optional<json> value = take(name);
  if (!value) return std::nullopt;
  const double number = value->is_number() ? value->get<double>() : -1;
  if (number < 0 || number >= 1) {
    fail(path_, ": ", name, " must be a number from 0 to below 1, not ", value->dump());
  }
  return number;
}

std::optional<std::int64_t> ConfigJson::index(std::string_view name, std::int64_t count) {
  const std::optional<json> value = take(name);
  if (!value || value->is_null()) return std::nullopt;
  const auto limit = static_cast<double>(count);
  const double number = value->is_number() ? value->get<double>() : limit;
  if (number < -limit || number >= limit || number != std::floor(number)) {
    fail(path_, ": ", name, " must be a whole number below ", count, ", not ", value->dump());
  }
  return (static_cast<std::int64_t>(number) + count) % count;
}

std::optional<double> ConfigJson::positive(std::string_view name) {
  const std::optional<json> value = take(name);
  if (!value) return std::nullopt;
  if (!value->is_number() || value->get<double>() <= 0) {
    fail(path_, ": ", name, " must be a positive number, not ", value->dump());
  }
  return value->get<double>();
}

std::optional<double> ConfigJson::from_zero(std::string_view name) {
  const std::optional<json> value = take(name);
  if (!value) return std::nullopt;
  if (!value->is_number() || *value < 0)
    fail(path_, ": ", name, " must be a number from 0, not ", value->dump());
  return value->get<double>();
}

std::optional<bool> ConfigJson::flag(std::string_view name) {
  const std::optional<json> value = take(name);
  if (!value) return std::nullopt;
  if (!value->is_boolean()) fail(path_, ": ", name, " must be true or false, not ", value->dump());
  return value->get<bool>();
}

std::optional<std::string> ConfigJson::choice(const Names& names, const Names& implemented) {
  std::optional<std::string> result;
  for (const std::string_view name : names) {
    const std::optional<json> value = take(name);
    if (!value) continue;
    const std::string text = value->is_string() ? value->get<std::string>() : "";
    if (std::ranges::count(implemented, text) == 0) {
      fail(path_, ": ", name, " = ", value->dump(), " is not implemented, only ",
           absl::StrJoin(implemented, " or "));
    }
    if (result && result != text) fail(path_, ": ", absl::StrJoin(names, " and "), " disagree");
    result = text;
  }
  return result;
}

std::optional<std::vector<std::string>> ConfigJson::choices(std::string_view name,
                                                            std::int64_t count,
                                                            const Names& implemented) {
  const std::optional<json> list = take(name);
  if (!list || list->is_null()) return std::nullopt;
  if (!list->is_array() || std::ssize(*list) != count)
    fail(path_, ": ", name, " must be a list of ", count);
  std::vector<std::string> chosen;
  for (const json& item : *list)
    chosen.push_back(*ConfigJson(path_, {{name, item}}).choice({name}, implemented));
  return chosen;
}

std::vector<std::int64_t> ConfigJson::counts(std::string_view name) {
  const std::optional<json> list = take(name);
  if (!list || list->is_null()) return {};
  if (!list->is_array()) fail(path_, ": ", name, " must be a list");
  std::vector<std::int64_t> numbers;
  for (const json& item : *list) {
    if (const auto number = ConfigJson(path_, {{name, item}}).count(name))
      numbers.push_back(*number);
  }
  return numbers;
}

std::optional<ConfigJson> ConfigJson::section(std::string_view name) {
  std::optional<json> value = take(name);
  if (!value || value->is_null()) return std::nullopt;
  return ConfigJson(absl::StrCat(path_, ": ", name), std::move(*value));
}

void ConfigJson::require(std::string_view name, const Names& implemented) {
  const std::optional<json> value = take(name);
  if (!value) return;
  const auto matches = [&value](std::string_view text) { return json::parse(text) == *value; };
  if (std::ranges::none_of(implemented, matches)) {
    fail(path_, ": ", name, " = ", value->dump(), " is not implemented, only ",
         absl::StrJoin(implemented, " or "));
  }
}

void ConfigJson::ignore(const Names& names) {
  for (const std::string_view name : names) unread_.erase(name);
}

void ConfigJson::refuse_unread(std::string_view explanation) {
  require("add_cross_attention", {"false"});
  require("is_encoder_decoder", {"false"});
  require("pruned_heads", {"{}"});
  require("tie_encoder_decoder", {"false"});
  require("cross_attention_hidden_size", {"null"});
  require("is_causal", {"true"});
  require("use_sliding_window", {"false"});
  require("partial_rotary_factor", {"1.0"});
  // Where the file came from, and how its weights were stored.
  ignore({"name_or_path", "model_name", "architectures", "dtype", "torch_dtype",
          "transformers.js_config"});
  // Tokenizers, generation and classification.
  ignore({"tokenizer_class", "do_sample", "max_length", "max_new_tokens", "task_specific_params",
          "num_labels", "id2label", "label2id", "problem_type", "prefix", "finetuning_task"});
  ignore({"bad_words_ids",
          "begin_suppress_tokens",
          "diversity_penalty",
          "early_stopping",
          "encoder_no_repeat_ngram_size",
          "exponential_decay_length_penalty",
          "forced_bos_token_id",
          "forced_eos_token_id",
          "length_penalty",
          "min_length",
          "no_repeat_ngram_size",
          "num_beam_groups",
          "num_beams",
          "num_return_sequences",
          "output_scores",
          "remove_invalid_values",
          "repetition_penalty",
          "return_dict_in_generate",
          "suppress_tokens",
          "temperature",
          "top_k",
          "top_p",
          "typical_p"});
  // How transformers computes and returns the same numbers.
  ignore({"attn_implementation", "cache_implementation", "chunk_size_feed_forward",
          "gradient_checkpointing", "output_attentions", "output_hidden_states", "output_past",
          "return_dict", "use_cache", "is_decoder", "tf_legacy_loss", "torchscript",
          "use_bfloat16"});
  for (const auto& [name, value] : unread_.items()) {
    if (!changes_nothing(name, value))
      fail(path_, ": the setting '", name, "' is not implemented", explanation);
  }
}

std::optional<json> ConfigJson::take(std::string_view name) {
  const auto found = unread_.find(name);
  if (found == unread_.end()) return std::nullopt;
  std::optional<json> value(std::in_place, std::move(*found));
  unread_.erase(found);
  return value;
}

}  // namespace transformer
