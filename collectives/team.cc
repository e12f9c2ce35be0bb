#include "lockstep/collectives/team.h"

#include <string>
#include <utility>

namespace lockstep::internal {

Team::Team(Runtime& runtime, const std::vector<int>& ranks)
    : runtime_(runtime), transport_(runtime.team_group(ranks)) {
  if (size() == 1) return;
  watch_ = std::make_shared<TeamWatch>(ranks, runtime.connect_part(ranks), runtime.monitor());
  runtime.sequencer().add_watch(watch_);
}

void Team::communicate(std::string_view operation, const at::Tensor& tensor,
                       Collective collective) {
  runtime_.check();
  std::string description = c10::str(operation, " on ", tensor.scalar_type(), tensor.sizes());
  runtime_.sequencer().note_for_team(description, description);
  runtime_.monitor().note(std::move(description));
  const auto task = [&transport = transport_, collective = std::move(collective)](Stream stream) {
    collective(transport, stream);
  };
  runtime_.finish(runtime_.start("team", tensor, task, Stream::kTeam));
}

}  // namespace lockstep::internal
