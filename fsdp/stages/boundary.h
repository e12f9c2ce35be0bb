// Tensors that go from one stage to the next. Of a cut one, each rank sends its part to the rank
// that has the same place in the next stage.

#pragma once

#include <ATen/core/Tensor.h>
#include <memory>
#include <vector>

#include "lockstep/collectives/neighbours.h"
#include "lockstep/fsdp/engine/paged_model.h"

namespace lockstep::internal {

// What a leg keeps of its results, which is not their memory.
class Departure {
 public:
  Departure(const std::vector<at::Tensor>& results, c10::Device device);

  Neighbours::Message take_message() { return std::move(message_); }
  // A scalar whose backward gives the results these gradients, one for each or undefined.
  at::Tensor root_for(std::vector<at::Tensor> gradients) const;

 private:
  Neighbours::Message message_;
  std::shared_ptr<std::vector<at::Tensor>> gradients_;
  at::Tensor root_;
};

// A leg's inputs. They are no leaves, so they can be written in place.
class Landing {
 public:
  Landing(const Neighbours::Message& message, const PagedModel& model);

  std::vector<at::Tensor> take_tensors() { return std::move(tensors_); }
  // After backward.
  Neighbours::Message gradients() const;

 private:
  std::vector<at::Tensor> tensors_;
  std::vector<at::Tensor> leaves_;
};

}  // namespace lockstep::internal
