#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/tools/cli/commands.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/plan/explanation.h"
#include "lockstep/tools/cli/plan/gpus.h"
#include "lockstep/tools/cli/quoting.h"

namespace lockstep::internal::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHelp = R"(Usage: lockstep plan --model=MODEL --gpus=N --gpu=KIND [FLAG...]
       lockstep plan --model=MODEL --cpu_ranks=N --memory=SIZE [FLAG...]

Recommends the trainer's flags, says why, and estimates each rank's memory. It
writes the flags to a file, and prints the commands that try and run them.
)";

constexpr double kGib = 1 << 30;
constexpr int kMostRanks = 1 << 14;
constexpr int kGpusPerNode = 8;
constexpr int kLongestPlan = 1 << 16;

// Common starting points. They are no substitute for tuning.
struct Goal {
  std::string_view name;
  std::int64_t tokens_per_step;
  const char* lr;
  int warmup_steps;
  const char* weight_decay;
  int lora_rank;
};
constexpr auto kGoals = std::to_array<Goal>({{"pretrain", 1 << 19, "3e-4", 1000, "0.1", 0},
                                             {"sft", 1 << 16, "2e-5", 20, "0", 0},
                                             {"lora", 1 << 15, "2e-4", 20, "0", 16}});

struct Request {
  std::string model;
  std::string gpu;
  std::string goal = "pretrain";
  std::string precision;
  std::string offload_dir;
  std::string output = "recipe.flags";
  int gpus = 0;
  int cpu_ranks = 0;
  int seq_len = 0;
  int samples = 0;
  Hardware hardware;
};

Flags flags_for(Request& request) {
  std::vector<std::string> kinds;
  for (const Gpu& gpu : kGpus) kinds.emplace_back(gpu.name);
  Flags flags("plan", kHelp);
  flags.add_text("--model", "MODEL", "A preset, a config.json or a Hugging Face folder",
                 request.model);
  flags.add_choice("--goal", {"pretrain", "sft", "lora"}, "The first is the default", request.goal);
  flags.add_integer("--seq_len", "Tokens per sample (default: 1024, or what the model allows)", 1,
                    1 << 24, request.seq_len);
  flags.add_integer("--samples_per_step", "Over all ranks (default: by the goal)", 1, 1 << 24,
                    request.samples);
  flags.add_integer("--gpus", "How many in all", 1, kMostRanks, request.gpus);
  flags.add_choice("--gpu", kinds, "Their kind", request.gpu);
  flags.add_integer("--cpu_ranks", "How many ranks, without GPUs", 1, kMostRanks,
                    request.cpu_ranks);
  flags.add_bytes("--memory", "Of each GPU, or for each CPU rank", request.hardware.memory);
  flags.add_integer("--per_node", "Ranks on each node (default: up to 8 GPUs, or all CPU ranks)", 1,
                    1024, request.hardware.ranks_per_node);
  flags.add_bytes("--host_memory", "Of each GPU node (default: twice its GPUs')",
                  request.hardware.host_memory);
  flags.add_text("--offload_dir", "FOLDER", "On a fast local disk, which allows NVMe offload",
                 request.offload_dir);
  flags.add_choice("--precision", {"fp32", "bf16"}, "By default bf16 on GPUs, else fp32",
                   request.precision);
  flags.add_text("--output", "FILE", "For the flags (default: recipe.flags)", request.output);
  return flags;
}

Hardware hardware_of(const Request& request, const Flags& flags) {
  Hardware hardware = request.hardware;
  hardware.on_gpu = request.gpus > 0 || !request.gpu.empty();
  hardware.ranks = std::max({request.gpus, request.cpu_ranks, 1});
  hardware.has_disk = !request.offload_dir.empty();
  if (hardware.on_gpu && request.cpu_ranks > 0)
    throw flags.usage_error("give GPUs or --cpu_ranks, not both");
  if (hardware.memory == 0 && request.gpu.empty())
    throw flags.usage_error("give --gpu or --memory");
  if (hardware.memory == 0)
    hardware.memory = std::ranges::find(kGpus, request.gpu, &Gpu::name)->gib * kGib;
  if (hardware.ranks_per_node == 0) hardware.ranks_per_node = hardware.on_gpu ? kGpusPerNode : 1024;
  hardware.ranks_per_node = std::min(hardware.ranks_per_node, hardware.ranks);
  if (hardware.ranks % hardware.ranks_per_node != 0) {
    throw flags.usage_error(absl::StrCat(hardware.ranks, " ranks do not fill nodes of ",
                                         hardware.ranks_per_node, "; give --per_node"));
  }
  if (hardware.host_memory == 0)
    hardware.host_memory = 2 * hardware.memory * hardware.ranks_per_node;
  return hardware;
}

std::vector<Choice> choices_for(const Goal& goal, std::int64_t lora_rank, std::int64_t seq_len) {
  const std::string usual = absl::StrCat("a common start for the goal ", goal.name);
  std::vector<Choice> choices = {{absl::StrCat("--seq_len=", seq_len), true, "tokens per sample"},
                                 {absl::StrCat("--lr=", goal.lr), true, usual},
                                 {"--schedule=cosine", true, usual},
                                 {absl::StrCat("--warmup_steps=", goal.warmup_steps), true, usual},
                                 {absl::StrCat("--weight_decay=", goal.weight_decay), true, usual}};
  if (lora_rank > 0) choices.push_back({absl::StrCat("--lora_rank=", lora_rank), true, usual});
  return choices;
}

