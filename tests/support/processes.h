// Starts ranks as real processes, forked from the test. The test process itself must stay free of
// threads and CUDA, so all tensor work belongs inside the ranks.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace lockstep::testing {

struct Outcome {
  int exit_code = -1;  // -1 if it ended by a signal.
  int signal = 0;
  bool overran = false;  // It was still running at the deadline, and was killed.
  std::string output;    // Both streams. An exception that leaves the body is printed there.
};

struct Launch {
  int ranks = 2;
  std::chrono::seconds deadline{120};
  // This rank is not expected to end by itself, and is killed once the others have.
  int stuck_rank = -1;
  // The body starts another program at once, so this process may have threads.
  bool body_execs = false;
};

// Runs `body` in each process, with RANK, WORLD_SIZE and MASTER_* set. A process exits with 1 if
// the body throws or fails an expectation. None is left when this returns.
std::vector<Outcome> launch(const Launch& options, const std::function<void(int rank)>& body);

// Whether `body` neither throws nor fails an expectation. It prints what was thrown.
bool succeeds(const std::function<void()>& body);

// Expects each rank to have exited with 0.
void expect_success(const std::vector<Outcome>& outcomes);
// Expects a rank to have failed by itself, with all of these in its output.
void expect_failure(const Outcome& outcome, const std::vector<std::string>& fragments);

}  // namespace lockstep::testing
