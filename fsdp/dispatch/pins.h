#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "absl/container/inlined_vector.h"
#include "lockstep/fsdp/engine/paged_model.h"

namespace lockstep::internal {

// Keeps the units behind some paged tensors, of any models, resident and open while it lives. It
// takes the runtime's Lock only briefly, so an operator may use worker threads meanwhile.
class Pins {
 public:
  struct Group {
    std::shared_ptr<PagedModel> model;
    absl::InlinedVector<int, 2> units;
  };

  Pins() = default;
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins();

  // Notes a tensor that is_paged(). Throws if it is a gradient's placeholder.
  void add(const at::Tensor& tensor);

  enum class Purpose : std::uint8_t {
    kOperator,  // A step along the model, from which prefetching learns.
    kScope,     // Only starts the gathers.
  };
  // Gathers everything that was added. Call it once.
  void acquire(Purpose purpose);

  std::span<const Group> groups() const { return groups_; }

 private:
  absl::InlinedVector<Group, 1> groups_;
  std::size_t pinned_groups_ = 0;
};

// Throws unless this thread is the one that trains, or works for autograd.
void check_thread(const Runtime& runtime);

}  // namespace lockstep::internal
