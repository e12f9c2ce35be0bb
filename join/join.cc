#include "lockstep/join/join.h"

#include <c10/core/AutogradState.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/world_access.h"

namespace lockstep {
namespace {

using internal::Attendance;
using internal::Meeting;
using internal::Runtime;

// A notification is a meeting whose kind is the Joinable's place in the list.
struct Hooks final : internal::Participant {
  void attend(const Meeting& meeting, const Attendance& /*attendance*/) override {
    const c10::AutoGradMode as_the_user_left_it(grad_enabled);
    // This thread holds the runtime's lock, so a backward on autograd's device threads would wait
    // for ever.
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    const absl::Cleanup restore = [&autograd, before = autograd.get_multithreading_enabled()] {
      autograd.set_multithreading_enabled(before);
    };
    autograd.set_multithreading_enabled(false);
    list.at(meeting.kind)->main_hook();
  }

  std::vector<std::unique_ptr<JoinHook>> list;
  bool grad_enabled = true;
};

std::string describe(const JoinOptions& options, std::size_t joinables) {
  return absl::StrCat(
      "Join(", joinables, " joinables",
      options.throw_on_early_termination() ? ", throw_on_early_termination" : "",
      options.divide_by_initial_world_size() ? ", divide_by_initial_world_size" : "", ")");
}

}  // namespace

class Join::Impl {
 public:
  explicit Impl(World world) : world(std::move(world)) {}
  Runtime& runtime() const { return internal::WorldAccess::runtime(world); }
  // False once finished, and after an EarlyTermination.
  bool is_open() const {
    const auto& rules = runtime().sequencer().join();
    return rules && rules->owner == id;
  }

  World world;
  bool enabled = false;
  std::vector<Joinable*> joinables;
  std::shared_ptr<Hooks> hooks = std::make_shared<Hooks>();
  internal::ParticipantId id = 0;
  int exceptions_at_start = std::uncaught_exceptions();
};

Join::Join(const World& world, const JoinOptions& options, CallSite site)
    : Join(world, {}, options, site) {}

Join::Join(const World& world, const std::vector<Joinable*>& joinables, const JoinOptions& options,
           CallSite site)
    : impl_(std::make_unique<Impl>(world)) {
  if (!options.enable()) return;
  for (Joinable* joinable : joinables) {
    if (joinable == nullptr || std::ranges::count(joinables, joinable) > 1) {
      throw Error("a Join's list of joinables holds a null pointer, or the same object twice");
    }
    impl_->hooks->list.push_back(joinable->join_hook());
    if (!impl_->hooks->list.back()) throw Error("Joinable::join_hook() returned null");
  }

  const Runtime::Lock lock = impl_->runtime().enter();
  internal::Sequencer& sequencer = impl_->runtime().sequencer();
  if (sequencer.join()) throw Error("this world is inside a Join already; finish() that one first");
  sequencer.meet_to_create(describe(options, joinables.size()), site, [&] {
    impl_->id = sequencer.add(impl_->hooks);
    sequencer.begin_join(
        {impl_->id, options.throw_on_early_termination(), options.divide_by_initial_world_size()});
  });
  impl_->enabled = true;
  impl_->joinables = joinables;
  for (Joinable* joinable : joinables) joinable->join_ = this;
}

Join::~Join() {
  if (!impl_->enabled) return;
  for (Joinable* joinable : impl_->joinables) {
    if (joinable->join_ == this) joinable->join_ = nullptr;
  }
  Runtime& runtime = impl_->runtime();
  const Runtime::Lock lock(runtime);
  runtime.sequencer().remove(impl_->id);
  if (!impl_->is_open()) return;
  // A catch block further up may yet pass the exception's message to World::abort.
  const bool unwinding = std::uncaught_exceptions() > impl_->exceptions_at_start;
  runtime.monitor().fail_provisionally(absl::StrCat(
      "rank ", runtime.rank(), " failed: ",
      unwinding ? "an exception left its Join" : "it destroyed its Join without calling finish()"));
}

int Join::finish(CallSite site) {
  if (!impl_->enabled) return impl_->world.size() - 1;
  Runtime& runtime = impl_->runtime();
  impl_->hooks->grad_enabled = c10::GradMode::is_enabled();
  const internal::JoinOutcome outcome = [&] {
    const Runtime::Lock lock = runtime.enter();
    if (!impl_->is_open()) throw Error("this Join is over; make a new one for each epoch");
    return runtime.sequencer().finish_join(site);
  }();
  for (const auto& hook : impl_->hooks->list) hook->post_hook(outcome.is_last_joiner);
  return outcome.last_joiner;
}

void Join::notify_join_context(Joinable& joinable, CallSite site) {
  if (joinable.join_ == nullptr) return;
  const Impl& join = *joinable.join_->impl_;
  const Runtime::Lock lock = join.runtime().enter();
  if (!join.is_open()) return;
  const auto place = static_cast<std::uint32_t>(std::ranges::find(join.joinables, &joinable) -
                                                join.joinables.begin());
  join.runtime().sequencer().meet(
      Meeting::of(join.id, place, absl::StrCat("notify_join_context(joinable ", place, ")")), site,
      [](const Attendance& /*attendance*/) {});
}

}  // namespace lockstep
