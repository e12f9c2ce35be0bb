#include "lockstep/fsdp/libtorch/module_tree.h"

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/experts.h"
#include "lockstep/fsdp/options_access.h"

namespace lockstep::internal {
namespace {

// Optional tensors, such as a missing bias, are registered undefined.
std::vector<NamedTensor> defined_tensors(const std::string& path,
                                         const torch::OrderedDict<std::string, at::Tensor>& own) {
  std::vector<NamedTensor> tensors;
  for (const auto& item : own) {
    if (item.value().defined()) tensors.push_back({join_path(path, item.key()), item.value()});
  }
  return tensors;
}

template <typename Embedding>
bool renormalises(const torch::nn::Module& module) {
  const auto* embedding = module.as<Embedding>();
  return embedding != nullptr && embedding->options.max_norm().has_value();
}

struct Rule {
  ShardOptions::UnitPredicate picks;
  std::string if_unused;
  bool used = false;
};

ModuleNode visit(const std::string& path, torch::nn::Module& module, std::vector<Rule>& rules) {
  if (renormalises<torch::nn::Embedding>(module) || renormalises<torch::nn::EmbeddingBag>(module)) {
    throw Error(
        absl::StrCat("cannot shard '", path,
                     "': with max_norm, each rank's forward would "
                     "rewrite different rows of the weight. Renormalise after each step instead"));
  }
  ModuleNode node{.path = path,
                  .parameters = defined_tensors(path, module.named_parameters(/*recurse=*/false)),
                  .buffers = defined_tensors(path, module.named_buffers(/*recurse=*/false)),
                  .identity = &module,
                  .is_embedding = module.as<torch::nn::Embedding>() != nullptr ||
                                  module.as<torch::nn::EmbeddingBag>() != nullptr,
                  .adopt = [&module](const std::string& name, const at::Tensor& tensor) {
                    module.register_parameter(name, tensor);
                  }};
  if (const auto* experts = dynamic_cast<const ExpertsImpl*>(&module))
    node.experts = {path, experts->weights(), experts->function()};
  for (Rule& rule : rules) {
    if (rule.picks(path, module)) node.is_unit = rule.used = true;
  }
  for (const auto& child : module.named_children()) {
    node.children.push_back(visit(join_path(path, child.key()), *child.value(), rules));
  }
  return node;
}

}  // namespace

std::string join_path(const std::string& path, const std::string& name) {
  return path.empty() ? name : absl::StrCat(path, ".", name);
}

ModuleNode module_tree(torch::nn::Module& root, const ShardOptions& options) {
  std::vector<Rule> rules;
  for (const auto& predicate : OptionsAccess::predicates(options)) {
    rules.push_back({predicate,
                     "a type or predicate given to ShardOptions::units matches no "
                     "submodule. Are the submodules registered with register_module?"});
  }
  for (const auto& listed : OptionsAccess::listed(options)) {
    rules.push_back(
        {[&listed](const auto& /*path*/, const auto& module) { return &module == listed.get(); },
         "a module given to ShardOptions::units is no part of the model"});
  }
  ModuleNode tree = visit("", root, rules);
  for (const Rule& rule : rules) {
    if (!rule.used) throw Error(rule.if_unused);
  }
  return tree;
}

std::vector<NamedTensor> parameters_of(const torch::nn::Module& module) {
  return defined_tensors("", module.named_parameters());
}

std::vector<NamedTensor> buffers_of(const torch::nn::Module& module) {
  return defined_tensors("", module.named_buffers());
}

}  // namespace lockstep::internal
