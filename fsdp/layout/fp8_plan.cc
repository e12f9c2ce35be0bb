#include "lockstep/fsdp/layout/fp8_plan.h"

#include <torch/version.h>
#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/layout/settings.h"
#include "lockstep/kernels/fp8_kernels.h"

namespace lockstep::internal {
namespace {

void check_device(c10::Device device) {
  if (device.is_cpu() && std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR) < std::pair(2, 11))
    throw Error("FP8 on a CPU needs libtorch 2.11 or later, and this is " TORCH_VERSION);
  constexpr int kFirstWithFp8 = 89;
  if (!device.is_cuda() || compute_capability(device) >= kFirstWithFp8) return;
  throw Error(absl::StrCat("FP8 needs a GPU of compute capability 8.9 or more, and the ",
                           gpu_name(device), " has ", compute_capability(device) / 10, ".",
                           compute_capability(device) % 10));
}

bool has_sizes_for_fp8(const at::Tensor& weight, const Settings& settings) {
  const std::optional<Cut> cut = settings.cut_of(weight);
  const int members = settings.tensor.size();
  for (int member = 0; member < members; ++member) {
    for (const std::int64_t size :
         cut ? cut->part_shape(weight.sizes(), member, members) : weight.sizes().vec()) {
      if (size == 0 || size % kernels::kFp8Multiple != 0) return false;
    }
  }
  return true;
}

// Embeddings' tables, and what is tied.
std::set<const c10::TensorImpl*> used_otherwise(const UnitPlan& plan) {
  std::set<const c10::TensorImpl*> seen;
  std::set<const c10::TensorImpl*> found;
  for (const at::Tensor& table : plan.embeddings) found.insert(table.unsafeGetTensorImpl());
  for (const NamedTensor& named : plan.names) {
    if (!seen.insert(named.tensor.unsafeGetTensorImpl()).second)
      found.insert(named.tensor.unsafeGetTensorImpl());
  }
  return found;
}

}  // namespace

Fp8Weights plan_fp8(const UnitPlan& plan, const Settings& settings, c10::Device device) {
  if (std::ranges::none_of(settings.units, [](const UnitSettings& unit) {
        return unit.precision.fp8().has_value();
      }))
    return {};
  check_device(device);
  const std::set<const c10::TensorImpl*> excluded = used_otherwise(plan);
  Fp8Weights weights;
  for (std::size_t i = 0; i < plan.units.size(); ++i) {
    const MixedPrecisionPolicy& policy = settings.units[i].precision;
    for (const auto& [name, weight, look_up] : plan.units[i].parameters) {
      if (!policy.fp8() || plan.units[i].is_spread ||
          !(name == "weight" || name.ends_with(".weight")) || weight.dim() != 2 ||
          !weight.is_floating_point() || excluded.contains(weight.unsafeGetTensorImpl()) ||
          !has_sizes_for_fp8(weight, settings))
        continue;
      const std::string layer(absl::StripSuffix(absl::StripSuffix(name, "weight"), "."));
      if (policy.fp8()->filter() && !policy.fp8()->filter()(layer)) continue;
      if (policy.param_dtype().value_or(weight.scalar_type()) == at::kDouble)
        throw Error(absl::StrCat("FP8 needs a param_dtype of Float, BFloat16 or Half, and '", name,
                                 "' is Double"));
      weights[weight.unsafeGetTensorImpl()] = policy.fp8()->scaling();
    }
  }
  if (weights.empty())
    throw Error(
        "MixedPrecisionPolicy::fp8 takes no layer. It needs a linear one whose sizes, once it is "
        "cut, are multiples of 16, and which the filter accepts");
  return weights;
}

}  // namespace lockstep::internal
