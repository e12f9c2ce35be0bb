#include "lockstep/collectives/launch/placement.h"

#include <unistd.h>

#include <cstdlib>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/slurm.h"
#include "lockstep/collectives/network/addresses.h"

namespace lockstep::internal {
namespace {

constexpr int kAny = std::numeric_limits<int>::max();
constexpr int kMaxRanks = 1 << 20;
constexpr int kMaxPort = 65535;
constexpr std::size_t kLongestJobName = 1000;
constexpr char kSetAll[] =
    " is not set. Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or start the program "
    "with `lockstep run`";

std::optional<std::string> text_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> number_variable(const char* name, int least, int most) {
  const std::optional<std::string> text = text_variable(name);
  if (!text) return std::nullopt;
  int value = 0;
  if (!absl::SimpleAtoi(*text, &value)) {
    throw Error(absl::StrCat(name, " is '", *text, "', which is not a whole number"));
  }
  if (value < least || value > most) {
    throw Error(absl::StrCat(name, " is ", value, ", but must be from ", least, " to ", most));
  }
  return value;
}

// A launcher's names for the four numbers.
struct Variables {
  const char* launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};
constexpr Variables kPlain{"RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK",
                           "LOCAL_WORLD_SIZE"};
constexpr Variables kOpenMpi{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                             "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Variables kSlurm{"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                           nullptr};

// The innermost launcher counts: under `srun torchrun`, Slurm's tasks are whole nodes. A batch
// script has SLURM_PROCID too, but is no step, and `srun --pty` gives one task the terminal.
const Variables* detect() {
  // A step that is started from such a shell inherits the variable, but has pipes.
  const bool has_terminal =
      text_variable("SLURM_PTY_PORT") && (isatty(0) + isatty(1) + isatty(2) > 0);
  if (text_variable(kPlain.rank)) return &kPlain;
  if (text_variable(kOpenMpi.rank)) return &kOpenMpi;
  if (text_variable(kSlurm.size) && !has_terminal) return &kSlurm;
  return text_variable(kPlain.size) ? &kPlain : nullptr;
}

std::string name_of(const Variables& variables) {
  if (&variables != &kPlain) return variables.launcher;
  if (text_variable("TORCHELASTIC_RESTART_COUNT")) return "torchrun";
  if (text_variable("LOCKSTEP_RESTART_COUNT")) return "lockstep run";
  return text_variable("PET_NNODES") ? "PyTorchJob" : variables.launcher;
}

// Its workers are JOB-worker-N, behind a service named JOB, and rank 0 is on the first.
std::optional<std::string> mpijob_master() {
  const std::string host = host_name();
  const std::size_t end = host.rfind("-worker-");
  const auto is_its_hostfile = [](const char* name) {
    return text_variable(name) == "/etc/mpi/hostfile";
  };
  if (end == std::string::npos || !(is_its_hostfile("OMPI_MCA_orte_default_hostfile") ||
                                    is_its_hostfile("PRTE_MCA_prte_default_hostfile"))) {
    return std::nullopt;
  }
  return absl::StrCat(host.substr(0, end), "-worker-0.", host.substr(0, end));
}

std::string master_address(const Variables& variables, const Placement& placement) {
  if (const auto given = text_variable("MASTER_ADDR")) return *given;
  if (&variables != &kPlain && placement.local_size == placement.size) return "127.0.0.1";
  // mpirun's own step may leave out the node that mpirun is on.
  if (const auto nodes =
          text_variable(&variables == &kOpenMpi ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST")) {
    return slurm_address(first_slurm_node(*nodes));
  }
  if (&variables != &kOpenMpi) throw Error(absl::StrCat("MASTER_ADDR", kSetAll));
  if (const auto master = mpijob_master()) return *master;
  throw Error(
      "mpirun does not say where rank 0 is: give it `-x MASTER_ADDR=HOST`, with its first host");
}

std::string job_name(const Variables& variables, bool has_port) {
  if (const auto given = text_variable("LOCKSTEP_JOB")) return *given;
  if (&variables == &kOpenMpi) {
    return absl::StrCat("mpirun ", text_variable("PMIX_NAMESPACE").value_or(""), " ",
                        text_variable("OMPI_MCA_ess_base_jobid").value_or(""));
  }
  std::vector<std::string> parts;
  if (const auto job = text_variable("SLURM_JOB_ID")) {
    // With a port, each node's launcher may be in a step of its own.
    const auto step = text_variable("SLURM_STEP_ID");
    const bool is_one_step = step && (&variables == &kSlurm || !has_port);
    parts.push_back(is_one_step ? absl::StrCat("Slurm step ", *job, ".", *step)
                                : absl::StrCat("Slurm job ", *job));
  }
  if (const auto run = text_variable("TORCHELASTIC_RUN_ID"); run && *run != "none") {
    parts.push_back("torchrun " + *run);
  }
  return absl::StrJoin(parts, ", ");
}

void find_job_and_port(const Variables& variables, Placement& placement) {
  placement.master_port = number_variable("MASTER_PORT", 1, kMaxPort).value_or(0);
  placement.job = job_name(variables, placement.master_port != 0);
  if (placement.job.size() > kLongestJobName) {
    throw Error(absl::StrCat("a job's name can have ", kLongestJobName,
                             " bytes at most. Set a shorter LOCKSTEP_JOB"));
  }
  if (placement.master_port == 0 && placement.job.empty()) {
    throw Error(absl::StrCat("MASTER_PORT", kSetAll));
  }
  // torchrun's own store has that port then, and would let anyone in.
  if (text_variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    absl::StrAppend(&placement.job, placement.job.empty() ? "torchrun" : "", " at port ",
                    std::exchange(placement.master_port, 0));
  }
}

void check_not_one_per_pod(const Placement& placement) {
  int per_pod = 1;
  if (placement.launcher != "PyTorchJob" || placement.local_rank >= 0 ||
      !absl::SimpleAtoi(text_variable("PET_NPROC_PER_NODE").value_or(""), &per_pod) ||
      per_pod == 1) {
    return;
  }
  throw Error(absl::StrCat("this PyTorchJob expects ", per_pod,
                           " processes in each pod: start them with `lockstep run --nproc=",
                           per_pod, " --nnodes=N` or torchrun"));
}

}  // namespace

std::string chosen_interface() {
  const std::string interfaces = text_variable("GLOO_SOCKET_IFNAME").value_or("");
  return interfaces.substr(0, interfaces.find(','));
}

Placement placement_from_environment() {
  Placement placement;
  const Variables* variables = detect();
  if (variables == nullptr) return placement;
  const std::optional<int> size = number_variable(variables->size, 1, kMaxRanks);
  const std::optional<int> rank = number_variable(variables->rank, -kAny, kAny);
  if (!rank || !size) throw Error(absl::StrCat(rank ? variables->size : variables->rank, kSetAll));
  placement.rank = *rank;
  placement.size = *size;
  placement.launcher = name_of(*variables);
  placement.local_rank = number_variable(variables->local_rank, 0, kMaxRanks).value_or(-1);
  if (variables->local_size != nullptr) {
    placement.local_size = number_variable(variables->local_size, 1, kMaxRanks).value_or(-1);
  } else if (text_variable("SLURM_STEP_NUM_NODES") == "1") {
    placement.local_size = placement.size;
  }
  if (placement.size == 1) return placement;
  check_not_one_per_pod(placement);
  placement.master_address = master_address(*variables, placement);
  find_job_and_port(*variables, placement);
  placement.is_restart = text_variable("LOCKSTEP_RESTART_COUNT").value_or("0") != "0" ||
                         text_variable("TORCHELASTIC_RESTART_COUNT").value_or("0") != "0";
  placement.names_come_late = text_variable("KUBERNETES_SERVICE_HOST").has_value();
  placement.interface = chosen_interface();
  return placement;
}

}  // namespace lockstep::internal
