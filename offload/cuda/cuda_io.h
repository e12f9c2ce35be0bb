// What offloading needs of CUDA. A build without CUDA links absent.cc instead.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "lockstep/offload/io/file.h"

namespace lockstep::internal {

// One on which this process has a context, or else the calling thread's. None if there is no GPU.
std::optional<c10::Device> gpu_in_use();

// Locks host memory for asynchronous copies, or throws. Both calls make a context on the current
// GPU, and the second waits for that GPU's copies.
void pin_pages(void* data, std::size_t bytes);
void unpin_pages(void* data);

// Moves the current device's memory to or from a file that is open with O_DIRECT, and blocks. For a
// write it must be readable too, as cuFile reads the rest of a partly written page.
// Returns why cuFile could not, or nothing. The caller then stages all of it, and so meets and
// names any fault of the file itself.
std::string transfer_by_gds(IoCall call, const File& file, std::span<char> device_bytes,
                            std::int64_t offset);

}  // namespace lockstep::internal
