#include <algorithm>
#include <filesystem>
#include <iostream>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "lockstep/tools/cli/commands.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/quoting.h"

namespace lockstep::internal::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHelp =
    R"(Usage: lockstep sbatch --nodes=N --nproc=N [FLAG...] -- PROGRAM [ARGUMENT...] >job.sh

Prints a Slurm job script that runs `lockstep run` once on each node, in the
current folder. That folder, this command and PROGRAM must be on storage that
the nodes share. The ranks get SIGTERM before the time limit, so that they can
save a checkpoint.
)";

struct Script {
  int nodes = 0;
  int nproc = 0;
  int gpus = -1;
  int cpus = 0;
  int max_restarts = 0;
  absl::Duration time = absl::Hours(4);
  absl::Duration save_before = absl::Minutes(5);
  std::string name = "lockstep";
  std::string partition;
  std::string account;
  std::string log_dir = "logs";
  std::vector<std::string> options;
};

// sbatch reads its own lines. It expands nothing there, but takes quotes and backslashes.
std::string directive(std::string_view option, const std::string& value) {
  if (std::ranges::any_of(value, absl::ascii_iscntrl)) {
    throw CommandError(absl::StrCat("a value for Slurm's ", option,
                                    " cannot hold a line break or control character"),
                       CommandError::kBadUsage);
  }
  const bool is_plain = shell_word(value) == value;
  const std::string quoted =
      absl::StrCat("\"", absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
  return absl::StrCat("#SBATCH ", option, value.empty() ? "" : "=",
                      value.empty() || is_plain ? value : quoted, "\n");
}

std::string directives(const Script& script, const fs::path& logs) {
  const auto minutes = absl::ToInt64Minutes(absl::Ceil(script.time, absl::Minutes(1)));
  // In a file's pattern, a backslash turns off all replacement, and is itself dropped.
  if (logs.native().find('\\') != std::string::npos)
    throw CommandError("Slurm cannot write logs to a path with a backslash");
  std::string text = absl::StrCat(
      directive("--job-name", script.name), directive("--nodes", absl::StrCat(script.nodes)),
      directive("--ntasks-per-node", "1"), directive("--time", absl::StrCat(minutes)),
      directive("--signal", absl::StrCat("TERM@", absl::ToInt64Seconds(script.save_before))),
      directive("--output", absl::StrReplaceAll(logs.native(), {{"%", "%%"}}) + "/%j.out"),
      directive("--open-mode", "append"));
  if (script.gpus > 0) text += directive("--gpus-per-node", absl::StrCat(script.gpus));
  text += script.cpus > 0 ? directive("--cpus-per-task", absl::StrCat(script.cpus))
                          : directive("--exclusive", "") + directive("--mem", "0");
  if (!script.partition.empty()) text += directive("--partition", script.partition);
  if (!script.account.empty()) text += directive("--account", script.account);
  for (const std::string& option : script.options) {
    const std::size_t equals = std::min(option.find('='), option.size());
    const std::string name = option.substr(0, equals);
    if (!name.starts_with("--") || shell_word(name) != name) {
      throw CommandError(
          absl::StrCat("--sbatch needs --OPTION or --OPTION=VALUE, not '", option, "'"),
          CommandError::kBadUsage);
    }
    text += directive(name, option.substr(std::min(equals + 1, option.size())));
  }
  return text;
}

}  // namespace

int sbatch_command(Arguments arguments) {
  constexpr int kMost = 1024;
  Script script;
  Flags flags("sbatch", kHelp);
  flags.add_integer("--nodes", "How many nodes", 1, kMost, script.nodes);
  flags.add_integer("--nproc", "Ranks on each", 1, kMost, script.nproc);
  flags.add_integer("--gpus", "GPUs on each (default: one per rank)", 0, kMost, script.gpus);
  flags.add_integer("--cpus", "Cores on each (default: the whole node, and its memory)", 1, 1 << 16,
                    script.cpus);
  flags.add_duration("--time", "The time limit (default: 4h)", script.time);
  flags.add_duration("--save_before", "How long before it to ask for a checkpoint (default: 5m)",
                     script.save_before);
  flags.add_integer("--max_restarts", "As for `lockstep run`", 0, 1 << 20, script.max_restarts);
  flags.add_text("--name", "TEXT", "The job's name", script.name);
  flags.add_text("--partition", "NAME", "As for sbatch", script.partition);
  flags.add_text("--account", "NAME", "As for sbatch", script.account);
  flags.add_text("--log_dir", "FOLDER", "Gets JOB.out and JOB/rank-N.log (default: logs)",
                 script.log_dir);
  flags.add_list("--sbatch", "OPTION", "Any other of sbatch's, such as --sbatch=--qos=high",
                 script.options);

  const std::optional<Arguments> command = flags.parse(arguments);
  if (!command) return 0;
  if (script.nodes == 0 || script.nproc == 0)
    throw flags.usage_error("--nodes and --nproc must come before the program");
  if (command->empty()) throw flags.usage_error("there is no program to run");
  if (script.save_before < absl::Seconds(1) || script.save_before > absl::Seconds(65535) ||
      script.save_before >= script.time || script.time > absl::Hours(24 * 365)) {
    throw flags.usage_error(
        "--save_before must be from 1s to 18h and less than --time, which must be at most a year");
  }
  if (script.gpus < 0) script.gpus = script.nproc;
  const fs::path logs = fs::absolute(script.log_dir);
  const std::string header = directives(script, logs);
  // Slurm would fail the job without a word.
  std::error_code error;
  fs::create_directories(logs, error);
  if (error)
    throw CommandError(
        absl::StrCat("cannot make the folder '", logs.string(), "': ", error.message()));

  std::cout << absl::StrCat(
      "#!/bin/bash\n", header, "\nset -eu\ncd ", shell_word(fs::current_path().native()),
      "\n# With 1, communication could not overlap compute.\nunset CUDA_DEVICE_MAX_CONNECTIONS\n\n"
      "# Only processes that know this get into the job.\n"
      "LOCKSTEP_SECRET=$(head -c 24 /dev/urandom | base64)\nexport LOCKSTEP_SECRET\n\n"
      "# A failure on one node ends the ranks on all, so srun need not.\n"
      "exec srun --export=ALL --kill-on-bad-exit=0 --wait=0 ",
      script.cpus > 0 ? absl::StrCat("--cpus-per-task=", script.cpus) : "--whole", " \\\n  ",
      shell_word(own_path()), " run --nnodes=\"$SLURM_JOB_NUM_NODES\" --nproc=", script.nproc,
      " --max_restarts=", script.max_restarts,
      " \\\n  --kill_after=", absl::FormatDuration(script.save_before),
      " --log_dir=", shell_word(logs.native()), "/\"$SLURM_JOB_ID\" -- \\\n  ",
      shell_words(*command), "\n");
  return 0;
}

}  // namespace lockstep::internal::cli
