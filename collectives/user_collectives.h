// The collectives of a Group. Each is a meeting whose arguments describe the tensor, so a joined
// rank can make up an operand that changes nothing and run the very same code.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "lockstep/collectives/runtime.h"

namespace lockstep::internal {

enum class CollectiveKind : std::uint32_t {
  kBarrier,
  kBroadcast,
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kSend
};

struct CollectiveCall {
  CollectiveKind kind;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
};

// Makes the result once the data has arrived. It holds the tensors that are in flight.
using Delivery = std::function<std::vector<at::Tensor>()>;

class PendingResult {
 public:
  PendingResult(std::shared_ptr<Runtime> runtime, Event arrived, Delivery deliver);
  std::vector<at::Tensor> wait();

 private:
  std::shared_ptr<Runtime> runtime_;
  Event arrived_;
  Delivery deliver_;
  std::vector<at::Tensor> result_;
};

// Collective over `members`, which are empty for the world. All but all_to_all take one tensor at
// most. Throws an Error, before it communicates, if they do not suit the call.
std::unique_ptr<PendingResult> start_collective(const std::shared_ptr<Runtime>& runtime,
                                                const std::vector<int>& members,
                                                CollectiveCall call,
                                                const std::vector<at::Tensor>& tensors,
                                                CallSite site);

// Collective over this rank and another of the world.
std::unique_ptr<PendingResult> start_send(const std::shared_ptr<Runtime>& runtime,
                                          const at::Tensor& tensor, int to, CallSite site);
std::unique_ptr<PendingResult> start_receive(const std::shared_ptr<Runtime>& runtime, int from,
                                             CallSite site);

// Lets this rank take part once it has joined. Call it before any other participant is added.
void serve_user_collectives(Runtime& runtime);

}  // namespace lockstep::internal
