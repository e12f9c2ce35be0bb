// Tells `lockstep run` that this rank is getting on. Once it has asked the ranks to stop, it spares
// them for as long as they are, so that a slow last step or a large save can finish.
#pragma once

namespace lockstep::internal {

// Names a file, whose time of change is that of the last progress.
inline constexpr char kProgressVariable[] = "LOCKSTEP_PROGRESS_FILE";

// Cheap, and safe from any thread.
void report_progress();

}  // namespace lockstep::internal
