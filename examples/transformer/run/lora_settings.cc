#include "lockstep/examples/transformer/run/lora_settings.h"

#include <set>
#include <string>
#include <system_error>
#include <vector>

#include <algorithm>
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/run/from_rank_zero.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/fsdp/checkpoint/weights.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;
using lockstep::LoraOptions;
using Names = std::vector<std::string>;

constexpr char kBf16Mark = 'b';
constexpr char kFp16Mark = 'h';

bool names_any(const std::string& name, const Names& paths) {
  return std::ranges::any_of(
      paths, [&](const std::string& path) { return path == name || path.ends_with("." + name); });
}

bool has_adapter(const fs::path& folder) {
  std::error_code error;
  return lockstep::is_checkpoint(folder) && fs::exists(folder / "adapter", error);
}

// The module has no head of its own then, so the library cannot tell.
void refuse_tied_head(const LoraOptions& lora, const ModelConfig& config) {
  const auto* llama = std::get_if<LlamaConfig>(&config.architecture);
  if (llama != nullptr && !llama->tie_word_embeddings) return;
  for (const Names* names : {&lora.targets(), &lora.modules_to_save()}) {
    for (const std::string& name : *names) {
      if (!names_any(name,
                     {"lm_head", "model", "model.embed_tokens", "transformer", "transformer.wte"}))
        continue;
      fail("LoRA cannot train '", name,
           "': this model's head is tied to its embedding, and PEFT would untie them");
    }
  }
}

// Those of the blocks. As in transformers, experts and routers are none.
Names linear_layers_of(const ModelConfig& config) {
  const auto* llama = std::get_if<LlamaConfig>(&config.architecture);
  if (llama == nullptr) return {"c_attn", "c_proj", "c_fc"};
  Names names{"q_proj", "k_proj", "v_proj", "o_proj"};
  if (llama->mixing_layers() < llama->num_hidden_layers)
    names.insert(names.end(), {"gate_proj", "up_proj", "down_proj"});
  return names;
}

void refuse_experts(const LoraOptions& lora, const LlamaConfig& config) {
  Names frozen{"gate", "experts", "w1", "w2", "w3", "gate_up_proj", "block_sparse_moe", "mlp"};
  if (config.mixing_layers() == config.num_hidden_layers)
    frozen.insert(frozen.end(), {"gate_proj", "up_proj", "down_proj"});
  for (const Names* names : {&lora.targets(), &lora.modules_to_save()}) {
    for (const std::string& name : *names) {
      if (std::ranges::any_of(frozen,
                              [&](const std::string& own) { return names_any(own, {name}); }))
        fail("LoRA cannot train '", name, "': a mixture's experts and router stay frozen");
    }
  }
}

// The flags then say the same, for a resumed run to inherit.
void adopt(const fs::path& folder, TrainOptions& options) {
  const LoraOptions stored = lockstep::read_adapter_options(folder);
  LoraOptions& lora = *options.model_options.lora;
  const auto settle = [&](const char* flag, bool agrees, const std::string& value) {
    if (options.given.contains(flag) && !agrees)
      fail("the adapter in '", folder.string(), "' has --", flag, "=", value,
           ". Leave the flag out");
    options.flags[flag] = value;
  };
  const auto as_set = [](const Names& names) { return std::set(names.begin(), names.end()); };
  settle("lora_rank", lora.rank() == stored.rank(), absl::StrCat(stored.rank()));
  settle("lora_alpha", lora.alpha() == stored.alpha(), absl::StrFormat("%.17g", *stored.alpha()));
  settle("lora_targets",
         lora.targets().empty() || as_set(lora.targets()) == as_set(stored.targets()),
         absl::StrJoin(stored.targets(), ","));
  settle("lora_modules_to_save",
         std::ranges::all_of(
             lora.modules_to_save(),
             [&](const std::string& name) { return names_any(name, stored.modules_to_save()); }),
         absl::StrJoin(stored.modules_to_save(), ","));
  lora = stored;
}

