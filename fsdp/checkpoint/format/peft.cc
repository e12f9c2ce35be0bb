#include "lockstep/fsdp/checkpoint/format/peft.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/format/json.h"
#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/fsdp/layout/adapter.h"
#include "lockstep/fsdp/layout/lora_plan.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr double kMostWholeAlpha = 1e15;
constexpr std::string_view kPrefix = "base_model.model.";
// With an adapted head, PEFT stores its frozen weight too.
constexpr std::string_view kBaseLayer = ".base_layer.";
// Ours, and PEFT's.
constexpr std::array kHalves{std::pair(kLoraA, "lora_A.weight"),
                             std::pair(kLoraB, "lora_B.weight")};

// These are read, or describe, or choose layers as the tensors' names do, or only affect training.
constexpr auto kUnderstood = std::to_array<std::string_view>(
    {"r", "lora_alpha", "use_rslora", "fan_in_fan_out", "target_modules", "exclude_modules",
     "layers_to_transform", "layers_pattern", "modules_to_save", "auto_mapping",
     "base_model_name_or_path", "revision", "task_type", "inference_mode", "lora_dropout",
     "megatron_core", "qalora_group_size", "eva_config"});

bool is_implemented(const std::string& name, const json& value) {
  if (name == "peft_type") return value == "LORA";
  if (name == "bias") return value == "none";
  // The others, such as PiSSA, change the base model too.
  if (name == "init_lora_weights")
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal";
  const bool is_off = value.is_null() || value == false || (value.is_structured() && value.empty());
  return is_off || name.ends_with("_version") || std::ranges::count(kUnderstood, name) > 0;
}

// The config's own names where they say all, and otherwise the layers' whole paths.
std::vector<std::string> names_for(const std::set<std::string>& paths, const json& config) {
  const json listed = config.value("target_modules", json());
  if (!listed.is_array() || !config.value("exclude_modules", json()).empty() ||
      !config.value("layers_to_transform", json()).empty()) {
    return {paths.begin(), paths.end()};
  }
  std::vector<std::string> names;
  for (const json& name : listed) {
    const auto is_picked = [&](const std::string& path) { return name_picks(name, path); };
    if (name.is_string() && std::ranges::any_of(paths, is_picked)) names.push_back(name);
  }
  return names;
}

}  // namespace

std::string to_peft_name(std::string_view name) {
  for (const auto& [ours, theirs] : kHalves) {
    if (std::string_view path = name; absl::ConsumeSuffix(&path, ours))
      return absl::StrCat(kPrefix, path, theirs);
  }
  return absl::StrCat(kPrefix, name);
}

std::string from_peft_name(std::string_view stored) {
  if (!absl::ConsumePrefix(&stored, kPrefix)) return std::string(stored);
  for (const auto& [ours, theirs] : kHalves) {
    if (absl::ConsumeSuffix(&stored, theirs)) return absl::StrCat(stored, ours);
  }
  return absl::StrReplaceAll(stored, {{kBaseLayer, "."}});
}

bool is_peft_matrix(std::string_view stored) {
  return stored.starts_with(kPrefix) && std::ranges::any_of(kHalves, [&](const auto& half) {
           return stored.ends_with(half.second);
         });
}

std::string adapter_config_text(const LoraOptions& options) {
  json config = options.labels();
  const double alpha = options.alpha().value_or(static_cast<double>(options.rank()));
  // Readers declare it an integer.
  config["lora_alpha"] = alpha == std::floor(alpha) && alpha < kMostWholeAlpha
                             ? json(std::llround(alpha))
                             : json(alpha);
  config.update({{"peft_type", "LORA"},
                 {"r", options.rank()},
                 {"target_modules", options.targets()},
                 {"fan_in_fan_out", options.fan_in_fan_out()},
                 {"lora_dropout", 0.0},
                 {"bias", "none"},
                 {"inference_mode", true}});
  if (!options.modules_to_save().empty()) config["modules_to_save"] = options.modules_to_save();
  return config.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

LoraOptions read_adapter_config(const fs::path& folder) {
  const File text = File::open_to_read(folder / kAdapterConfigName);
  if (text.size() > kMaxJsonBytes) fail_damaged(text.path(), "it is too large");
  const JsonFile file(text.path(), text.read(0, text.size()));
  const json& config = file.root();
  for (const auto& [name, value] : config.items()) {
    if (is_implemented(name, value)) continue;
    throw Error(absl::StrCat("'", text.path().string(), "': ", name, " = ", value.dump(),
                             " is not implemented"));
  }
  const json alpha = config.value("lora_alpha", json());
  if (!alpha.is_number() || alpha <= 0) file.fail("'lora_alpha' is no positive number");
  const std::int64_t rank = file.count(config, "r");
  // Rank-stabilised LoRA divides by the rank's root.
  const double stabiliser =
      config.value("use_rslora", json()) == true ? std::sqrt(static_cast<double>(rank)) : 1;

  std::set<std::string> adapted;
  std::set<std::string> saved;
  for (const StoredTensor& tensor : read_safetensors_header(folder / kAdapterWeightsName)) {
    if (absl::StrContains(tensor.name, kBaseLayer)) continue;
    const std::string name = from_peft_name(tensor.name);
    (is_peft_matrix(tensor.name) ? adapted : saved).insert(name.substr(0, name.rfind('.')));
  }
  if (rank == 0 || adapted.empty()) file.fail("it describes no LoRA adapter");
  LoraOptions options(rank, names_for(adapted, config));
  return options.alpha(alpha.get<double>() * stabiliser)
      .fan_in_fan_out(config.value("fan_in_fan_out", json()) == true)
      .modules_to_save({saved.begin(), saved.end()});
}

}  // namespace lockstep::internal
