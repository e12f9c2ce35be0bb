#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <limits>
#include <vector>

#include "lockstep/fsdp/cuts/cut.h"
#include "lockstep/fsdp/cuts/team_axis.h"

namespace lockstep::internal {

// As in AttentionOptions. No sequence may run on into the next row.
struct RingSettings {
  bool is_causal = true;
  std::vector<std::int64_t> lengths{};
  std::int64_t window = std::numeric_limits<std::int64_t>::max();
  double scale = 1;
  double soft_cap = 0;
  double dropout = 0;
};

// Attention over `length` tokens that are cut, for any number of heads. Keys and values go round
// the ranks, so none holds more than two ranks' share. The parts are [tokens, batch, heads, size].
//
// Meanwhile each rank has one early and one late stretch of the tokens, so that a causal mask gives
// all the same work. It can be differentiated once.
at::Tensor ring_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const AxisRef& axis, const Cut& cut, std::int64_t length,
                          const RingSettings& settings);

}  // namespace lockstep::internal
