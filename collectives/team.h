#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <memory>
#include <vector>

#include <string>
#include "lockstep/collectives/control/team_watch.h"
#include "lockstep/collectives/runtime.h"

namespace lockstep::internal {

// Ranks that work on one batch. They take one path and join together, or the world fails with
// an error that names them. Calls need the runtime's Lock.
class Team {
 public:
  // Collective over the world, inside a meeting. Each rank lists its own team.
  Team(Runtime& runtime, const std::vector<int>& ranks);

  int rank() const { return transport_.rank(); }
  int size() const { return transport_.size(); }

  // Collective over the team, with no vote: starts `collective`, which works on `operands`, after
  // what has been computed. Teammates must give the same `description`. Keep the operands until
  // Runtime::finish has been given the event.
  using Collective = std::function<void(Transport&, Stream)>;
  Event start(std::string description, at::TensorList operands, Collective collective);

 private:
  Runtime& runtime_;
  Transport& transport_;
  std::shared_ptr<TeamWatch> watch_;  // Null for a team of one.
};

}  // namespace lockstep::internal
