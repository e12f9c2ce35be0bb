#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <vector>

#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// The way of one call's rows among the ranks that a layer's experts are spread over. All of its
// calls are collective over those ranks.
class RowExchange {
 public:
  // `counts` is as in Routing. This waits for the device.
  RowExchange(ModelContext& context, Transport& group, const at::Tensor& counts);

  // The rows of each of this rank's experts, from all ranks.
  const std::vector<std::int64_t>& local_counts() const { return local_counts_; }

  // From this rank's rows to those of its experts, and back. Both are sorted by expert.
  at::Tensor to_experts(const at::Tensor& rows) const;
  at::Tensor from_experts(const at::Tensor& rows) const;

 private:
  at::Tensor exchange(const at::Tensor& rows, at::IntArrayRef sent, at::IntArrayRef received) const;

  ModelContext* context_;
  Transport* group_;
  std::vector<std::int64_t> sent_;  // By rank.
  std::vector<std::int64_t> received_;
  std::vector<std::int64_t> local_counts_;
  // Rows arrive by rank. These give each sorted row's place among those, and the reverse.
  at::Tensor sorting_;
  at::Tensor unsorting_;
};

}  // namespace lockstep::internal
