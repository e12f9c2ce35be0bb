#pragma once

#include <cstdint>
#include <string_view>

#include "lockstep/collectives/control/progress.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {

// Writes part of a large file and reports the progress. It syncs now and then, or the last sync
// could take minutes with nothing to report.
inline void write_paced(const File& file, std::string_view bytes, std::int64_t offset) {
  constexpr std::int64_t kBytesPerSync = 256 << 20;
  while (!bytes.empty()) {
    const std::string_view part = bytes.substr(0, kBytesPerSync - (offset % kBytesPerSync));
    file.write(part, offset);
    bytes.remove_prefix(part.size());
    offset += std::ssize(part);
    if (offset % kBytesPerSync == 0) file.sync();
    report_progress();
  }
}

}  // namespace lockstep::internal
