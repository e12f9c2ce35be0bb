#include "lockstep/collectives/launch/placement.h"

#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/environment.h"
#include "lockstep/collectives/launch/outer_job.h"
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

constexpr char kTellMpiexec[] =
    "mpiexec does not say where rank 0 is: set MASTER_ADDR to its first host, and MASTER_PORT";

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
constexpr Variables kPmi{"MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
                         "MPI_LOCALNRANKS"};
// Kubeflow's Trainer sets only torchrun's defaults.
constexpr Variables kPods{"PyTorchJob", "PET_NODE_RANK", "PET_NNODES", nullptr, nullptr};

bool is_mpi(const Variables* variables) { return variables == &kOpenMpi || variables == &kPmi; }

// The innermost launcher counts: under `srun torchrun`, Slurm's tasks are whole nodes.
const Variables* detect() {
  if (text_variable(kPlain.rank)) return &kPlain;
  if (text_variable(kOpenMpi.rank)) return &kOpenMpi;
  // srun sets PMI_RANK too, but not the local one.
  if (text_variable(kPmi.rank) && (text_variable(kPmi.local_rank) || !is_in_slurm_step()))
    return &kPmi;
  if (is_in_slurm_step()) return &kSlurm;
  if (text_variable(kPlain.size)) return &kPlain;
  return text_variable(kPods.rank) ? &kPods : nullptr;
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
  for (const char* name : {"MASTER_ADDR", "PET_MASTER_ADDR"}) {
    if (const auto given = text_variable(name)) return *given;
  }
  if (&variables != &kPlain && placement.local_size == placement.size) return "127.0.0.1";
  // mpirun's own step may leave out the node that mpirun is on.
  if (const auto nodes =
          text_variable(is_mpi(&variables) ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST")) {
    return slurm_address(first_slurm_node(*nodes));
  }
  if (&variables == &kPmi) throw Error(kTellMpiexec);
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
  placement.master_port =
      number_variable(text_variable("MASTER_PORT") ? "MASTER_PORT" : "PET_MASTER_PORT", 1, kMaxPort)
          .value_or(0);
  placement.job = job_name(variables, placement.master_port != 0);
  if (placement.job.size() > kLongestJobName) {
    throw Error(absl::StrCat("a job's name can have ", kLongestJobName,
                             " bytes at most. Set a shorter LOCKSTEP_JOB"));
  }
  if (placement.master_port == 0 && placement.job.empty()) {
    throw Error(&variables == &kPmi ? kTellMpiexec : absl::StrCat("MASTER_PORT", kSetAll));
  }
  // torchrun's own store has that port then, and would let anyone in.
  if (placement.launcher == "torchrun" && text_variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    absl::StrAppend(&placement.job, placement.job.empty() ? "torchrun" : "", " at port ",
                    std::exchange(placement.master_port, 0));
  }
}

// Whether torchrun is elastic. Its flags are not passed on, so short of Kubeflow's variable, that
// shows only in a restart under a run id of the user's: --standalone makes up a UUID.
bool may_have_shrunk() {
  constexpr std::size_t kUuidLength = 36;
  const std::string run = text_variable("TORCHELASTIC_RUN_ID").value_or("none");
  return text_variable("PET_NNODES").value_or("").find(':') != std::string::npos ||
         (text_variable("TORCHELASTIC_RESTART_COUNT") != "0" && run != "none" &&
          run.size() != kUuidLength);
}

// Otherwise each task would train alone, on the same data, and succeed.
void check_spans_job(const Variables* variables, const Placement& placement) {
  const std::optional<OuterJob> outer = find_outer_job(/*with_slurm=*/!is_mpi(variables));
  if (!outer || (placement.launcher == "torchrun" && may_have_shrunk())) return;
  // Each task is then a launcher, and an elastic job may well have lost some.
  const bool is_nested = placement.launcher == "torchrun" || placement.launcher == "lockstep run";
  if (is_nested ? placement.local_size != placement.size : outer->tasks <= placement.size) return;
  throw Error(absl::StrCat(
      outer->sign, " says that this is one task of several, but it would form a world of ",
      placement.size,
      " without the others. Give the launcher --nnodes, or set RANK, WORLD_SIZE, MASTER_ADDR and "
      "MASTER_PORT for the whole job. If the tasks are meant to be independent, set ",
      kIndependentVariable, "=1"));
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
  if (variables == nullptr) {
    check_spans_job(variables, placement);
    return placement;
  }
  const std::optional<int> size = number_variable(variables->size, 1, kMaxRanks);
  const std::optional<int> rank = number_variable(variables->rank, -kAny, kAny);
  if (!rank || !size) throw Error(absl::StrCat(rank ? variables->size : variables->rank, kSetAll));
  placement.rank = *rank;
  placement.size = *size;
  placement.launcher = name_of(*variables);
  if (variables->local_rank != nullptr)
    placement.local_rank = number_variable(variables->local_rank, 0, kMaxRanks).value_or(-1);
  placement.may_bind_gpus = variables == &kSlurm || is_mpi(variables);
  if (variables->local_size != nullptr) {
    placement.local_size = number_variable(variables->local_size, 1, kMaxRanks).value_or(-1);
  } else if (text_variable("SLURM_STEP_NUM_NODES") == "1") {
    placement.local_size = placement.size;
  }
  check_spans_job(variables, placement);
  check_not_one_per_pod(placement);
  if (placement.size == 1) return placement;
  placement.master_address = master_address(*variables, placement);
  find_job_and_port(*variables, placement);
  placement.is_restart = text_variable("LOCKSTEP_RESTART_COUNT").value_or("0") != "0" ||
                         text_variable("TORCHELASTIC_RESTART_COUNT").value_or("0") != "0";
  placement.names_come_late = text_variable("KUBERNETES_SERVICE_HOST").has_value();
  placement.interface = chosen_interface();
  return placement;
}

}  // namespace lockstep::internal
