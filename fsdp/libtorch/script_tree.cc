#include <ATen/ops/empty.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/codegen/fuser/interface.h>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/libtorch/module_tree.h"
#include "lockstep/fsdp/libtorch/module_watch.h"
#include "lockstep/fsdp/options_access.h"

namespace lockstep::internal {
namespace {

ModuleNode visit(const std::string& path, const torch::jit::Module& module) {
  const std::string type = module.type()->name().value().name();
  ModuleNode node{.path = path,
                  .identity = module._ivalue().get(),
                  .is_embedding = type == "Embedding" || type == "EmbeddingBag"};
  for (const auto& own : module.named_parameters(/*recurse=*/false)) {
    node.parameters.push_back({join_path(path, own.name), own.value});
  }
  for (const auto& own : module.named_buffers(/*recurse=*/false)) {
    const auto look_up = [module, name = own.name] {
      const c10::IValue value = module.attr(name);
      return value.isTensor() ? value.toTensor() : at::empty({0});  // It may be set to None.
    };
    node.buffers.push_back({join_path(path, own.name), own.value, look_up});
  }
  for (const auto& child : module.named_children()) {
    node.children.push_back(visit(join_path(path, child.name), child.value));
  }
  return node;
}

}  // namespace

ModuleNode module_tree(const torch::jit::Module& root, const ShardOptions& options) {
  if (!OptionsAccess::predicates(options).empty() || !OptionsAccess::listed(options).empty()) {
    throw Error(
        "a TorchScript module has no C++ submodules for ShardOptions::units to pick; use "
        "units_named or min_unit_elements");
  }
  // After a few calls the JIT would fuse operators, into kernels that read parameters by pointer.
  torch::jit::overrideCanFuseOnCPU(false);
  torch::jit::overrideCanFuseOnGPU(false);
  return visit("", root);
}

// TorchScript rebinds buffers as a matter of course, and LocalTensors follows that.
ModuleWatch watch_module(const torch::jit::Module& module) {
  return ModuleWatch([module](bool /*with_buffers*/) {
    ModuleWatch::Tensors tensors;
    for (const auto& each : module.named_parameters())
      tensors.parameters.push_back({each.name, each.value});
    return tensors;
  });
}

}  // namespace lockstep::internal
