// All that needs CUDA's or NCCL's headers. A build without CUDA links absent.cc instead, so callers
// have no #ifdef.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/transport/transport.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace lockstep::internal {

struct Gpus {
  int count = 0;
  // If there are none: the build has no CUDA, the host has no driver, the driver is too old...
  std::string why_none{};
  // The host has a GPU that this build ought to be able to use, so that running on the CPU
  // instead would be a surprise.
  bool broken = false;
};
Gpus find_gpus();
std::string gpu_name(c10::Device device);
// Ten times the major number, plus the minor.
int compute_capability(c10::Device device);

// For `lockstep doctor`: CUDA's and NCCL's versions, and then a line per GPU. Empty without CUDA.
std::vector<std::string> describe_cuda();

// Whether the current stream of the calling thread's GPU is being captured into a CUDA graph. It
// makes a context on that GPU.
bool is_capturing_cuda_graph();

// Has a thread of CUDA's call function(argument) once `stream` has got this far, and holds the
// stream up meanwhile. The function must not call CUDA.
void launch_host_function(c10::Stream stream, void (*function)(void*), void* argument);

// Collective over the `size` ranks that share `store`. The transport's calls run on the calling
// thread's current CUDA stream and do not block the host. An error that NCCL reports later fails
// `monitor`, which must outlive the transport.
std::unique_ptr<Transport> make_nccl_transport(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, c10::Device device,
                                               std::chrono::milliseconds timeout, Monitor& monitor);

}  // namespace lockstep::internal
