#pragma once

#include <string>

namespace lockstep::internal {

// Where this process stands in its job.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = -1;  // -1 if the launcher does not say.
  int local_size = -1;
  std::string master_address{};
  // With 0, the port follows from `job`.
  int master_port = 0;
  // What tells this job from others, or empty if nothing does.
  std::string job{};
  // Ranks of an earlier attempt may still be at the master's port.
  bool is_restart = false;
  // A pod's name does not resolve until the pod is up.
  bool names_come_late = false;
  // The network interface to use between hosts, if the user has chosen one.
  std::string interface{};
  std::string launcher = "none";
  // The launcher can show each rank only its own GPU, as `srun --gpus-per-task=1` does.
  bool may_bind_gpus = false;
};

// The first in GLOO_SOCKET_IFNAME, or empty.
std::string chosen_interface();

// Reads the launcher's variables, and throws if they are malformed or describe only a part of the
// job. Whether `rank` lies inside the world is left to the rendezvous, which can tell the other
// ranks.
Placement placement_from_environment();

}  // namespace lockstep::internal
