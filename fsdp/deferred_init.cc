#include "lockstep/fsdp/deferred_init.h"

#include "lockstep/fsdp/deferred/recorder.h"
#include "lockstep/fsdp/libtorch/module_tree.h"

namespace lockstep::internal {

void construct_deferred(const std::function<const torch::nn::Module&()>& construct,
                        bool is_for_load) {
  const auto deferred_tensors = [&] {
    std::vector<at::Tensor> tensors;
    for (const NamedTensor& parameter : parameters_of(construct()))
      tensors.push_back(parameter.tensor);
    return tensors;
  };
  record_construction(deferred_tensors, is_for_load);
}

}  // namespace lockstep::internal
