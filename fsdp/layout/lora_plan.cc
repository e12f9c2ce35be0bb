#include "lockstep/fsdp/layout/lora_plan.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/deferred/recorder.h"
#include "lockstep/fsdp/layout/adapter.h"

namespace lockstep::internal {
namespace {

using Nodes = std::vector<ModuleNode*>;
using Tensors = std::set<const c10::TensorImpl*>;
// The modules that register each parameter, and under which name.
using Holders = std::map<const c10::TensorImpl*, std::set<std::pair<const void*, std::string>>>;

void check(const LoraOptions& lora) {
  if (lora.rank() < 1)
    throw Error(absl::StrCat("LoRA needs a rank of at least 1, not ", lora.rank()));
  if (const double alpha = lora.alpha().value_or(1); !std::isfinite(alpha) || alpha <= 0) {
    throw Error(absl::StrCat("LoRA needs a positive alpha, not ", alpha));
  }
  if (lora.targets().empty()) throw Error("LoRA needs the name of at least one linear layer");
}

Nodes nodes_below(ModuleNode& root) {
  Nodes nodes{&root};
  for (ModuleNode& child : root.children)
    std::ranges::copy(nodes_below(child), std::back_inserter(nodes));
  return nodes;
}

// In the module's order, whatever that of the names.
Nodes picked(const Nodes& all, const std::vector<std::string>& names, const char* option) {
  Nodes nodes;
  std::set<std::string> unused(names.begin(), names.end());
  for (ModuleNode* node : all) {
    for (const std::string& name : names) {
      if (!name_picks(name, node->path)) continue;
      unused.erase(name);
      nodes.push_back(node);
    }
  }
  if (unused.empty()) return nodes;
  throw Error(absl::StrCat("'", *unused.begin(), "' among LoRA's ", option, " names no submodule"));
}

at::Tensor weight_of(const ModuleNode& node, const LoraOptions& lora, const Holders& holders,
                     const Tensors& untouched) {
  const auto require = [&](bool holds, const std::string& fault) {
    if (!holds) throw Error(absl::StrCat("LoRA cannot adapt '", node.path, "': ", fault));
  };
  const auto own = [&](std::string_view name) {
    const auto found = std::ranges::find(node.parameters, join_path(node.path, std::string(name)),
                                         &NamedTensor::name);
    return found == node.parameters.end() ? at::Tensor() : found->tensor;
  };
  at::Tensor weight = own("weight");
  require(weight.defined() && weight.dim() == 2 && weight.is_floating_point() && !node.is_embedding,
          "it is no linear layer");
  require(weight.is_contiguous() && weight.numel() > 0, "its weight is empty or not contiguous");
  require(holders.at(weight.unsafeGetTensorImpl()).size() == 1, "its weight is tied to another");
  require(!untouched.contains(weight.unsafeGetTensorImpl()),
          "it is ignored, or among modules_to_save");
  require(!own(kLoraA).defined() && !own(kLoraB).defined(),
          "it has a lora_a or a lora_b of its own");
  require(lora.rank() <= std::ranges::max(weight.sizes()),
          c10::str("a rank of ", lora.rank(), " exceeds its shape ", weight.sizes()));
  return weight;
}

// They start as PEFT's do.
std::vector<at::Tensor> make_adapters(std::vector<LoraPlan::Target>& targets,
                                      const LoraOptions& lora) {
  std::vector<at::Tensor> made;
  for (auto& [weight, a, b] : targets) {
    const std::int64_t inputs = weight.size(lora.fan_in_fan_out() ? 0 : 1);
    const double bound = 1 / std::sqrt(static_cast<double>(inputs));
    a = at::empty({inputs, lora.rank()}, weight.dtype()).uniform_(-bound, bound);
    b = at::zeros({lora.rank(), weight.numel() / inputs}, weight.dtype());
    made.insert(made.end(), {a.requires_grad_(), b.requires_grad_()});
  }
  return made;
}

}  // namespace

double scale_of(const LoraOptions& options) {
  const auto rank = static_cast<double>(options.rank());
  return options.alpha().value_or(rank) / rank;
}

bool name_picks(const std::string& name, const std::string& path) {
  return path == name || path.ends_with("." + name);
}

LoraPlan::LoraPlan(ModuleNode& root, const ShardOptions& options) {
  if (!options.lora()) return;
  const LoraOptions& lora = *options.lora();
  check(lora);
  const Nodes all = nodes_below(root);
  Tensors untouched;
  for (const at::Tensor& ignored : options.ignored_parameters())
    untouched.insert(ignored.unsafeGetTensorImpl());
  for (ModuleNode* kept : picked(all, lora.modules_to_save(), "modules_to_save")) {
    for (const ModuleNode* node : nodes_below(*kept)) {
      for (const NamedTensor& parameter : node->parameters)
        untouched.insert(parameter.tensor.unsafeGetTensorImpl());
    }
  }
  Holders holders;
  for (const ModuleNode* node : all) {
    for (const NamedTensor& parameter : node->parameters) {
      holders[parameter.tensor.unsafeGetTensorImpl()].emplace(
          node->identity, parameter.name.substr(parameter.name.rfind('.') + 1));
      if (!untouched.contains(parameter.tensor.unsafeGetTensorImpl()))
        frozen_.push_back(parameter.tensor);
    }
  }

  for (const ModuleNode* kept : picked(all, lora.modules_to_save(), "modules_to_save")) {
    for (const NamedTensor& parameter : kept->parameters) {
      if (holders.at(parameter.tensor.unsafeGetTensorImpl()).size() == 1) continue;
      throw Error(absl::StrCat(
          "'", parameter.name,
          "' cannot be among LoRA's modules_to_save: it is tied, and PEFT would untie it"));
    }
  }

  std::map<const void*, std::size_t> target_by_module;
  for (const ModuleNode* node : picked(all, lora.targets(), "targets")) {
    if (!target_by_module.emplace(node->identity, targets_.size()).second) continue;
    targets_.push_back({weight_of(*node, lora, holders, untouched)});
    adopters_.push_back(node->adopt);
  }
  record_construction([&] { return make_adapters(targets_, lora); }, /*is_for_load=*/false);
  for (ModuleNode* node : all) {
    const auto found = target_by_module.find(node->identity);
    if (found == target_by_module.end()) continue;
    node->parameters.push_back(
        {join_path(node->path, std::string(kLoraA)), targets_[found->second].a});
    node->parameters.push_back(
        {join_path(node->path, std::string(kLoraB)), targets_[found->second].b});
  }
}

void LoraPlan::apply() const {
  for (const at::Tensor& parameter : frozen_) parameter.requires_grad_(false);
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    if (!adopters_[i]) continue;
    adopters_[i](std::string(kLoraA), targets_[i].a);
    adopters_[i](std::string(kLoraB), targets_[i].b);
  }
}

}  // namespace lockstep::internal
