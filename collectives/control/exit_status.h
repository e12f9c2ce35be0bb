#pragma once

namespace lockstep::internal {

// For a failure that can no longer be thrown. Prints it, and turns the process's exit status into 1
// if it would be 0, so that no launcher takes the job for done.
void report_at_last(const char* failure);

}  // namespace lockstep::internal
