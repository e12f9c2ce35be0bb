#include "lockstep/tools/cli/commands.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/launch/outer_job.h"
#include "lockstep/collectives/launch/secret.h"
#include "lockstep/tools/cli/cores.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/posix.h"
#include "lockstep/tools/cli/run/launch.h"

namespace lockstep::internal::cli {
namespace {

constexpr int kMostRanks = 1024;
constexpr int kDefaultPort = 29500;
constexpr const char* kHelp = R"(Usage: lockstep run --nproc=N [FLAG...] -- PROGRAM [ARGUMENT...]

Starts N copies of PROGRAM on this host, with RANK, LOCAL_RANK, WORLD_SIZE,
LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT set. Unless they are set already,
OMP_NUM_THREADS shares the cores out and THP_MEM_ALLOC_ENABLE is 1.

For several hosts, run it on each with the same --nproc and --nnodes. Under Slurm
or Kubeflow it finds --nnodes, the node's rank and the master by itself. There,
--nnodes=1 gives each task a world of its own.

Only ranks that know the job's secret get in. It is LOCKSTEP_SECRET, or what the
file LOCKSTEP_SECRET_FILE holds. Without either, it is random on one host. Several
hosts use ~/.config/lockstep/secret, which they must share or have copies of.

Each line of output is labelled with its rank. LOCKSTEP_TERMINAL=1 tells the ranks
that it goes to a terminal. Piped input goes to rank 0. Signals are passed on.
When a rank fails, the others are stopped, and its exit code becomes the job's.
After SIGTERM it is 143, so that no scheduler takes the job for done.
)";

// Returns `port` if rank 0 will be able to listen there, or any such port for 0.
int free_port(int port) {
  const FileDescriptor probe(checked(socket(AF_INET, SOCK_STREAM, 0), "create a socket"));
  if (port != 0) {
    const int yes = 1;  // Connections that linger from the last run are no obstacle.
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  }
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const std::string action =
      port != 0 ? absl::StrCat("use --master_port=", port) : "find a free port on 127.0.0.1";
  checked(bind(probe.get(), generic, size), action);
  checked(getsockname(probe.get(), generic, &size), action);
  return ntohs(address.sin_port);
}

struct Job {
  int nproc = 0;
  int nnodes = 0;
  int node_rank = -1;
  std::string master_addr;
  int master_port = 0;
  bool is_independent = false;  // Of the other tasks of a larger job.
};

// Fills in what a scheduler has said. Under Slurm, the ranks find the master by themselves.
void complete(Job& job, const Flags& flags) {
  job.is_independent = job.nnodes == 1;
  if (job.nnodes == 0) {
    const std::optional<OuterJob> outer = find_outer_job();
    if (outer && (!outer->are_nodes || outer->tasks > kMostRanks)) {
      throw flags.usage_error(absl::StrCat(outer->sign,
                                           " says that this is one task of several: give --nnodes, "
                                           "which is 1 if they are meant to be independent"));
    }
    job.nnodes = outer ? outer->tasks : 1;
  }
  if (job.nnodes == 1) {
    if (job.node_rank > 0) throw flags.usage_error("--node_rank needs --nnodes");
    job.node_rank = 0;
    return;
  }
  for (const char* name : {"PET_NODE_RANK", "SLURM_NODEID"}) {
    if (int rank = 0; job.node_rank < 0 && absl::SimpleAtoi(variable(name), &rank))
      job.node_rank = rank;
  }
  if (job.node_rank < 0 || job.node_rank >= job.nnodes) {
    throw flags.usage_error(
        absl::StrCat("--nnodes=", job.nnodes, " needs a --node_rank from 0 to ", job.nnodes - 1));
  }
  // The ranks read these.
  const bool under_slurm = !variable("SLURM_STEP_NODELIST").empty();
  const auto is_set = [](const std::string& name) {
    return !variable(name.c_str()).empty() || !variable(("PET_" + name).c_str()).empty();
  };
  if (job.master_addr.empty() && !is_set("MASTER_ADDR") && !under_slurm) {
    throw flags.usage_error("--nnodes needs --master_addr, the host of --node_rank=0");
  }
  if (job.master_port == 0 && !is_set("MASTER_PORT") && !under_slurm)
    job.master_port = kDefaultPort;
}

void provide_secret(const Job& job, EnvironmentChanges& environment) {
  if (!variable(kSecretVariable).empty() || !variable(kSecretFileVariable).empty()) return;
  if (job.nnodes == 1) {
    environment[kSecretVariable] = random_token();
    return;
  }
  if (variable("HOME").empty()) {
    throw CommandError(absl::StrCat("several hosts need a secret, and there is no HOME to keep ",
                                    "one in: set ", kSecretVariable, " on all of them"));
  }
  environment[kSecretFileVariable] = variable("HOME") + "/.config/lockstep/secret";
}

std::vector<EnvironmentChanges> rank_environments(const Job& job, int attempt) {
  const int ranks = job.nproc;
  EnvironmentChanges shared = {{"WORLD_SIZE", absl::StrCat(ranks * job.nnodes)},
                               {"LOCAL_WORLD_SIZE", absl::StrCat(ranks)},
                               {"LOCKSTEP_RESTART_COUNT", absl::StrCat(attempt)},
                               {"LOCKSTEP_TERMINAL", std::nullopt}};
  // Left over from a torchrun further out, they would have the ranks look for its port.
  for (const char* name :
       {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_RUN_ID"})
    shared[name] = std::nullopt;
  if (job.is_independent) shared[kIndependentVariable] = "1";
  if (job.nnodes == 1) {
    shared["MASTER_ADDR"] = "127.0.0.1";
    shared["MASTER_PORT"] = absl::StrCat(free_port(job.master_port));
  } else {
    if (!job.master_addr.empty()) shared["MASTER_ADDR"] = job.master_addr;
    if (job.master_port != 0) shared["MASTER_PORT"] = absl::StrCat(job.master_port);
  }
  provide_secret(job, shared);
  if (isatty(STDOUT_FILENO) == 1) shared["LOCKSTEP_TERMINAL"] = "1";
  const auto set_default = [&](const char* name, int value) {
    if (variable(name).empty()) shared[name] = absl::StrCat(value);
  };
  set_default("OMP_NUM_THREADS", std::max(1, usable_cores() / ranks));
  // libtorch maps each large tensor afresh, and huge pages take far fewer faults to fill.
  set_default("THP_MEM_ALLOC_ENABLE", 1);

  std::vector<EnvironmentChanges> environments(ranks, shared);
  for (int rank = 0; rank < ranks; ++rank) {
    environments[rank]["RANK"] = absl::StrCat((job.node_rank * ranks) + rank);
    environments[rank]["LOCAL_RANK"] = absl::StrCat(rank);
  }
  return environments;
}

}  // namespace

int run_command(Arguments arguments) {
  Job job;
  LaunchOptions options{.kill_after = absl::Seconds(30)};
  int max_restarts = 0;
  int min_nproc = 0;
  Flags flags("run", kHelp);
  flags.add_integer("--nproc", "How many ranks to start here", 1, kMostRanks, job.nproc);
  flags.add_integer("--nnodes", "How many hosts the job has (default: the scheduler's, or 1)", 1,
                    kMostRanks, job.nnodes);
  flags.add_integer("--node_rank", "Which of them this is, from 0", 0, kMostRanks, job.node_rank);
  flags.add_text("--master_addr", "HOST", "The host whose --node_rank is 0", job.master_addr);
  flags.add_integer("--master_port", "Where the ranks meet (default: any on one host, else 29500)",
                    0, 65535, job.master_port);
  flags.add_text("--log_dir", "FOLDER", "Also append each rank's output to rank-N.log there",
                 options.log_dir);
  flags.add_integer("--max_restarts", "How often to start all ranks again after a failure", 0,
                    1 << 20, max_restarts);
  flags.add_integer("--min_nproc", "Restart without ranks that were killed, down to this many", 1,
                    kMostRanks, min_nproc);
  flags.add_duration("--kill_after", "How long ranks that should stop may stall (default: 30s)",
                     options.kill_after);

  const std::optional<Arguments> command = flags.parse(arguments);
  if (!command) return 0;
  if (job.nproc == 0) throw flags.usage_error("--nproc=N must come before the program");
  if (command->empty()) throw flags.usage_error("there is no program to run");
  complete(job, flags);
  if (min_nproc > 0 && (job.nnodes > 1 || min_nproc > job.nproc || max_restarts == 0)) {
    throw flags.usage_error(
        "--min_nproc needs --max_restarts, one host, and an --nproc that is no smaller");
  }
  options.first_rank = job.node_rank * job.nproc;
  while (true) {
    options.ranks = job.nproc * job.nnodes;
    const Outcome outcome = launch(*command, rank_environments(job, options.attempt), options);
    if (outcome.exit_code == 0 || outcome.interrupted || options.attempt == max_restarts) {
      return outcome.exit_code;
    }
    if (min_nproc > 0) job.nproc = std::max(min_nproc, job.nproc - outcome.ranks_killed);
    write_all(STDERR_FILENO, absl::StrCat("lockstep: restart ", ++options.attempt, " of ",
                                          max_restarts, ", with --nproc=", job.nproc, "\n"));
  }
}

}  // namespace lockstep::internal::cli
