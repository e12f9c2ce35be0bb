#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <map>
#include <vector>

#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/fsdp/paging/pager.h"

namespace lockstep::internal {

// Gathers this rank's spread experts from their shards. Unlike the pager, it takes no vote: all
// ranks of a stage make these calls together, and so always have the same units.
class ExpertWeights {
 public:
  ExpertWeights(ModelContext& context, Pager& pager) : context_(context), pager_(pager) {}

  void start(int unit);
  // Makes the compute stream wait, and lets operators read the parameters' boxes.
  void open(int unit);
  // Lets go of a unit that was open, unless it is kept until the shards change.
  void finish(int unit);
  void drop_all();
  std::int64_t bytes() const;

 private:
  struct Gathered {
    std::vector<at::Tensor> wholes;  // By the unit's flat.
    Event ready;
  };

  void drop(int unit);

  ModelContext& context_;
  Pager& pager_;
  std::map<int, Gathered> units_;
};

}  // namespace lockstep::internal
