#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "lockstep/collectives/control/team_watch.h"
#include "lockstep/collectives/runtime.h"

namespace lockstep::internal {

// The ranks that work on one batch. They take one path and join together, or the world fails with
// an error that names them. Calls need the runtime's Lock.
class Team {
 public:
  // Collective over the world, inside a meeting. Each rank lists its own team.
  Team(Runtime& runtime, const std::vector<int>& ranks);

  int rank() const { return transport_.rank(); }
  int size() const { return transport_.size(); }

  // Collective over the team, with no vote: runs `collective`, which works on `tensor`, between
  // what has been computed and what will be. `operation` names it, for errors.
  using Collective = std::function<void(Transport&, Stream)>;
  void communicate(std::string_view operation, const at::Tensor& tensor, Collective collective);

 private:
  Runtime& runtime_;
  Transport& transport_;
  std::shared_ptr<TeamWatch> watch_;  // Null for a team of one.
};

}  // namespace lockstep::internal