void refuse_flags_that_need_lora(const TrainOptions& options) {
  const LoraOptions& lora = *options.model_options.lora;
  for (const auto& [flag, is_on] : {std::pair("merge_lora", options.checkpoints.merge_lora),
                                    {"save_frozen=false", !options.checkpoints.save_frozen},
                                    {"lora_alpha", lora.alpha().has_value()},
                                    {"lora_targets", !lora.targets().empty()},
                                    {"lora_modules_to_save", !lora.modules_to_save().empty()}}) {
    if (is_on) fail("--", flag, " needs --lora_rank");
  }
}

void check_base_will_remain(const ModelConfig& config,
                            const std::optional<ResumePoint>& resume_point) {
  if (!config.folder || (resume_point && (resume_point->includes(*config.folder) ||
                                          resume_point->record.is_merged))) {
    fail(
        "--save_frozen=false needs a --model folder that has the frozen weights, and is none of "
        "the run's checkpoints");
  }
}

// Each name follows the mark of its dtype.
Names list_half_precision(const fs::path& folder) {
  Names marked;
  try {
    for (const auto& [name, dtype] : lockstep::stored_dtypes(folder)) {
      if (dtype == at::kBFloat16 || dtype == at::kHalf)
        marked.push_back((dtype == at::kHalf ? kFp16Mark : kBf16Mark) + name);
    }
  } catch (const lockstep::Error&) {  // NOLINT(bugprone-empty-catch)
    // Loading will say what is wrong, or take an older checkpoint. Float can hold either.
  }
  return marked;
}

}  // namespace

void settle_lora(TrainOptions& options, const ModelConfig& config,
                 const std::optional<ResumePoint>& resume_point) {
  std::optional<LoraOptions>& lora = options.model_options.lora;
  if (!resume_point) {
    if (!options.adapter.empty()) {
      if (!config.folder) fail("--adapter needs the folder of its base model as --model");
      adopt(options.adapter, options);
    } else if (config.folder && has_adapter(*config.folder)) {
      adopt(*config.folder / "adapter", options);
    }
  }
  if (lora->rank() == 0) {
    refuse_flags_that_need_lora(options);
    lora.reset();
    return;
  }
  if (lora->rank() > config.width())
    fail("--lora_rank (", lora->rank(), ") must not exceed the model's width of ", config.width());
  if (options.checkpoints.save && !options.checkpoints.save_frozen)
    check_base_will_remain(config, resume_point);
  refuse_tied_head(*lora, config);
  if (config.mixture() != nullptr)
    refuse_experts(*lora, std::get<LlamaConfig>(config.architecture));
  const bool is_gpt2 = std::holds_alternative<Gpt2Config>(config.architecture);
  if (lora->targets().empty()) lora->targets(linear_layers_of(config));
  std::string base = base_folder_of(config, resume_point);
  // transformers finds no weights in a checkpoint that has adapters.
  if (!base.empty() && has_adapter(base)) base = RunRecord::read(base).base_folder;
  lora->fan_in_fan_out(is_gpt2).labels(
      {{"task_type", "CAUSAL_LM"}, {"base_model_name_or_path", base}});
}

FrozenDtypes find_frozen_dtypes(const lockstep::World& world, const TrainOptions& options,
                                const ModelConfig& config,
                                const std::optional<ResumePoint>& resume_point) {
  const std::optional<fs::path> source =
      resume_point && resume_point->record.has_frozen ? resume_point->newest : config.folder;
  if (!options.model_options.lora || !source) return {};
  FrozenDtypes dtypes;
  for (const std::string& marked :
       from_rank_zero(world, [&] { return list_half_precision(*source); })) {
    dtypes[marked.substr(1)] = marked.front() == kBf16Mark ? at::kBFloat16 : at::kHalf;
  }
  return dtypes;
}

}  // namespace transformer
