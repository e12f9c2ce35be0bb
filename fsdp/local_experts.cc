#include "lockstep/fsdp/local_experts.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/operators/common.h"
#include "lockstep/operators/grouped_linear.h"
#include "lockstep/operators/routing.h"

namespace lockstep {
namespace {

// On other GPUs libtorch's waits for the device, and then loops.
bool has_grouped_product(c10::Device device, std::size_t groups) {
  if (device.is_cpu()) return true;
  static const int generation = internal::compute_capability(device) / 10;
  return (generation == 9 || generation == 10) && groups < 1024;
}

}  // namespace

LocalExperts::LocalExperts(std::vector<ExpertWeight> weights, std::vector<std::int64_t> counts)
    : weights_(std::move(weights)), counts_(std::move(counts)) {
  const c10::Device device = weights_.at(0).values.device();
  std::vector<std::int64_t> ends;
  if (has_grouped_product(device, counts_.size()))
    std::partial_sum(counts_.begin(), counts_.end(), std::back_inserter(ends));
  ends_ = internal::index_tensor(ends, device);
}

at::Tensor LocalExperts::linear(const at::Tensor& rows, const std::string& weight) const {
  const at::Tensor& values = find(weight);
  const internal::Requirements require("Experts");
  require(values.dim() == 3, "[experts, outputs, inputs] for '", weight, "', not ", values.sizes());
  const std::int64_t count = std::reduce(counts_.begin(), counts_.end());
  require(rows.defined() && rows.sizes().equals({count, values.size(2)}), "rows of shape [", count,
          ", ", values.size(2), "] for '", weight, "', not ", rows.sizes());
  return internal::grouped_linear(rows, values, counts_, ends_);
}

at::Tensor LocalExperts::by_row(const std::string& weight) const {
  return find(weight).repeat_interleave(internal::index_tensor(counts_, ends_.device()), 0,
                                        std::reduce(counts_.begin(), counts_.end()));
}

const at::Tensor& LocalExperts::find(const std::string& weight) const {
  const auto found = std::ranges::find(weights_, weight, &ExpertWeight::name);
  internal::Requirements("Experts")(found != weights_.end(), "a weight named '", weight, "'");
  return found->values;
}

}  // namespace lockstep
