#pragma once

#include <torch/arg.h>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// LoRA, for ShardOptions::lora. fully_shard freezes the model, and gives each target the
/// parameters `lora_a`, [inputs, rank], and `lora_b`, [rank, outputs]. From then on, operators read
/// the target's `weight` as if the update, alpha / rank times their product, had been added to it.
/// A product with that weight never makes the sum. `copy_`, writes, raw pointers and full_parameter
/// see the frozen values.
///
/// As in PEFT, a name picks each submodule whose dotted path is that name, or ends in a dot and it.
struct LoraOptions {
  using Labels = std::map<std::string, std::string>;

  LoraOptions(std::int64_t rank, std::vector<std::string> targets)
      : rank_(rank), targets_(std::move(targets)) {}

  TORCH_ARG(std::int64_t, rank);
  /// Linear layers: submodules with a matrix named `weight`, which is not tied.
  TORCH_ARG(std::vector<std::string>, targets);
  /// By default, the rank.
  TORCH_ARG(std::optional<double>, alpha) = std::nullopt;
  /// Whether the targets' weights are [inputs, outputs], as GPT-2's are.
  TORCH_ARG(bool, fan_in_fan_out) = false;
  /// Submodules that are not frozen, such as a new head, and are saved with the adapters.
  TORCH_ARG(std::vector<std::string>, modules_to_save) = {};
  /// Settings that only go into adapter_config.json, such as "task_type".
  TORCH_ARG(Labels, labels) = {};
};

}  // namespace lockstep
