#include "lockstep/tools/cli/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_split.h"

namespace lockstep::internal::cli {
namespace {

namespace fs = std::filesystem;

int cores_in_affinity_mask() {
  std::array<cpu_set_t, 16> mask{};  // One cpu_set_t holds only 1,024 cores.
  if (sched_getaffinity(0, sizeof mask, mask.data()) == 0) {
    return CPU_COUNT_S(sizeof mask, mask.data());
  }
  return static_cast<int>(std::thread::hardware_concurrency());
}

std::optional<double> quota_of(const fs::path& cgroup) {
  // With no limit, v2 writes "max" and v1 writes -1.
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // ID:CONTROLLERS:PATH. A v1 hierarchy is mounted under its controllers' names; v2 lists none.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    // Going up to the mount also serves containers that see the host's path but their own mount.
    for (fs::path path = fs::path(fields[2]).relative_path();; path = path.parent_path()) {
      const std::optional<double> quota = quota_of(root / "sys/fs/cgroup" / fields[1] / path);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (path.empty()) break;
    }
  }
  return tightest;
}

int usable_cores() {
  const double cores = cores_in_affinity_mask();
  return std::max(1, static_cast<int>(std::min(cores, cgroup_cpu_quota().value_or(cores))));
}

}  // namespace lockstep::internal::cli
