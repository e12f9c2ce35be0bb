// srun and mpirun name no port. Deriving one from the job's name would now and then collide with
// another job or program. So rank 0's store takes any free port, and a beacon tells the others
// which. The beacon takes the first free one of several derived ports, and says whose it is.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/collectives/control/socket.h"

namespace lockstep::internal {

// Below the range from which Linux picks free ports.
std::vector<int> beacon_ports(const std::string& job);

class Beacon {
 public:
  // `address` is as for Listener. Throws if all of the job's ports are taken.
  Beacon(const std::string& address, const std::string& job, int store_port);
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;
  ~Beacon();

 private:
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// The port of the job's store. It sends nothing to what else it may find.
std::optional<int> find_beacon(const std::string& host, const std::string& job, Deadline deadline);

}  // namespace lockstep::internal
