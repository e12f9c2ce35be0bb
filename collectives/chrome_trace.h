#pragma once

#include <ostream>
#include <vector>

#include "lockstep/collectives/control/timeline.h"

namespace lockstep::internal {

// Writes the Trace Event Format: a process per rank, and a thread per track. The time between a
// rank's waits appears as "compute".
class ChromeTrace {
 public:
  // Times are counted from `origin`, in seconds since the Unix epoch.
  ChromeTrace(std::ostream& out, double origin);

  void add_rank(int rank, std::vector<Timeline::Span> spans);
  void finish();

 private:
  void write(const std::string& event);

  std::ostream& out_;
  double origin_;
  bool is_empty_ = true;
};

}  // namespace lockstep::internal
