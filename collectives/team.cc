#include "lockstep/collectives/team.h"

#include <string>
#include <utility>

namespace lockstep::internal {

Team::Team(Runtime& runtime, const std::vector<int>& ranks)
    : runtime_(runtime), transport_(runtime.group_for("team", ranks)) {
  if (size() == 1) return;
  watch_ = std::make_shared<TeamWatch>(ranks, runtime.connect_part(ranks), runtime.monitor());
  runtime.sequencer().add_watch(watch_);
}

Event Team::start(std::string description, at::TensorList operands, Collective collective) {
  runtime_.check();
  if (watch_) watch_->note(description, description);
  runtime_.monitor().note(std::move(description));
  const auto task = [&transport = transport_, collective = std::move(collective)](Stream stream) {
    collective(transport, stream);
  };
  return runtime_.start("team", operands, task, Stream::kTeam);
}

}  // namespace lockstep::internal
