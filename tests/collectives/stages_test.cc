// Requests are voted on by a stage alone, while meetings stay world-wide.

#include <ATen/ATen.h>
#include <memory>

#include "lockstep/collectives/world_access.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using internal::Request;
using internal::Runtime;

// Each request sums over the stage: the requesters' subjects, and zero from those that serve.
class Summer final : public internal::Participant {
 public:
  Summer(Runtime& runtime, const std::vector<int>& stage)
      : runtime_(runtime), group_(runtime.group(stage)) {}

  void attend(const internal::Meeting& /*meeting*/,
              const internal::Attendance& /*attendance*/) override {}
  void serve(const Request& /*request*/) override { add(0); }

  void add(std::uint32_t value) {
    const at::Tensor sum = at::full({1}, static_cast<double>(value), runtime_.device());
    runtime_.communicate("sum", sum, [this, sum](internal::Stream stream) {
      group_.all_reduce(stream, sum, ReduceOp::kSum);
    });
    sums.push_back(sum.item<int>());
  }

  std::vector<int> sums;

 private:
  Runtime& runtime_;
  internal::Transport& group_;
};

TEST(Stages, OneVotesWhileTheOtherWaitsForItsResult) {
  on_ranks(4, [](const World& world) {
    Runtime& runtime = internal::WorldAccess::runtime(world);
    const int stage = world.rank() / 2;
    const int pipeline = world.rank() % 2;
    const std::vector<int> stage_ranks{2 * stage, (2 * stage) + 1};
    const Runtime::Lock lock = runtime.enter();
    internal::Sequencer& sequencer = runtime.sequencer();
    std::shared_ptr<Summer> summer;
    internal::ParticipantId id = 0;
    sequencer.meet_to_create("stages", CallSite::current(), [&] {
      runtime.divide_into_stages(stage_ranks);
      summer = std::make_shared<Summer>(runtime, stage_ranks);
      id = sequencer.add(summer);
    });
    internal::Transport& along_pipeline = runtime.group_for("team", {pipeline, pipeline + 2});
    const auto hand_over = [&] {
      const at::Tensor token = at::full({1}, stage == 0 ? 7 : 0, world.device());
      runtime.finish(runtime.start(
          "hand over", token,
          [&, token](internal::Stream stream) { along_pipeline.broadcast(stream, token, 0); },
          internal::Stream::kTeam));
      EXPECT_EQ(token.item<int>(), 7);
    };
    const auto request = [&](std::uint32_t subject) {
      sequencer.request({.owner = id, .subject = subject}, [&] { summer->add(subject); });
    };

    // The later steps are agreed ahead, each stage on a list of its own.
    for (int step = 0; step < 5; ++step) {
      summer->sums.clear();
      if (stage == 1) hand_over();
      request(1 + stage);
      if (stage == 0) hand_over();
      // Its stage serves this from inside the barrier.
      if (world.rank() == 3) request(5);
      world.barrier();
      EXPECT_EQ(summer->sums, stage == 0 ? (std::vector{2}) : (std::vector{4, 5}));
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
