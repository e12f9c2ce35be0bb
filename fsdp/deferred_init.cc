#include "lockstep/fsdp/deferred_init.h"

#include "lockstep/fsdp/module_tree.h"
#include "lockstep/fsdp/recorder.h"

namespace lockstep::internal {

void construct_deferred(const std::function<const torch::nn::Module&()>& construct) {
  record_construction([&] {
    std::vector<at::Tensor> tensors;
    for (const NamedTensor& parameter : parameters_of(construct()))
      tensors.push_back(parameter.tensor);
    return tensors;
  });
}

}  // namespace lockstep::internal
