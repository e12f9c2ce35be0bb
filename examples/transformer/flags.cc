#include "lockstep/examples/transformer/flags.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "lockstep/examples/transformer/data/loader.h"
#include "lockstep/examples/transformer/flag_files.h"
#include "lockstep/tools/transformer/fail.h"

namespace {

// Abseil updates a flag once as it defines it, and then whenever it is set.
std::map<std::string, int>& run_flag_updates() {
  static absl::NoDestructor<std::map<std::string, int>> updates;
  return *updates;
}

}  // namespace

// A flag that belongs to the run: checkpoints store it, and a resume that leaves it out keeps it.
#define RUN_FLAG(Type, name, default_value, help) \
  ABSL_FLAG(Type, name, default_value, help).OnUpdate([] { ++run_flag_updates()[#name]; })

RUN_FLAG(std::string, model, "tiny",
         "A preset such as tiny, gpt2 or llama3-8b, or a Hugging Face folder or config.json");
RUN_FLAG(std::optional<double>, dropout, std::nullopt,
         "Replaces the model's dropout rates, which are 0 in the presets");
RUN_FLAG(std::optional<double>, router_loss, std::nullopt,
         "The weight of the load-balancing loss. By default, the model's router_aux_loss_coef");
RUN_FLAG(int, lora_rank, 0, "Freeze the weights and train adapters of this rank; 0 is off");
RUN_FLAG(std::optional<double>, lora_alpha, std::nullopt,
         "The adapters are scaled by this over the rank. By default, the rank");
RUN_FLAG(
    std::vector<std::string>, lora_targets, {},
    "Names of the linear layers to adapt, such as q_proj,v_proj. By default, all in the blocks");
RUN_FLAG(std::vector<std::string>, lora_modules_to_save, {},
         "Names of modules that train in full, such as lm_head");
ABSL_FLAG(std::string, adapter, "",
          "A folder with a PEFT adapter to start from, which also gives the --lora flags");

RUN_FLAG(std::string, strategy, "zero3",
         "What is sharded: zero3, zero2, zero1, or ddp for nothing");
RUN_FLAG(int, replicas, 1, "Copies of the model, each sharded over its own part of the ranks");
RUN_FLAG(int, tensor_parallel, 1, "Ranks over which each layer is cut; they share a batch");
RUN_FLAG(bool, sequence_parallel, true,
         "With --tensor_parallel, cut what lies between the layers along its tokens");
RUN_FLAG(int, context_parallel, 1, "Ranks over which each sample's tokens are cut");
RUN_FLAG(int, expert_parallel, 1, "Ranks over which each layer's experts are spread");
RUN_FLAG(int, pipeline_parallel, 1,
         "Stages, each with some of the layers. --accumulate counts their micro-batches");
RUN_FLAG(std::string, pipeline_schedule, "1f1b", "1f1b, gpipe, interleaved or zero_bubble");
RUN_FLAG(std::string, precision, "auto",
         "fp32, bf16, fp16, or fp8 for bf16 with the blocks' linear layers in FP8. auto is bf16 on "
         "GPUs that support it, and fp32 elsewhere");
RUN_FLAG(bool, recompute, false, "Run each block again in backward, to save activation memory");
RUN_FLAG(bool, fused, true, "Use Lockstep's fused operators; false runs libtorch's plain ones");
RUN_FLAG(std::string, offload, "none",
         "Where shards, gradients and optimizer state live: none, cpu or nvme");
RUN_FLAG(std::string, offload_dir, "", "A folder on a fast local disk, for --offload=nvme");
RUN_FLAG(bool, offload_optimizer_only, false,
         "Offload optimizer state alone; with nvme, the rest stays in host memory");
RUN_FLAG(int, offload_budget_mib, 256, "Each rank's host memory for moving data, with nvme");
RUN_FLAG(int, io_block_kib, 1024, "With nvme; `lockstep io-bench` finds the best of these three");
RUN_FLAG(int, io_queue_depth, 32, "Blocks in flight per thread");
RUN_FLAG(int, io_parallelism, 1, "Threads that submit blocks");

RUN_FLAG(
    std::vector<std::string>, data, {},
    "Text files, token files (.bin, .npy) and folders, separated by commas, or mock for endless "
    "random tokens");
RUN_FLAG(std::vector<std::string>, val_data, {}, "The same, to evaluate on");
RUN_FLAG(int, token_bits, 0,
         "16, 32 or 64, for token files with no header. By default 16, where that is plain");
RUN_FLAG(std::string, deal, "samples",
         "samples: ranks take turns at one order. files: file i goes to rank i mod N");
RUN_FLAG(bool, shuffle, true, "Shuffle the samples anew in each epoch");
RUN_FLAG(std::uint64_t, seed, 0, "Seeds the weights, the order of samples and dropout");
RUN_FLAG(std::optional<int>, seq_len, std::nullopt,
         "Targets per sample. By default 128, or those of the longest example, twice with --pack, "
         "within the model's "
         "positions");
RUN_FLAG(bool, pack, false,
         "Pack examples into rows of --seq_len, each of which then counts as a sample");
RUN_FLAG(int, batch_size, 8, "Samples per micro-batch, on each rank or team");
RUN_FLAG(int, accumulate, 1, "Micro-batches per step");

RUN_FLAG(std::optional<std::int64_t>, steps, std::nullopt, "Stop after this many steps");
RUN_FLAG(std::optional<int>, epochs, std::nullopt,
         "Stop after this many passes over the data. Without this or --steps, after one");
RUN_FLAG(std::string, optimizer, "adamw",
         "adamw, sgd without momentum, muon on the blocks' matrices with adamw on the rest, or "
         "onebit_adam");
RUN_FLAG(std::optional<int>, onebit_after, std::nullopt,
         "The steps of AdamW before onebit_adam compresses what --replicas exchange");
RUN_FLAG(double, lr, 3e-4, "The learning rate after warm-up");
RUN_FLAG(double, min_lr, 0, "Where the cosine schedule ends");
RUN_FLAG(std::string, schedule, "constant", "constant or cosine");
RUN_FLAG(std::int64_t, warmup_steps, 0, "Steps over which the learning rate rises to --lr");
RUN_FLAG(double, beta2, 0.999, "AdamW's decay of the second moment");
RUN_FLAG(double, weight_decay, 0, "Applies to matrices only");
RUN_FLAG(double, clip, 1, "The limit on the gradient's L2 norm; 0 is off");

ABSL_FLAG(std::string, transport, "auto", "auto, shm, gloo or nccl");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(10), "The longest that a rank waits for another");

ABSL_FLAG(std::string, output, "",
          "The folder for checkpoints: step-N, and final at the end. By default a new one, unless "
          "the data is mock");
ABSL_FLAG(bool, save, true, "With false, the model is not kept");
ABSL_FLAG(std::string, resume, "",
          "A checkpoint, or a folder from which to take the newest whole one");
RUN_FLAG(std::int64_t, save_every, 0, "Steps between checkpoints");
RUN_FLAG(absl::Duration, autosave_every, absl::Minutes(30),
         "Without --save_every, the time after which autosave-N is replaced; 0 is off");
RUN_FLAG(std::optional<int>, keep_last, std::nullopt, "Remove all but this many of the step-N");
RUN_FLAG(bool, save_in_background, false, "Go on training while a copy in host memory is written");
RUN_FLAG(bool, merge_lora, false, "Fold the adapters into the weights of the final checkpoint");
RUN_FLAG(bool, save_frozen, true, "With false, a LoRA run's checkpoints leave out the base model");
ABSL_FLAG(std::string, export, "",
          "A new folder for the finished model alone, with its adapters merged and its tokenizer");
ABSL_FLAG(std::string, export_precision, "bf16", "bf16, fp16 or fp32");

RUN_FLAG(std::int64_t, eval_every, 0, "Steps between evaluations; with 0, only at the end");
ABSL_FLAG(bool, summary, false, "Print the units, and the bytes that rank 0 holds for each");
ABSL_FLAG(std::string, metrics, "", "A file to which rank 0 appends a JSON line per step");
ABSL_FLAG(std::string, tensorboard, "",
          "A folder in which rank 0 writes the same as an event file");
ABSL_FLAG(std::string, trace, "", "A file in which rank 0 writes a Chrome trace of all ranks");
RUN_FLAG(int, sample_tokens, 200, "The length of the text that a byte model writes at the end");

namespace transformer {
namespace {

// Deadlines are kept in nanoseconds, which overflow not far beyond a century.
constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);

template <typename T>
std::string_view name_of(const absl::Flag<T>& flag) {
  return absl::GetFlagReflectionHandle(flag).Name();
}

template <typename Number>
void check_at_least(std::string_view name, Number value, int minimum) {
  if (!std::isfinite(value)) fail("--", name, " must be finite, not ", value);
  if (value < minimum) fail("--", name, " must be at least ", minimum, ", not ", value);
}

template <typename Number>
void check_at_least(std::string_view name, std::optional<Number> value, int minimum) {
  if (value) check_at_least(name, *value, minimum);
}

template <typename T>
T at_least(const absl::Flag<T>& flag, int minimum) {
  const T value = absl::GetFlag(flag);
  check_at_least(name_of(flag), value, minimum);
  return value;
}

template <typename T>
T fraction(const absl::Flag<T>& flag) {
  const T value = at_least(flag, 0);
  if (value >= 1) fail("--", name_of(flag), " must be below 1, not ", absl::UnparseFlag(value));
  return value;
}

template <typename Enum>
Enum one_of(const absl::Flag<std::string>& flag,
            std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  const std::string value = absl::GetFlag(flag);
  std::vector<std::string_view> names;
  for (const auto& [name, choice] : choices) {
    if (name == value) return choice;
    names.push_back(name);
  }
  fail("--", name_of(flag), " must be one of ", absl::StrJoin(names, ", "), ", not '", value, "'");
}

std::vector<std::string> paths(const absl::Flag<std::vector<std::string>>& flag) {
  std::vector<std::string> value = absl::GetFlag(flag);
  if (std::ranges::any_of(value, &std::string::empty)) {
    fail("--", name_of(flag), " has an empty path: '", absl::StrJoin(value, ","), "'");
  }
  return value;
}

lockstep::OffloadPolicy offload_policy() {
  enum class Offload : std::uint8_t { kNone, kCpu, kNvme };
  const auto kind = one_of<Offload>(
      FLAGS_offload, {{"none", Offload::kNone}, {"cpu", Offload::kCpu}, {"nvme", Offload::kNvme}});
  const bool optimizer_only = absl::GetFlag(FLAGS_offload_optimizer_only);
  if (kind == Offload::kNone) {
    if (optimizer_only) fail("--offload_optimizer_only needs --offload=cpu or --offload=nvme");
    return {};
  }
  if (kind == Offload::kCpu) return lockstep::CPUOffloadPolicy().optimizer_only(optimizer_only);
  const std::string folder = absl::GetFlag(FLAGS_offload_dir);
  if (folder.empty()) fail("--offload=nvme needs --offload_dir, a folder on a fast local disk");
  return lockstep::NVMeOffloadPolicy(folder)
      .shards_in_host_memory(optimizer_only)
      .host_budget_bytes(std::int64_t{at_least(FLAGS_offload_budget_mib, 1)} << 20)
      .io(lockstep::AioOptions()
              .block_size(std::int64_t{at_least(FLAGS_io_block_kib, 4)} << 10)
              .queue_depth(at_least(FLAGS_io_queue_depth, 1))
              .parallelism(at_least(FLAGS_io_parallelism, 1)));
}

std::optional<lockstep::LoraOptions> lora_options() {
  std::vector<std::string> targets = absl::GetFlag(FLAGS_lora_targets);
  if (targets == std::vector<std::string>{"all-linear"}) targets.clear();
  const std::optional<double> alpha = at_least(FLAGS_lora_alpha, 0);
  if (alpha == 0) fail("--lora_alpha must be above 0");
  // A rank of 0 may yet come from an adapter.
  return lockstep::LoraOptions(at_least(FLAGS_lora_rank, 0), targets)
      .alpha(alpha)
      .modules_to_save(absl::GetFlag(FLAGS_lora_modules_to_save));
}

ModelOptions model_options() {
  using lockstep::PipelineSchedule;
  using lockstep::Strategy;
  return {
      .strategy = one_of<Strategy>(FLAGS_strategy, {{"zero3", Strategy::kZero3},
                                                    {"zero2", Strategy::kZero2},
                                                    {"zero1", Strategy::kZero1},
                                                    {"ddp", Strategy::kDdp}}),
      .replicas = at_least(FLAGS_replicas, 1),
      .precision = one_of<Precision>(FLAGS_precision, {{"auto", Precision::kAuto},
                                                       {"fp32", Precision::kFp32},
                                                       {"bf16", Precision::kBf16},
                                                       {"fp16", Precision::kFp16},
                                                       {"fp8", Precision::kFp8}}),
      .recompute = absl::GetFlag(FLAGS_recompute),
      .fused = absl::GetFlag(FLAGS_fused),
      .lora = lora_options(),
      .offload = offload_policy(),
      .team = {.stages = at_least(FLAGS_pipeline_parallel, 1),
               .schedule = one_of<PipelineSchedule>(
                   FLAGS_pipeline_schedule, {{"1f1b", PipelineSchedule::k1F1B},
                                             {"gpipe", PipelineSchedule::kGPipe},
                                             {"interleaved", PipelineSchedule::kInterleaved},
                                             {"zero_bubble", PipelineSchedule::kZeroBubble}}),
               .context = at_least(FLAGS_context_parallel, 1),
               .tensor = at_least(FLAGS_tensor_parallel, 1),
               .sequence_parallel = absl::GetFlag(FLAGS_sequence_parallel)},
      .expert_ranks = at_least(FLAGS_expert_parallel, 1),
  };
}

OptimizerOptions optimizer_options() {
  const OptimizerOptions options{
      .kind = one_of<OptimizerKind>(FLAGS_optimizer, {{"adamw", OptimizerKind::kAdamW},
                                                      {"sgd", OptimizerKind::kSgd},
                                                      {"muon", OptimizerKind::kMuon},
                                                      {"onebit_adam", OptimizerKind::kOneBitAdam}}),
      .lr = at_least(FLAGS_lr, 0),
      .min_lr = at_least(FLAGS_min_lr, 0),
      .schedule = one_of<ScheduleKind>(FLAGS_schedule, {{"constant", ScheduleKind::kConstant},
                                                        {"cosine", ScheduleKind::kCosine}}),
      .warmup_steps = at_least(FLAGS_warmup_steps, 0),
      .beta2 = fraction(FLAGS_beta2),
      .weight_decay = at_least(FLAGS_weight_decay, 0),
      .onebit_after = at_least(FLAGS_onebit_after, 1),
  };
  if ((options.kind == OptimizerKind::kOneBitAdam) != options.onebit_after.has_value())
    fail(
        "--optimizer=onebit_adam and --onebit_after need each other. About 15% of the steps is "
        "usual");
  return options;
}

lockstep::InitOptions world_options() {
  using lockstep::TransportKind;
  const absl::Duration timeout = absl::GetFlag(FLAGS_timeout);
  if (timeout < absl::Milliseconds(1) || timeout > kMaxTimeout) {
    fail("--timeout must be from 1ms to a year, not ", absl::FormatDuration(timeout));
  }
  return lockstep::InitOptions()
      .timeout(absl::ToChronoMilliseconds(timeout))
      .transport(one_of<TransportKind>(FLAGS_transport, {{"auto", TransportKind::kAuto},
                                                         {"shm", TransportKind::kSharedMemory},
                                                         {"gloo", TransportKind::kGloo},
                                                         {"nccl", TransportKind::kNccl}}));
}

CheckpointOptions checkpoint_options(const std::set<std::string>& given) {
  CheckpointOptions options = {
      .output = absl::GetFlag(FLAGS_output),
      .resume = absl::GetFlag(FLAGS_resume),
      .save_every = at_least(FLAGS_save_every, 0),
      .autosave_every = absl::ToChronoNanoseconds(absl::GetFlag(FLAGS_autosave_every)),
      .keep_last = at_least(FLAGS_keep_last, 1),
      .save_in_background = absl::GetFlag(FLAGS_save_in_background),
      .merge_lora = absl::GetFlag(FLAGS_merge_lora),
      .save_frozen = absl::GetFlag(FLAGS_save_frozen),
      .export_folder = absl::GetFlag(FLAGS_export),
      .export_precision = one_of<Precision>(
          FLAGS_export_precision,
          {{"bf16", Precision::kBf16}, {"fp16", Precision::kFp16}, {"fp32", Precision::kFp32}})};
  if (options.autosave_every.count() < 0) fail("--autosave_every cannot be negative");
  const bool is_wanted = absl::GetFlag(FLAGS_save);
  if (!is_wanted && !options.output.empty()) fail("--save=false contradicts --output");
  if (is_wanted && (!options.output.empty() || !is_mock(absl::GetFlag(FLAGS_data)))) {
    options.save = absl::GetFlag(FLAGS_steps) != 0 || options.merge_lora;
    return options;
  }
  for (const auto& [name, is_on] : {std::pair("save_every", options.save_every > 0),
                                    {"keep_last", options.keep_last.has_value()},
                                    {"save_in_background", options.save_in_background},
                                    {"merge_lora", options.merge_lora}}) {
    if (!is_on || !given.contains(name)) continue;
    fail("--", name, is_wanted ? " needs --output on mock data" : " contradicts --save=false");
  }
  return {.output = {},
          .resume = options.resume,
          .keep_last = {},
          .export_folder = options.export_folder,
          .export_precision = options.export_precision};
}

// Whether the run's value of a flag would be at odds with what the command line says.
bool is_superseded(const std::string& name, const std::set<std::string>& given) {
  if (name == "steps" || name == "epochs")
    return given.contains("steps") || given.contains("epochs");
  if (name == "replicas") return absl::GetFlag(FLAGS_strategy) == "ddp";
  if (name == "offload_optimizer_only")
    return given.contains("offload") && absl::GetFlag(FLAGS_offload) == "none";
  if (name == "eval_every")
    return given.contains("val_data") && absl::GetFlag(FLAGS_val_data).empty();
  return name == "merge_lora" && given.contains("steps") && absl::GetFlag(FLAGS_steps) == 0;
}

// Returns those that the command line has.
std::set<std::string> inherit(const RunFlags& inherited) {
  std::set<std::string> given;
  for (const auto& [name, updates] : run_flag_updates()) {
    if (updates > 1) given.insert(name);
  }
  for (const auto& [name, value] : inherited) {
    if (!run_flag_updates().contains(name) || given.contains(name) || is_superseded(name, given))
      continue;
    if (std::string error; !absl::FindCommandLineFlag(name)->ParseFrom(value, &error)) {
      fail("the resumed run's --", name, " cannot be read, so give it again: ", error);
    }
  }
  return given;
}

RunFlags run_flags() {
  RunFlags flags;
  for (const auto& [name, updates] : run_flag_updates()) {
    flags[name] = absl::FindCommandLineFlag(name)->CurrentValue();
  }
  return flags;
}

// A run that trains nothing needs no --data. Its few uses for a sample are served by other data.
std::vector<std::string> training_data(const std::set<std::string>& given) {
  std::vector<std::string> data = paths(FLAGS_data);
  std::vector<std::string> validation = paths(FLAGS_val_data);
  const bool exports = !absl::GetFlag(FLAGS_export).empty();
  const bool asks_to_train = (given.contains("data") && !data.empty()) || given.contains("steps") ||
                             given.contains("epochs") || !absl::GetFlag(FLAGS_output).empty();
  if (!asks_to_train && (exports || (data.empty() && !validation.empty())))
    absl::SetFlag(&FLAGS_steps, 0);
  if (absl::GetFlag(FLAGS_steps) != 0 || (given.contains("data") && !data.empty())) return data;
  if (!validation.empty()) return validation;
  return data.empty() || exports ? std::vector<std::string>{"mock"} : data;
}

void check_combinations(const TrainOptions& options) {
  if (options.data.empty())
    fail("there is no data: give --data=FILE, a folder or mock, or only to evaluate, --val_data");
  if (const int bits = options.token_bits; bits != 0 && bits != 16 && bits != 32 && bits != 64)
    fail("--token_bits must be 16, 32 or 64, not ", bits);
  if (options.eval_every > 0 && options.val_data.empty()) fail("--eval_every needs --val_data");
  const ModelOptions& model = options.model_options;
  if (model.strategy == lockstep::Strategy::kDdp && model.replicas > 1) {
    fail("--replicas needs a strategy that shards; with --strategy=ddp every rank is a replica");
  }

  const OptimizerOptions& optimizer = options.optimizer;
  if (optimizer.min_lr > optimizer.lr) {
    fail("--min_lr (", optimizer.min_lr, ") must not exceed --lr (", optimizer.lr, ")");
  }
  if (is_mock(options.data) && !options.steps) {
    if (options.epochs) fail("mock data has no end, so give --steps, not --epochs");
    if (optimizer.schedule == ScheduleKind::kCosine) {
      fail("mock data has no end, so --schedule=cosine needs --steps");
    }
  }
}

}  // namespace

StartOptions parse_flags(int argc, char** argv) {
  absl::SetProgramUsageMessage("Trains a Transformer, sharded over the ranks of a job.");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](std::string_view file) { return file == __FILE__; };
  absl::SetFlagsUsageConfig(usage);
  std::vector<std::string> words = expand_flag_files({argv, argv + argc});
  std::vector<char*> pointers;
  for (std::string& word : words) {
    // A script with CRLF line endings passes it on.
    if (word.ends_with('\r'))
      fail("argument '", word.substr(0, word.size() - 1),
           "' ends in a carriage return; is it from a script with CRLF line endings?");
    pointers.push_back(word.data());
  }
  const std::vector<char*> arguments =
      absl::ParseCommandLine(static_cast<int>(pointers.size()), pointers.data());
  if (arguments.size() > 1) {
    fail("unexpected argument '", arguments[1], "': write --flag=value, and commas between files");
  }
  StartOptions start{world_options(), absl::GetFlag(FLAGS_resume), absl::GetFlag(FLAGS_output)};
  // So that a mistake shows before the ranks have waited for each other.
  if (start.resume.empty()) read_options({});
  return start;
}

TrainOptions read_options(const RunFlags& inherited) {
  const std::set<std::string> given = inherit(inherited);
  TrainOptions options = {
      .model = absl::GetFlag(FLAGS_model),
      .adapter = absl::GetFlag(FLAGS_adapter),
      .dropout = fraction(FLAGS_dropout),
      .router_loss = at_least(FLAGS_router_loss, 0),
      .model_options = model_options(),
      .data = training_data(given),
      .val_data = paths(FLAGS_val_data),
      .dealing = {.deal = one_of<Deal>(FLAGS_deal,
                                       {{"samples", Deal::kSamples}, {"files", Deal::kFiles}}),
                  .shuffle = absl::GetFlag(FLAGS_shuffle),
                  .seed = absl::GetFlag(FLAGS_seed)},
      .token_bits = absl::GetFlag(FLAGS_token_bits),
      .seq_len = at_least(FLAGS_seq_len, 1),
      .pack = absl::GetFlag(FLAGS_pack),
      .batch_size = at_least(FLAGS_batch_size, 1),
      .accumulate = at_least(FLAGS_accumulate, 1),
      .steps = at_least(FLAGS_steps, 0),
      .epochs = at_least(FLAGS_epochs, 1),
      .optimizer = optimizer_options(),
      .clip = at_least(FLAGS_clip, 0),
      .checkpoints = checkpoint_options(given),
      .eval_every = at_least(FLAGS_eval_every, 0),
      .summary = absl::GetFlag(FLAGS_summary),
      .metrics = absl::GetFlag(FLAGS_metrics),
      .tensorboard = absl::GetFlag(FLAGS_tensorboard),
      .trace = absl::GetFlag(FLAGS_trace),
      .sample_tokens = at_least(FLAGS_sample_tokens, 0),
      .flags = run_flags(),
      .given = given,
  };
  check_combinations(options);
  return options;
}

}  // namespace transformer
