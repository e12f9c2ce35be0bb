#pragma once

#include <torch/csrc/jit/python/update_graph_executor_opt.h>

namespace lockstep::internal {

// While it lives, a TorchScript function that this thread runs before the JIT has optimised it
// stays unoptimised. Otherwise its second call would save other tensors for backward than its
// first.
class PlainTorchScript {
 public:
  PlainTorchScript() { torch::jit::setGraphExecutorOptimize(false); }
  PlainTorchScript(const PlainTorchScript&) = delete;
  PlainTorchScript& operator=(const PlainTorchScript&) = delete;
  ~PlainTorchScript() { torch::jit::setGraphExecutorOptimize(optimised_); }

 private:
  bool optimised_ = torch::jit::getGraphExecutorOptimize();
};

}  // namespace lockstep::internal
