// What offloading needs of CUDA. A build without CUDA links absent.cc instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "lockstep/offload/io/file.h"

namespace lockstep::internal {

// Locks host memory for asynchronous copies. Returns false if there is no GPU, and throws if there
// is one and it cannot.
bool pin_pages(void* data, std::size_t bytes);
void unpin_pages(void* data);

// Moves the current device's memory to or from a file that is open with O_DIRECT, and blocks.
// Returns why cuFile could not, or nothing. The caller then stages all of it, and so meets and
// names any fault of the file itself.
std::string transfer_by_gds(IoCall call, const File& file, std::span<char> device_bytes,
                            std::int64_t offset);

}  // namespace lockstep::internal
