#include "lockstep/fsdp/recompute.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <algorithm>
#include <memory>
#include <set>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/recomputation/segment.h"

namespace lockstep::internal {
namespace {

std::string full_operator_name(const std::string& given) {
  std::string name = given.find("::") == std::string::npos ? "aten::" + given : given;
  thread_local std::set<std::string> known;  // Listing all operators takes a millisecond.
  if (known.contains(name)) return name;
  if (std::ranges::count(c10::Dispatcher::singleton().getAllOpNames(), name,
                         &c10::OperatorName::name) == 0) {
    throw Error("RecomputeOptions::keep names '" + given + "', which is no operator");
  }
  known.insert(name);
  return name;
}

}  // namespace

std::vector<at::Tensor> recompute_list(const RecomputeOptions& options, TensorsFunction function,
                                       const std::vector<at::Tensor>& inputs) {
  std::vector<std::string> kept;
  for (const std::string& name : options.keep()) kept.push_back(full_operator_name(name));
  if (!c10::GradMode::is_enabled()) return function(inputs);
  return std::make_shared<Segment>(std::move(function), std::move(kept))->run_first(inputs);
}

}  // namespace lockstep::internal
