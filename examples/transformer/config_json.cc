#include "lockstep/examples/transformer/config_json.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <utility>

#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/fail.h"

namespace transformer {
namespace {

using nlohmann::json;

// Products of two sizes stay far from overflow.
constexpr std::int64_t kMaxSize = std::int64_t{1} << 24;
// Copying and printing a value recurse.
constexpr int kMaxDepth = 32;

json parse_file(const std::string& path) {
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

ConfigJson::ConfigJson(std::string path) : path_(std::move(path)), unread_(parse_file(path_)) {
  if (!unread_.is_object()) fail(path_, " must hold a JSON object");
}

std::optional<std::int64_t> ConfigJson::size(Names names) {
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

void ConfigJson::require(std::string_view name, Names implemented) {
  const std::optional<json> value = take(name);
  if (!value) return;
  const auto matches = [&value](std::string_view text) { return json::parse(text) == *value; };
  if (std::ranges::none_of(implemented, matches)) {
    fail(path_, ": ", name, " = ", value->dump(), " is not implemented, only ",
         absl::StrJoin(implemented, " or "));
  }
}

void ConfigJson::ignore(Names names) {
  for (const std::string_view name : names) unread_.erase(name);
}

void ConfigJson::refuse_unread() {
  require("add_cross_attention", {"false"});
  require("is_encoder_decoder", {"false"});
  require("pruned_heads", {"{}"});
  // Where the file came from, and how its weights were stored.
  ignore({"_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype"});
  // Tokenizers, generation and classification.
  ignore({"bos_token_id", "eos_token_id", "pad_token_id", "tokenizer_class", "do_sample",
          "max_length", "task_specific_params", "_num_labels", "id2label", "label2id",
          "problem_type"});
  // How transformers computes and returns the same numbers.
  ignore({"_attn_implementation_autoset", "chunk_size_feed_forward", "gradient_checkpointing",
          "output_attentions", "output_hidden_states", "output_past", "return_dict", "use_cache"});
  if (!unread_.empty())
    fail(path_, ": the setting '", unread_.begin().key(), "' is not implemented");
}

std::optional<json> ConfigJson::take(std::string_view name) {
  const auto found = unread_.find(name);
  if (found == unread_.end()) return std::nullopt;
  std::optional<json> value(std::in_place, std::move(*found));
  unread_.erase(found);
  return value;
}

}  // namespace transformer
