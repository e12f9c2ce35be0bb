#include "lockstep/examples/transformer/flags.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "lockstep/examples/transformer/data/loader.h"
#include "lockstep/tools/transformer/fail.h"

ABSL_FLAG(std::string, model, "tiny",
          "tiny, gpt2, gpt2-medium, gpt2-large, gpt2-xl, or a Hugging Face folder or config.json");
ABSL_FLAG(std::optional<double>, dropout, std::nullopt,
          "Replaces the model's dropout rates, which are 0 in the presets");
ABSL_FLAG(int, lora_rank, 0, "Freeze the weights and train adapters of this rank; 0 is off");

ABSL_FLAG(std::string, strategy, "zero3",
          "What is sharded: zero3, zero2, zero1, or ddp for nothing");
ABSL_FLAG(int, replicas, 1, "Copies of the model, each sharded over its own part of the ranks");
ABSL_FLAG(std::string, precision, "auto",
          "fp32, bf16 or fp16. auto is bf16 on GPUs that support it, and fp32 elsewhere");
ABSL_FLAG(bool, recompute, false, "Run each block again in backward, to save activation memory");
ABSL_FLAG(bool, fused, true, "Use Lockstep's fused operators; false runs libtorch's plain ones");
ABSL_FLAG(std::string, offload, "none",
          "Where shards, gradients and optimizer state live: none, cpu or nvme");
ABSL_FLAG(std::string, offload_dir, "", "A folder on a fast local disk, for --offload=nvme");
ABSL_FLAG(bool, offload_optimizer_only, false,
          "Offload optimizer state alone; with nvme, the rest stays in host memory");
ABSL_FLAG(int, offload_budget_mib, 256, "Each rank's host memory for moving data, with nvme");
ABSL_FLAG(int, io_block_kib, 1024, "With nvme; `lockstep io-bench` finds the best of these three");
ABSL_FLAG(int, io_queue_depth, 32, "Blocks in flight per thread");
ABSL_FLAG(int, io_parallelism, 1, "Threads that submit blocks");

ABSL_FLAG(std::vector<std::string>, data, {},
          "Text files, token files (.bin) and folders, separated by commas, or mock for endless "
          "random tokens");
ABSL_FLAG(std::vector<std::string>, val_data, {}, "The same, to evaluate on");
ABSL_FLAG(std::string, deal, "samples",
          "samples: ranks take turns at one order. files: file i goes to rank i mod N");
ABSL_FLAG(bool, shuffle, true, "Shuffle the samples anew in each epoch");
ABSL_FLAG(std::uint64_t, seed, 0, "Seeds the weights, the order of samples and dropout");
ABSL_FLAG(std::optional<int>, seq_len, std::nullopt,
          "Targets per sample. By default 128, or the model's positions if those are fewer");
ABSL_FLAG(int, batch_size, 8, "Samples per rank and micro-batch");
ABSL_FLAG(int, accumulate, 1, "Micro-batches per step");

ABSL_FLAG(std::optional<std::int64_t>, steps, std::nullopt, "Stop after this many steps");
ABSL_FLAG(std::optional<int>, epochs, std::nullopt,
          "Stop after this many passes over the data. Without this or --steps, after one");
ABSL_FLAG(std::string, optimizer, "adamw", "adamw, or sgd without momentum");
ABSL_FLAG(double, lr, 3e-4, "The learning rate after warm-up");
ABSL_FLAG(double, min_lr, 0, "Where the cosine schedule ends");
ABSL_FLAG(std::string, schedule, "constant", "constant or cosine");
ABSL_FLAG(std::int64_t, warmup_steps, 0, "Steps over which the learning rate rises to --lr");
ABSL_FLAG(double, beta2, 0.999, "AdamW's decay of the second moment");
ABSL_FLAG(double, weight_decay, 0, "Applies to matrices only");
ABSL_FLAG(double, clip, 1, "The limit on the gradient's L2 norm; 0 is off");

ABSL_FLAG(std::string, transport, "auto", "auto, shm, gloo or nccl");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(10), "The longest that a rank waits for another");

ABSL_FLAG(std::string, output, "", "The folder for checkpoints: step-N, and final at the end");
ABSL_FLAG(std::string, resume, "",
          "A checkpoint, or a folder from which to take the newest whole one");
ABSL_FLAG(std::int64_t, save_every, 0, "Steps between checkpoints; with 0, only at the end");
ABSL_FLAG(std::optional<int>, keep_last, std::nullopt, "Remove all but this many of the step-N");
ABSL_FLAG(bool, save_in_background, false, "Go on training while a copy in host memory is written");
ABSL_FLAG(bool, merge_lora, false, "Fold the adapters into the weights of the final checkpoint");

