#pragma once

namespace transformer {

/// From now on SIGTERM no longer ends the process, but asks it to stop after the current step.
void catch_stop_signal();
bool is_asked_to_stop();

}  // namespace transformer
