#include "lockstep/fsdp/local_experts.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lockstep/operators/common.h"
#include "lockstep/operators/grouped_linear.h"
#include "lockstep/operators/routing.h"

namespace lockstep {

LocalExperts::LocalExperts(std::vector<ExpertWeight> weights, std::vector<std::int64_t> counts)
    : weights_(std::move(weights)), counts_(std::move(counts)) {
  std::vector<std::int64_t> ends(counts_.size());
  std::partial_sum(counts_.begin(), counts_.end(), ends.begin());
  ends_ = internal::index_tensor(ends, weights_.at(0).values.device());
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
