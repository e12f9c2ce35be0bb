#pragma once

#include <filesystem>
#include <optional>

namespace lockstep::internal::cli {

// How many cores this process can keep busy, given its affinity mask and its cgroups' quotas.
int usable_cores();

// The tightest CPU quota, in cores, of this process's cgroups (v1 or v2) and their ancestors.
// `root` holds proc/ and sys/.
std::optional<double> cgroup_cpu_quota(const std::filesystem::path& root = "/");

}  // namespace lockstep::internal::cli
