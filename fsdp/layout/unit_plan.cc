#include "lockstep/fsdp/layout/unit_plan.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/options_access.h"

namespace lockstep::internal {
namespace {

void check_shardable(const NamedTensor& parameter) {
  const auto refuse = [&](const char* why) {
    throw Error(absl::StrCat("cannot shard parameter '", parameter.name, "': ", why));
  };
  const at::Tensor& tensor = parameter.tensor;
  if (is_paged(tensor)) {
    refuse(
        "it is sharded already. Call fully_shard once, on the whole model, and choose its units "
        "with ShardOptions");
  }
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_complex()) {
    refuse("it is sparse, quantized or complex");
  }
  if (tensor.is_meta()) refuse("it is on the meta device, and so has no values");
  if (tensor.is_inference()) refuse("it was made in InferenceMode");
  if (!tensor.is_leaf()) refuse("it is computed from other tensors");
}

// Two tensors over the same memory would silently come apart.
void check_disjoint(std::vector<NamedTensor> parameters) {
  std::erase_if(parameters, [](const NamedTensor& p) {
    return p.tensor.numel() == 0 || !p.tensor.is_non_overlapping_and_dense();
  });
  const auto start = [](const NamedTensor& p) {
    return std::pair(p.tensor.storage().unsafeGetStorageImpl(),
                     p.tensor.storage_offset() * p.tensor.element_size());
  };
  std::ranges::stable_sort(parameters, {}, start);
  for (std::size_t i = 1; i < parameters.size(); ++i) {
    const NamedTensor& previous = parameters[i - 1];
    auto end = start(previous);
    end.second += static_cast<std::int64_t>(previous.tensor.nbytes());
    if (start(parameters[i]) < end) {
      throw Error(absl::StrCat("parameters '", previous.name, "' and '", parameters[i].name,
                               "' are different tensors over the same memory. To tie them, "
                               "register one tensor under both names"));
    }
  }
}

class Planner {
 public:
  Planner(const ModuleNode& root, std::optional<std::int64_t> min_unit_elements)
      : min_unit_elements_(min_unit_elements) {
    survey(root);
    check_disjoint(parameters_);
    for (const NamedTensor& parameter : parameters_) plan_.parameters.push_back(parameter.tensor);
    seen_modules_.clear();
    claim(root, /*is_root=*/true);
    std::erase_if(plan_.units, [](const UnitPlan::Unit& unit) {
      return unit.parameters.empty() && !unit.name.empty();
    });
  }

  UnitPlan take() { return std::move(plan_); }

 private:
  // For each parameter that is in no unit yet, how many modules of a subtree register it.
  using Unclaimed = absl::flat_hash_map<std::size_t, int>;

  bool is_new(const ModuleNode& node) { return seen_modules_.insert(node.identity).second; }

  void survey(const ModuleNode& node) {
    if (!is_new(node)) return;
    for (const NamedTensor& parameter : node.parameters) {
      if (index_.emplace(parameter.tensor.unsafeGetTensorImpl(), parameters_.size()).second) {
        check_shardable(parameter);
        parameters_.push_back(parameter);
        registrations_.push_back(0);
      }
      ++registrations_[index_.at(parameter.tensor.unsafeGetTensorImpl())];
    }
    for (const NamedTensor& buffer : node.buffers) {
      if (seen_buffers_.insert(buffer.tensor.unsafeGetTensorImpl()).second) {
        plan_.buffers.push_back(buffer);
      }
    }
    for (const ModuleNode& child : node.children) survey(child);
  }

  Unclaimed claim(const ModuleNode& node, bool is_root) {
    if (!is_new(node)) return {};
    const std::size_t place = plan_.units.size();
    plan_.units.push_back({node.path});
    Unclaimed unclaimed;
    for (const NamedTensor& parameter : node.parameters) {
      ++unclaimed[index_.at(parameter.tensor.unsafeGetTensorImpl())];
    }
    for (const ModuleNode& child : node.children) {
      for (const auto& [index, count] : claim(child, false)) unclaimed[index] += count;
    }

    std::vector<std::size_t> contained;
    std::int64_t size = 0;
    for (const auto& [index, count] : unclaimed) {
      if (count < registrations_[index]) continue;  // Tied to something outside.
      contained.push_back(index);
      size += parameters_[index].tensor.numel();
    }
    if (is_root || node.is_unit || (min_unit_elements_ && size >= *min_unit_elements_)) {
      std::ranges::sort(contained);
      for (const std::size_t index : contained) {
        plan_.units[place].parameters.push_back(parameters_[index]);
        unclaimed.erase(index);
      }
    }
    return unclaimed;
  }

