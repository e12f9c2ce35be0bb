#include "lockstep/tools/cli/host_checks.h"

#include <liburing.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <torch/version.h>

#include <cstring>
#include <fstream>
#include <iterator>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/placement.h"
#include "lockstep/collectives/network/addresses.h"
#include "lockstep/kernels/cpu_loops.h"
#include "lockstep/tools/cli/cores.h"
#include "lockstep/tools/cli/posix.h"
#include "lockstep/tools/cli/sizes.h"

namespace lockstep::internal::cli {
namespace {

constexpr double kLeastSharedBytes = 1024 * kMib;

void check_gpus(const Gpus& gpus, std::vector<Check>& checks) {
  for (const std::string& line : describe_cuda()) checks.push_back({"CUDA", line});
  if (gpus.count > 0) return;
  checks.push_back(
      {"GPUs", "none: " + gpus.why_none,
       gpus.broken ? "mend the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU" : "",
       gpus.broken});
}

Check check_instructions() {
  if (const auto best = kernels::best_instruction_set();
      best != kernels::InstructionSet::kBaseline) {
    return {"Vector instructions", best == kernels::InstructionSet::kAvx512 ? "AVX-512" : "AVX2"};
  }
  return {"Vector instructions", "neither AVX2 nor AVX-512",
          "steps on the CPU will be slow; in a virtual machine, pass the host's CPU model through"};
}

Check check_io_uring() {
  io_uring ring{};
  if (const int result = io_uring_queue_init(1, &ring, 0); result < 0) {
    return {"io_uring", absl::StrCat("unavailable: ", std::strerror(-result)),
            "NVMe offload will use threads; allow io_uring in the container's seccomp profile, and "
            "set the sysctl kernel.io_uring_disabled=0"};
  }
  io_uring_queue_exit(&ring);
  return {"io_uring", "available"};
}

Check check_shared_memory(bool has_gpus) {
  struct statvfs status{};
  const double free = statvfs("/dev/shm", &status) == 0
                          ? static_cast<double>(status.f_bavail * status.f_frsize)
                          : 0;
  return {"Shared memory", size_of(free) + " free in /dev/shm",
          has_gpus && free < kLeastSharedBytes
              ? "NCCL's ranks on one host talk through it; give `docker run "
                "--shm-size=8g`, or mount an emptyDir of medium Memory"
              : ""};
}

Check check_locked_memory(bool has_gpus) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return {"Locked memory", "unlimited"};
  return {"Locked memory",
          size_of(static_cast<double>(limit.rlim_cur)) +
              (has_gpus ? "" : ", which matters only with GPUs"),
          has_gpus ? "InfiniBand needs more; run `ulimit -l unlimited`, or give `docker run "
                     "--ulimit memlock=-1`"
                   : ""};
}

Check check_huge_pages() {
  std::ifstream file("/sys/kernel/mm/transparent_hugepage/enabled");
  const std::string modes{std::istreambuf_iterator<char>(file), {}};
  if (modes.empty() || modes.find("[never]") != std::string::npos) {
    return {"Huge pages", "off",
            "host buffers are slower without them; write madvise to "
            "/sys/kernel/mm/transparent_hugepage/enabled"};
  }
  return {"Huge pages", "available"};
}

Check check_launcher() {
  try {
    const Placement placement = placement_from_environment();
    if (placement.size == 1) return {"Launcher", placement.launcher + ", so a world of one"};
    return {
        "Launcher",
        absl::StrCat(placement.launcher, ", with ", placement.size, " ranks that meet at ",
                     placement.master_address,
                     placement.master_port != 0 ? absl::StrCat(":", placement.master_port) : "")};
  } catch (const Error& error) {
    return {"Launcher", "not understood", error.what_without_backtrace(), /*is_fatal=*/true};
  }
}

void check_variables(std::vector<Check>& checks) {
  struct Harm {
    const char* name;
    const char* value;
    const char* effect;
  };
  const std::size_t before = checks.size();
  for (const auto& [name, value, effect] :
       {Harm{"CUDA_DEVICE_MAX_CONNECTIONS", "1", "communication cannot overlap compute"},
        Harm{"CUDA_LAUNCH_BLOCKING", "1", "the host waits for every kernel"},
        Harm{"PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "every tensor is allocated from the driver"},
        Harm{"NCCL_P2P_DISABLE", "1", "GPUs do not use NVLink"},
        Harm{"NCCL_SHM_DISABLE", "1", "ranks on one host may go through the network"},
        Harm{"NCCL_IB_DISABLE", "1", "hosts do not use InfiniBand"},
        Harm{"NCCL_DEBUG", "TRACE", "every collective is logged"},
        Harm{"ATEN_CPU_CAPABILITY", "default", "libtorch uses no vector instructions"}}) {
    if (variable(name) != value) continue;
    checks.push_back({"Variables", absl::StrCat(name, "=", value, ", so ", effect),
                      absl::StrCat("unset ", name)});
  }
  int local = 1;
  if (!absl::SimpleAtoi(variable("LOCAL_WORLD_SIZE"), &local) || local < 1) local = 1;
  if (const int share = usable_cores() / local; variable("OMP_NUM_THREADS") == "1" && share > 1) {
    checks.push_back({"Variables",
                      "OMP_NUM_THREADS=1, as torchrun sets it, so work on the CPU has one core",
                      absl::StrCat("to train or step on the CPU, set OMP_NUM_THREADS=", share)});
  }
  if (const std::string name = chosen_interface(); !name.empty()) {
    try {
      address_of_interface(name);
    } catch (const Error& error) {
      checks.push_back(
          {"Variables", error.what_without_backtrace(), "name one of those, or unset it"});
    }
  }
  if (checks.size() == before) checks.push_back({"Variables", "none that is known to harm"});
}

}  // namespace

std::vector<Check> check_host() {
  std::vector<Check> checks = {{"libtorch", TORCH_VERSION}};
  const Gpus gpus = find_gpus();
  check_gpus(gpus, checks);
  checks.insert(checks.end(), {{"Cores", absl::StrCat(usable_cores())},
                               check_instructions(),
                               check_huge_pages(),
                               check_io_uring(),
                               check_shared_memory(gpus.count > 0),
                               check_locked_memory(gpus.count > 0),
                               check_launcher()});
  check_variables(checks);
  return checks;
}

}  // namespace lockstep::internal::cli
