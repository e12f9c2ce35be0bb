#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <span>
#include <vector>

#include <cstddef>
#include "absl/functional/function_ref.h"
#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/layout/part.h"

namespace lockstep::internal {

// One tensor's elements, on their way from the ranks that have them to those that want them. Ranks
// are numbered as in the group.
struct Transfer {
  struct Source {
    int rank;
    Part part;
  };

  // No element or rank comes twice, and they cover what is wanted.
  std::vector<Source> sources;
  std::function<Part(int rank)> wanted_by;
  at::ScalarType dtype;
  // Called if this rank is a source, for its part. No other stream may be using that.
  std::function<at::Tensor()> give{};
};

// Collective over `group`, whose ranks have agreed on the same transfers. Calls `deliver` with each
// one's index and the elements that this rank wants of it, on the world's device. They may be a
// view of what it gave. Only a few transfers are in memory at once.
//
// Initialisation, writes to parameters, whole copies, saves and loads all move their data this way.
using Deliver = absl::FunctionRef<void(std::size_t, const at::Tensor&)>;
void redistribute(Runtime& runtime, Transport& group, std::span<const Transfer> transfers,
                  Deliver deliver);
at::Tensor redistribute(Runtime& runtime, Transport& group, const Transfer& transfer);

// The same, from one rank to all. Overwrites a contiguous tensor on the world's device.
void broadcast(Runtime& runtime, Transport& group, const at::Tensor& tensor, int root);

}  // namespace lockstep::internal
