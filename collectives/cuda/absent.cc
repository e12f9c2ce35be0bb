// cuda.h in a build without CUDA.
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {

Gpus find_gpus() { return {.why_none = "this build of Lockstep has no CUDA (see --config=cuda)"}; }

std::string gpu_name(c10::Device /*device*/) { return {}; }

int compute_capability(c10::Device /*device*/) { return 0; }

std::vector<std::string> describe_cuda() { return {}; }

bool is_capturing_cuda_graph() { return false; }

void launch_host_function(c10::Stream /*stream*/, void (* /*function*/)(void*),
                          void* /*argument*/) {
  throw Error("this build of Lockstep has no CUDA (see --config=cuda)");
}

std::unique_ptr<Transport> make_nccl_transport(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                               int /*rank*/, int /*size*/, c10::Device /*device*/,
                                               std::chrono::milliseconds /*timeout*/,
                                               Monitor& /*monitor*/) {
  throw Error("this build of Lockstep has no NCCL (see --config=cuda)");
}

}  // namespace lockstep::internal