  std::optional<std::int64_t> min_unit_elements_;
  std::vector<NamedTensor> parameters_;
  std::vector<int> registrations_;
  absl::flat_hash_map<const c10::TensorImpl*, std::size_t> index_;
  absl::flat_hash_set<const c10::TensorImpl*> seen_buffers_;
  absl::flat_hash_set<const void*> seen_modules_;
  UnitPlan plan_;
};

std::string describe(const char* kind, const NamedTensor& named) {
  return c10::str(kind, " '", named.name, "' ", named.tensor.scalar_type(), named.tensor.sizes());
}

// Where parameters stay gathered, units cost no memory, and without them no reduce would overlap
// backward.
std::optional<std::int64_t> min_unit_elements(const ShardOptions& options) {
  constexpr std::int64_t kBucketElements = 1 << 20;
  const bool has_rule =
      options.min_unit_elements() || !OptionsAccess::predicates(options).empty() ||
      !OptionsAccess::listed(options).empty() || !OptionsAccess::patterns(options).empty();
  return has_rule || options.strategy() == Strategy::kZero3 ? options.min_unit_elements()
                                                            : kBucketElements;
}

// Returns whether any submodule matched.
bool pick(ModuleNode& node, const std::string& pattern) {
  bool matched = path_matches(pattern, node.path);
  node.is_unit |= matched;
  for (ModuleNode& child : node.children) matched |= pick(child, pattern);
  return matched;
}

void pick_experts(ModuleNode& node) {
  node.is_unit |= node.experts.has_value();
  for (ModuleNode& child : node.children) pick_experts(child);
}

bool contains(const std::vector<NamedTensor>& list, const at::Tensor& tensor) {
  return std::ranges::any_of(list,
                             [&](const NamedTensor& one) { return one.tensor.is_same(tensor); });
}

void leave_out(ModuleNode& node, const at::Tensor& tensor, std::vector<NamedTensor>& left_out) {
  std::erase_if(node.parameters, [&](const NamedTensor& parameter) {
    if (parameter.tensor.is_same(tensor)) left_out.push_back(parameter);
    return parameter.tensor.is_same(tensor);
  });
  for (ModuleNode& child : node.children) leave_out(child, tensor, left_out);
}

void list_modules(const ModuleNode& node, UnitPlan& plan) {
  plan.module_paths.push_back(node.path);
  if (node.experts) plan.experts.push_back(*node.experts);
  for (const NamedTensor& parameter : node.parameters) {
    if (node.is_embedding) plan.embeddings.push_back(parameter.tensor);
  }
  for (const ModuleNode& child : node.children) list_modules(child, plan);
}

void list_names(const ModuleNode& node, std::vector<NamedTensor>& names) {
  names.insert(names.end(), node.parameters.begin(), node.parameters.end());
  names.insert(names.end(), node.buffers.begin(), node.buffers.end());
  for (const ModuleNode& child : node.children) list_names(child, names);
}

}  // namespace

bool path_matches(const std::string& pattern, const std::string& path) {
  if (pattern.empty() || path.empty()) return pattern == path;
  const auto as_file = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{".", "/"}});
  };
  return fnmatch(as_file(pattern).c_str(), as_file(path).c_str(), FNM_PATHNAME) == 0;
}

UnitPlan plan_units(ModuleNode root, const ShardOptions& options) {
  if (options.min_unit_elements().value_or(1) < 1)
    throw Error("min_unit_elements must be at least 1");
  for (const std::string& pattern : OptionsAccess::patterns(options)) {
    if (pick(root, pattern)) continue;
    throw Error(absl::StrCat("the pattern '", pattern,
                             "' of units_named matches no submodule. A * does not match a dot"));
  }
  if (options.expert_parallel() > 1) pick_experts(root);
  LoraPlan lora(root, options);
  std::vector<NamedTensor> names;
  list_names(root, names);
  std::vector<NamedTensor> ignored;
  for (const at::Tensor& tensor : options.ignored_parameters()) {
    leave_out(root, tensor, ignored);
    if (contains(ignored, tensor)) continue;
    throw Error("ignored_parameters holds a tensor that is no parameter of the model");
  }
  UnitPlan plan = Planner(root, min_unit_elements(options)).take();
  plan.ignored = std::move(ignored);
  plan.names = std::move(names);
  list_modules(root, plan);
  plan.lora = std::move(lora);
  if (plan.parameters.empty()) throw Error("cannot shard a module that has no parameters");
  return plan;
}

std::vector<std::string> describe(const UnitPlan& plan) {
  std::vector<std::string> lines;
  for (const UnitPlan::Unit& unit : plan.units) {
    for (const NamedTensor& parameter : unit.parameters) {
      const at::Tensor& tensor = parameter.tensor;
      lines.push_back(absl::StrCat(
          describe(tensor.requires_grad() ? "parameter" : "frozen parameter", parameter),
          tensor.is_contiguous() ? "" : c10::str(" with strides ", tensor.strides()),
          unit.name.empty() ? "" : absl::StrCat(" in unit '", unit.name, "'"),
          plan.leg_sizes.size() > 1 ? " on stage " + absl::StrJoin(unit.stages, " and ") : ""));
    }
  }
  for (const NamedTensor& buffer : plan.buffers) lines.push_back(describe("buffer", buffer));
  return lines;
}

}  // namespace lockstep::internal
