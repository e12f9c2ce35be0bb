#include <algorithm>
#include <array>
#include <bit>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/tools/cli/commands.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/plan/explanation.h"
#include "lockstep/tools/cli/plan/gpus.h"
#include "lockstep/tools/cli/plan/recipe_file.h"
#include "lockstep/tools/cli/quoting.h"

namespace lockstep::internal::cli {
namespace {

constexpr const char* kHelp = R"(Usage: lockstep plan --model=MODEL --gpus=N --gpu=KIND [FLAG...]
       lockstep plan --model=MODEL --cpu_ranks=N --memory=SIZE [FLAG...]

Predicts the step time and memory of every layout, and shows the best three. It
writes the first one's flags to a file, and prints the commands that try and run
them. Give any of the layout's flags to settle it, or all to have yours checked.
)";

constexpr double kGib = 1 << 30;
constexpr int kMostRanks = 1 << 14;
constexpr int kGpusPerNode = 8;
// One core of a server, and 10 Gbit/s.
constexpr int kCpuGigaflops = 80;
constexpr double kCpuMemoryBandwidth = 15e9;
constexpr double kCpuNetwork = 1.25e9;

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
  int gigaflops = 0;
  Hardware hardware;
  // By knob. Empty or 0 unless it was given.
  std::array<std::string, kKnobCount> names;
  std::array<int, kKnobCount> numbers{};
};

