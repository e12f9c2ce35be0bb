
#include <algorithm>
#include <array>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/collectives/control/message.h"
#include "lockstep/tools/cli/commands.h"

namespace lockstep::internal::cli {
namespace {

constexpr std::array kCommands = {
    Command{"run", "Start a program's ranks on this host", run_command},
    Command{"io-bench", "Find the I/O options that suit a disk", io_bench_command},
    Command{"plan", "Recommend a recipe for a model and some GPUs", plan_command},
    Command{"sbatch", "Write a Slurm job script", sbatch_command},
    Command{"k8s", "Write a Kubeflow PyTorchJob or MPIJob", k8s_command},
    Command{"doctor", "Check this host, or under a launcher the whole job", doctor_command},
    Command{"logs", "Find the first real error in a job's logs", logs_command},
};

std::string usage() {
  std::string text = "Usage: lockstep COMMAND [ARGUMENT...]\n\nCommands:\n";
  for (const Command& command : kCommands) {
    absl::StrAppendFormat(&text, "  %-10s%s\n", command.name, command.summary);
  }
  return text + "\n'lockstep COMMAND --help' describes a command.\n";
}

int dispatch(Arguments arguments) {
  if (arguments.empty()) {
    std::cerr << usage();
    return CommandError::kBadUsage;
  }
  const std::string& name = arguments.front();
  if (name == "help" || name == "--help" || name == "-h") {
    std::cout << usage();
    return 0;
  }
  const auto* command = std::ranges::find(kCommands, name, &Command::name);
  if (command == kCommands.end()) {
    throw CommandError(absl::StrCat("unknown command '", name, "'; see 'lockstep --help'"),
                       CommandError::kBadUsage);
  }
  return command->run(arguments.subspan(1));
}

}  // namespace
}  // namespace lockstep::internal::cli

int main(int argc, char** argv) {
  namespace cli = lockstep::internal::cli;
  try {
    return cli::dispatch(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    std::cerr << absl::StrCat("lockstep: ", lockstep::internal::message_of(error), "\n");
    const auto* command_error = dynamic_cast<const cli::CommandError*>(&error);
    return command_error != nullptr ? command_error->exit_code() : 1;
  }
}