// A flag file has a flag per line, and no quoting.
std::string path_flag(std::string_view name, const std::string& path) {
  const std::string whole = fs::absolute(path);
  if (whole.find_first_of("\r\n") != std::string::npos)
    throw CommandError(absl::StrCat("a flag file cannot hold the line break in ", name));
  return absl::StrCat(name, "=", whole, "\n");
}

std::string heading_for(std::string_view flags) {
  return absl::StrFormat("# Written by lockstep plan, which replaces it only if unedited. (%08x)",
                         static_cast<std::uint32_t>(absl::ComputeCrc32c(flags)));
}

bool is_unedited_plan(const std::string& path) {
  std::ifstream file(path);
  std::string heading;
  std::string flags(kLongestPlan, '\0');
  std::getline(file, heading);
  flags.resize(file.read(flags.data(), kLongestPlan).gcount());
  return heading == heading_for(flags);
}

void write_flags(const Request& request, const std::vector<Choice>& choices, bool uses_disk) {
  std::string text = transformer::is_preset(request.model)
                         ? absl::StrCat("--model=", request.model, "\n")
                         : path_flag("--model", request.model);
  if (uses_disk) text += path_flag("--offload_dir", request.offload_dir);
  for (const Choice& choice : choices) absl::StrAppend(&text, choice.flag, "\n");
  if (std::error_code error; fs::is_regular_file(request.output, error) &&
                             fs::file_size(request.output, error) > 0 &&
                             !is_unedited_plan(request.output)) {
    throw CommandError(absl::StrCat("'", request.output,
                                    "' is not an earlier plan, or has been edited; remove it, or "
                                    "give another --output"));
  }
  if (!(std::ofstream(request.output) << heading_for(text) << '\n' << text << std::flush)) {
    throw CommandError(absl::StrCat("cannot write '", request.output, "': ", std::strerror(errno)));
  }
}

std::string commands(const Request& request, const Hardware& hardware) {
  const int nodes = hardware.ranks / hardware.ranks_per_node;
  const std::string start =
      nodes == 1 ? "run"
                 : absl::StrCat("sbatch --nodes=", nodes, hardware.on_gpu ? "" : " --gpus=0");
  const std::string launch =
      absl::StrCat("  lockstep ", start, " --nproc=", hardware.ranks_per_node, " -- train ",
                   shell_word("--flagfile=" + request.output));
  const char* submit = nodes == 1 ? "\n" : " | sbatch\n";
  return absl::StrCat(
      "Wrote ", request.output,
      ". `train` stands for the path of //examples/transformer:train.\n"
      "A smoke test, whose mock data shows memory and speed but nothing of convergence:\n",
      launch, " --data=mock --steps=2 --accumulate=1", submit, "The run:\n", launch,
      " --data=DATA --output=run --resume=run --save_every=500", submit);
}

}  // namespace

int plan_command(Arguments arguments) {
  Request request;
  const Flags flags = flags_for(request);
  const std::optional<Arguments> rest = flags.parse(arguments);
  if (!rest) return 0;
  if (!rest->empty() || request.model.empty())
    throw flags.usage_error("give --model, and nothing but flags");
  // Abseil would take it for two files.
  if (request.output.find(',') != std::string::npos)
    throw flags.usage_error("--output cannot have a comma");
  const Hardware hardware = hardware_of(request, flags);
  const transformer::ModelConfig config = transformer::find_model_config(request.model);
  if (request.seq_len > config.positions()) {
    throw flags.usage_error(
        absl::StrCat("--seq_len must not exceed the model's ", config.positions(), " positions"));
  }
  const Goal& goal = *std::ranges::find(kGoals, request.goal, &Goal::name);
  const std::int64_t lora_rank = std::min<std::int64_t>(goal.lora_rank, config.width());
  Work work{.seq_len = request.seq_len > 0 ? request.seq_len
                                           : std::min<std::int64_t>(1024, config.positions()),
            .in_bf16 = request.precision.empty() ? hardware.on_gpu : request.precision == "bf16"};
  work.samples_per_step = request.samples;
  if (request.samples == 0) {
    // A power of two for each rank, so that many micro-batch sizes divide it.
    const auto share =
        static_cast<std::uint64_t>(goal.tokens_per_step / work.seq_len / hardware.ranks);
    work.samples_per_step = hardware.ranks * static_cast<std::int64_t>(
                                                 std::bit_floor(std::max<std::uint64_t>(share, 1)));
  }

  const ModelSize model(config, lora_rank);
  std::cout << absl::StrFormat("%s: %.1fM parameters, %.1fM of them trained, on %d %s\n\n",
                               request.model, model.parameters() / 1e6, model.trainable() / 1e6,
                               hardware.ranks, hardware.on_gpu ? "× GPU" : "× CPU rank");
  const std::optional<Plan> plan = choose_plan(model, hardware, work);
  if (!plan) {
    std::cout << describe_remedies(config, lora_rank, hardware, work);
    return 1;
  }
  std::vector<Choice> choices = choices_of(*plan, model, hardware);
  std::ranges::move(choices_for(goal, lora_rank, work.seq_len), std::back_inserter(choices));
  write_flags(request, choices, plan->recipe.offload == Offload::kNvme);
  std::cout << describe(choices) << '\n'
            << describe(*plan, hardware) << '\n'
            << commands(request, hardware);
  if (goal.name != "pretrain" && !config.folder) {
    std::cout << "That starts from fresh weights. To fine-tune, add --model=FOLDER.\n";
  }
  return 0;
}

}  // namespace lockstep::internal::cli