ABSL_FLAG(std::int64_t, eval_every, 0, "Steps between evaluations; with 0, only at the end");
ABSL_FLAG(bool, summary, false, "Print the units, and the bytes that rank 0 holds for each");
ABSL_FLAG(std::string, metrics, "", "A file to which rank 0 appends a JSON line per step");
ABSL_FLAG(std::string, tensorboard, "",
          "A folder in which rank 0 writes the same as an event file");
ABSL_FLAG(std::string, trace, "", "A file in which rank 0 writes a Chrome trace of all ranks");
ABSL_FLAG(int, sample_tokens, 200, "The length of the text that a byte model writes at the end");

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

ModelOptions model_options() {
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
                                                       {"fp16", Precision::kFp16}}),
      .recompute = absl::GetFlag(FLAGS_recompute),
      .fused = absl::GetFlag(FLAGS_fused),
      .lora_rank = at_least(FLAGS_lora_rank, 0),
      .offload = offload_policy(),
  };
}

OptimizerOptions optimizer_options() {
  return {
      .kind = one_of<OptimizerKind>(
          FLAGS_optimizer, {{"adamw", OptimizerKind::kAdamW}, {"sgd", OptimizerKind::kSgd}}),
      .lr = at_least(FLAGS_lr, 0),
      .min_lr = at_least(FLAGS_min_lr, 0),
      .schedule = one_of<ScheduleKind>(FLAGS_schedule, {{"constant", ScheduleKind::kConstant},
                                                        {"cosine", ScheduleKind::kCosine}}),
      .warmup_steps = at_least(FLAGS_warmup_steps, 0),
      .beta2 = fraction(FLAGS_beta2),
      .weight_decay = at_least(FLAGS_weight_decay, 0),
  };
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

CheckpointOptions checkpoint_options() {
  CheckpointOptions options = {.output = absl::GetFlag(FLAGS_output),
                               .resume = absl::GetFlag(FLAGS_resume),
                               .save_every = at_least(FLAGS_save_every, 0),
                               .keep_last = at_least(FLAGS_keep_last, 1),
                               .save_in_background = absl::GetFlag(FLAGS_save_in_background),
                               .merge_lora = absl::GetFlag(FLAGS_merge_lora)};
  if (options.output.empty() && (options.save_every > 0 || options.keep_last ||
                                 options.save_in_background || options.merge_lora)) {
    fail("--save_every, --keep_last, --save_in_background and --merge_lora need --output");
  }
  return options;
}

void check_combinations(const TrainOptions& options) {
  if (options.data.empty()) fail("there is no data: give --data=FILE, a folder or mock");
  if (options.eval_every > 0 && options.val_data.empty()) fail("--eval_every needs --val_data");
  const ModelOptions& model = options.model_options;
  if (model.strategy == lockstep::Strategy::kDdp && model.replicas > 1) {
    fail("--replicas needs a strategy that shards; with --strategy=ddp every rank is a replica");
  }
  if (options.checkpoints.merge_lora && model.lora_rank == 0)
    fail("--merge_lora needs --lora_rank");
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

TrainOptions parse_flags(int argc, char** argv) {
  absl::SetProgramUsageMessage("Trains a Transformer, sharded over the ranks of a job.");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](std::string_view file) { return file == __FILE__; };
  absl::SetFlagsUsageConfig(usage);
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  if (arguments.size() > 1) {
    fail("unexpected argument '", arguments[1], "': write --flag=value, and commas between files");
  }

  TrainOptions options = {
      .model = absl::GetFlag(FLAGS_model),
      .dropout = fraction(FLAGS_dropout),
      .model_options = model_options(),
      .data = paths(FLAGS_data),
      .val_data = paths(FLAGS_val_data),
      .dealing = {.deal = one_of<Deal>(FLAGS_deal,
                                       {{"samples", Deal::kSamples}, {"files", Deal::kFiles}}),
                  .shuffle = absl::GetFlag(FLAGS_shuffle),
                  .seed = absl::GetFlag(FLAGS_seed)},
      .seq_len = at_least(FLAGS_seq_len, 1),
      .batch_size = at_least(FLAGS_batch_size, 1),
      .accumulate = at_least(FLAGS_accumulate, 1),
      .steps = at_least(FLAGS_steps, 0),
      .epochs = at_least(FLAGS_epochs, 1),
      .optimizer = optimizer_options(),
      .clip = at_least(FLAGS_clip, 0),
      .world = world_options(),
      .checkpoints = checkpoint_options(),
      .eval_every = at_least(FLAGS_eval_every, 0),
      .summary = absl::GetFlag(FLAGS_summary),
      .metrics = absl::GetFlag(FLAGS_metrics),
      .tensorboard = absl::GetFlag(FLAGS_tensorboard),
      .trace = absl::GetFlag(FLAGS_trace),
      .sample_tokens = at_least(FLAGS_sample_tokens, 0),
  };
  check_combinations(options);
  return options;
}

}  // namespace transformer
