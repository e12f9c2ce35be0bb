#pragma once

namespace transformer {

/// While one exists, SIGTERM, SIGHUP and Ctrl-C do not end the process, but ask it to stop after
/// the current step. A second Ctrl-C ends it. A closed standard output does not.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();
};

bool is_asked_to_stop();
/// By Ctrl-C.
bool was_interrupted();
/// Null unless the launcher may kill a run that has been asked to stop before it has saved.
const char* advice_on_stopping();

}  // namespace transformer