Flags flags_for(Request& request) {
  std::vector<std::string> kinds;
  for (const Gpu& gpu : kGpus) kinds.emplace_back(gpu.name);
  Flags flags("plan", kHelp);
  flags.add_text("--model", "MODEL",
                 "A name such as llama3-8b, a config.json or a Hugging Face folder", request.model);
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
  flags.add_integer("--gflops", "A GPU's peak in bf16, or a CPU rank's in fp32", 1, 1 << 30,
                    request.gigaflops);
  flags.add_bytes("--memory_bandwidth", "Of each rank, per second",
                  request.hardware.memory_bandwidth);
  flags.add_bytes("--network", "What each node can send to the others, per second",
                  request.hardware.network);
  for (int index = 0; index < kKnobCount; ++index) {
    const auto knob = static_cast<Knob>(index);
    const std::string flag(flag_of(knob));
    if (const std::vector<std::string> names = names_of(knob); !names.empty()) {
      flags.add_choice(flag, names, "The trainer's", request.names.at(knob));
    } else {
      flags.add_integer(flag, "The trainer's", 1, kMostRanks, request.numbers.at(knob));
    }
  }
  flags.add_choice("--precision", {"fp32", "bf16", "fp8"}, "By default bf16 on GPUs, else fp32",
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
  // One that is not named is taken to be as quick as an A100.
  const Gpu& gpu =
      *std::ranges::find(kGpus, request.gpu.empty() ? "a100" : request.gpu, &Gpu::name);
  if (hardware.memory == 0) hardware.memory = gpu.gib * kGib;
  if (hardware.ranks_per_node == 0) hardware.ranks_per_node = hardware.on_gpu ? kGpusPerNode : 1024;
  hardware.ranks_per_node = std::min(hardware.ranks_per_node, hardware.ranks);
  if (hardware.ranks % hardware.ranks_per_node != 0) {
    throw flags.usage_error(absl::StrCat(hardware.ranks, " ranks do not fill nodes of ",
                                         hardware.ranks_per_node, "; give --per_node"));
  }
  if (hardware.host_memory == 0)
    hardware.host_memory = 2 * hardware.memory * hardware.ranks_per_node;
  hardware.flops = hardware.on_gpu ? gpu.teraflops * 1e12 : kCpuGigaflops * 1e9;
  if (request.gigaflops > 0) hardware.flops = request.gigaflops * 1e9;
  if (hardware.memory_bandwidth == 0)
    hardware.memory_bandwidth = hardware.on_gpu ? gpu.memory_gb_per_s * 1e9 : kCpuMemoryBandwidth;
  if (hardware.network == 0)
    hardware.network =
        hardware.on_gpu ? gpu.network_gb_per_s * 1e9 * hardware.ranks_per_node : kCpuNetwork;
  hardware.neighbour_bandwidth = gpu.neighbour_gb_per_s * 1e9;
  if (request.precision == "fp8" && !request.gpu.empty() && !gpu.has_fp8)
    throw flags.usage_error(absl::StrCat("an ", gpu.name, " has no FP8"));
  return hardware;
}

Given given_in(const Request& request, const Flags& flags) {
  Given given;
  for (int knob = 0; knob < kKnobCount; ++knob) {
    const std::vector<std::string> names = names_of(static_cast<Knob>(knob));
    const auto name = std::ranges::find(names, request.names.at(knob));
    if (name != names.end()) given.at(knob) = static_cast<int>(name - names.begin());
    if (request.numbers.at(knob) > 0) given.at(knob) = request.numbers.at(knob);
  }
  if (request.names[kOffload] == "nvme" && request.offload_dir.empty())
    throw flags.usage_error("--offload=nvme needs --offload_dir");
  return given;
}

Work work_of(const Request& request, const Goal& goal, const Hardware& hardware,
             std::int64_t positions) {
  Work work{
      .seq_len = request.seq_len > 0 ? request.seq_len : std::min<std::int64_t>(1024, positions),
      .samples_per_step = request.samples};
  if (request.precision == "bf16" || (request.precision.empty() && hardware.on_gpu))
    work.precision = Precision::kBf16;
  if (request.precision == "fp8") work.precision = Precision::kFp8;
  if (request.samples == 0) {
    // A power of two for each rank, so that many micro-batch sizes divide it.
    const auto share =
        static_cast<std::uint64_t>(goal.tokens_per_step / work.seq_len / hardware.ranks);
    work.samples_per_step = hardware.ranks * static_cast<std::int64_t>(
                                                 std::bit_floor(std::max<std::uint64_t>(share, 1)));
  }
  return work;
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

void write_flags(const Request& request, const std::vector<Choice>& choices, bool uses_disk) {
  std::string text = transformer::is_preset(request.model)
                         ? absl::StrCat("--model=", request.model, "\n")
                         : path_flag("--model", request.model);
  if (uses_disk) text += path_flag("--offload_dir", request.offload_dir);
  for (const Choice& choice : choices) absl::StrAppend(&text, choice.flag, "\n");
  write_recipe(request.output, text);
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
  Question question{ModelSize(config, lora_rank), hardware,
                    work_of(request, goal, hardware, config.positions()), given_in(request, flags)};
  Answer answer = search(question);
  if (std::int64_t& samples = question.work.samples_per_step;
      question.given == Given() && samples % hardware.ranks != 0 &&
      (!answer.fits() || !answer.best.front().broken_rules.empty())) {
    samples += hardware.ranks - (samples % hardware.ranks);
    answer = search(question);
  }
  if (answer.best.empty()) throw flags.usage_error(answer.obstacle);

  std::cout << absl::StrFormat("%s: %.1fM parameters, %.1fM of them trained, on %d %s\n\n",
                               request.model, question.model.parameters() / 1e6,
                               question.model.trainable() / 1e6, hardware.ranks,
                               hardware.on_gpu ? "× GPU" : "× CPU rank");
  const Plan& plan = answer.best.front();
  if (!plan.fits) {
    if (question.given != Given()) std::cout << describe(answer.best, hardware) << '\n';
    std::cout << describe_remedies(config, question, plan);
    return 1;
  }
  std::vector<Choice> choices = choices_of(question, answer);
  std::ranges::move(choices_for(goal, lora_rank, question.work.seq_len),
                    std::back_inserter(choices));
  write_flags(request, choices, plan.recipe.offload == Offload::kNvme);
  std::cout << describe(answer.best, hardware) << '\n'
            << describe(choices) << '\n'
            << describe_memory(plan, hardware) << '\n'
            << commands(request, hardware);
  if (goal.name != "pretrain" && !config.folder) {
    std::cout << "That starts from fresh weights. To fine-tune, add --model=FOLDER.\n";
  }
  return 0;
}

}  // namespace lockstep::internal::cli
