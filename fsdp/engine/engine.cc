#include "lockstep/fsdp/engine/engine.h"

#include <algorithm>
#include <exception>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/fsdp/engine/blend.h"
#include "lockstep/fsdp/engine/summary.h"
#include "lockstep/offload/host_cache.h"

namespace lockstep::internal {
namespace {

// The engine is served until every rank's has gone.
struct Handle {
  explicit Handle(World world) : world(std::move(world)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    Runtime& runtime = WorldAccess::runtime(world);
    const Runtime::Lock lock(runtime);
    if (engine) runtime.sequencer().release(id);
    engine.reset();
  }

  World world;
  std::shared_ptr<Engine> engine;
  ParticipantId id = 0;
};

// Fails the world, naming the first difference, unless every rank has rank 0's lines.
void require_same(Runtime& runtime, const char* mistake, const std::vector<std::string>& mine) {
  Channel& channel = runtime.channel();
  const auto first = decode<std::vector<std::string>>(
      channel.any(runtime.rank() == 0 ? encode(mine) : "", "fully_shard"));
  const auto [theirs, ours] = std::ranges::mismatch(first, mine);
  std::string difference;
  if (theirs != first.end() || ours != mine.end()) {
    difference = absl::StrCat("ranks ", mistake, ": rank 0 has ",
                              theirs == first.end() ? "nothing more" : *theirs, " where rank ",
                              runtime.rank(), " has ", ours == mine.end() ? "nothing more" : *ours);
  }
  difference = channel.any(difference, "fully_shard");
  if (!difference.empty()) runtime.monitor().raise(difference);
}

}  // namespace

std::shared_ptr<Engine> Engine::create(const World& world, const UnitPlan& plan,
                                       const Settings& settings, CallSite site) {
  Runtime& runtime = WorldAccess::runtime(world);

  const auto handle = std::make_shared<Handle>(world);
  const Runtime::Lock lock = runtime.enter();
  std::shared_ptr<Engine> result;
  runtime.sequencer().meet_to_create("fully_shard()", site, [&] {
    require_same(runtime, "built different models", internal::describe(plan));
    require_same(runtime, "chose different options", settings.describe(plan));
    handle->engine = std::make_shared<Engine>(runtime, plan, settings);
    handle->id = handle->engine->context_.id = runtime.sequencer().add(handle->engine);
    result = std::shared_ptr<Engine>(handle, handle->engine.get());
    result->take_over(result);
  });
  if (settings.caches_host_memory && runtime.device().is_cpu()) install_host_cache();
  return result;
}

Engine::Engine(Runtime& runtime, const UnitPlan& plan, const Settings& settings)
    : context_(runtime, plan, settings),
      local_tensors_(runtime, plan),
      state_{context_, shards_, local_tensors_, plan.names, plan.module} {
  if (settings.expert.size() > 1) {
    experts_ = std::make_unique<ExpertServer>(context_, plan, pager_, staging_, reducer_, ledger_);
    paged_.experts = experts_.get();
  }
  const int stages = settings.pipeline.size();
  if (stages > 1)
    neighbours_.emplace(runtime, ranks_along(settings.rank, {settings.pipeline}),
                        /*is_ring=*/std::ssize(settings.leg_sizes) > stages);
}

Engine::~Engine() {
  const Monitor::Unheard unheard;
  try {
    // The memory goes back to an allocator that knows of the compute stream alone.
    for (const Stream stream : kSideStreams) {
      context_.streams.follow(Stream::kCompute, stream, Edge::kBufferFreed);
    }
    // Host memory goes back to the system, which knows of no stream.
    if (context_.settings.tiers.state != Tier::kDevice) context_.streams.drain();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The world has failed, and its collectives have been aborted.
  }
}

Ledger::All Engine::all_ledgers() const {
  Ledger::All ledgers;
  for (const auto& [id, participant] : runtime().sequencer().participants()) {
    if (auto* engine = dynamic_cast<Engine*>(participant.get())) ledgers[id] = &engine->ledger_;
  }
  return ledgers;
}

void Engine::take_over(const std::shared_ptr<Engine>& handle) {
  const std::shared_ptr<PagedModel> paged(handle, &paged_);
  placeholders_ = std::make_unique<Placeholders>(layout(), paged, runtime().device());
  paged_.placeholders = placeholders_.get();
  shards_.take_from_module(paged);
  context_.share_generators();
  context_.context_axis->reduced_parameter = [this](const at::Tensor& view) {
    if (!is_paged(view) || PagedStorage::of(view).model().get() != &paged_) return at::Tensor();
    return layout()
        .parameters[layout().parameter_at(PagedStorage::of(view).flat(), view.storage_offset())]
        .tensor;
  };
  local_tensors_.start();
  tracker_.tap_parameters(handle);
  placeholders_->take_cleared();
  listener_ = BackwardListener::start([alive = std::weak_ptr(handle)] {
    if (const std::shared_ptr<Engine> engine = alive.lock()) engine->hear_backward();
  });
}

void Engine::hear_backward() {
  const Runtime::Lock lock(runtime());
  if (placeholders_->has_cleared()) {
    has_backward_after_clearing_ = true;
  } else {
    ledger_.note_any_backward();
  }
}

std::string Engine::summary() const { return summarize(context_); }

ShardStats Engine::stats() const {
  ShardStats stats = context_.counters;
  for (const Flat& flat : layout().flats) {
    stats.parameter_bytes += flat.shard.bytes();
    stats.rounded_bytes += flat.rounded_shard.bytes();
  }
  stats.gradient_bytes = sums_.bytes();
  stats.resharded_bytes = pager_.resharded_bytes();
  stats.gathered_bytes = pager_.resident_bytes() + (experts_ ? experts_->gathered_bytes() : 0);
  stats.unreduced_bytes = staging_.unreduced_bytes();
  stats.buffer_bytes = context_.pool.allocated_bytes();
  stats.swap_bytes = context_.offloader->swap_bytes();
  stats.staging_bytes = context_.offloader->staging_bytes();
  for (const AxisRef& axis : {context_.tensor_axis, context_.context_axis}) {
    stats.team_collectives += axis->collectives;
    stats.team_traffic_bytes += axis->traffic_bytes;
    for (const auto& [name, bytes] : axis->gathered_for)
      stats.operators_without_rule[name] += bytes;
  }
  return stats;
}

std::vector<NamedTensor> Engine::trained_local_tensors() {
  std::vector<NamedTensor> tensors = local_tensors_.list();
  if (context_.settings.pipeline.size() == 1 || tensors.empty()) return tensors;
  runtime().sequencer().request(
      context_.request(Action::kCopyBuffers, 0, 0, Direction::kForward), [&] {
        tensors = c10::fmap(local_tensors_.choose(0), [](const auto& each) { return each.chosen; });
      });
  return tensors;
}

void Engine::begin_weighted_backward(double weight) {
  runtime().sequencer().catch_up();
  if (context_.tensor_axis->members() * context_.context_axis->members() > 1) {
    runtime().sequencer().note_for_team(encode(weight),
                                        absl::StrCat("a backward of weight ", weight));
  }
  ledger_.begin_weighted_backward(weight);
}

void Engine::meet_team(const std::string& call, CallSite site) {
  const Settings& settings = context_.settings;
  Meeting meeting = context_.meeting(Call::kPipeline, call, call);
  meeting.members =
      ranks_along(settings.rank, {settings.pipeline, settings.context, settings.tensor});
  std::ranges::sort(meeting.members);
  meeting.advice = "All stages of a pipeline need the same call, and as many micro-batches.";
  runtime().sequencer().meet(meeting, site, [](const Attendance& /*attendance*/) {});
}

void Engine::zero_grad(const std::vector<int>& parameters, CallSite site) {
  meet(zero_grad_of(parameters), site);
}

void Engine::sync_gradients(CallSite site) {
  meet(context_.meeting(Call::kSync, "sync_gradients()"), site);
}

at::Tensor Engine::clip_grad_norm(const std::vector<int>& parameters, double max_norm,
                                  double norm_type, CallSite site) {
  return meet(
      context_.meeting(Call::kClip,
                       absl::StrCat("clip_grad_norm_(", describe(parameters), ", ", max_norm,
                                    norm_type == 2 ? "" : absl::StrCat(", ", norm_type), ")"),
                       abbreviate(parameters), max_norm, norm_type),
      site);
}

void Engine::clip_grad_value(const std::vector<int>& parameters, double limit, CallSite site) {
  meet(context_.meeting(Call::kClamp,
                        absl::StrCat("clip_grad_value_(", describe(parameters), ", ", limit, ")"),
                        abbreviate(parameters), limit),
       site);
}

void Engine::replace_gradient(int parameter, const at::Tensor& values, CallSite site) {
  runtime().sequencer().meet(
      context_.meeting(Call::kEditGradient,
                       absl::StrCat("edit_gradient('", layout().parameters[parameter].name, "')"),
                       parameter),
      site,
      [&](const Attendance& attendance) { gradients_.replace(attendance, parameter, values); },
      [this] { return tally(); });
}

void Engine::lerp(Engine& end, double weight, CallSite site) {
  check_blend(state_, end.state_);
  meet(context_.meeting(Call::kLerp,
                        absl::StrCat("lerp_(model #", end.context_.id, ", ", weight, ")"),
                        end.context_.id, weight),
       site);
}

at::Tensor Engine::full_gradient(int parameter, CallSite site) {
  return meet(
      context_.meeting(Call::kGradient,
                       absl::StrCat("full_gradient('", layout().parameters[parameter].name, "')"),
                       parameter),
      site);
}

void Engine::set_divide_factor(std::optional<double> factor, CallSite site) {
  meet(context_.meeting(
           Call::kDivide,
           absl::StrCat("set_gradient_divide_factor(", factor ? absl::StrCat(*factor) : "", ")"),
           factor.value_or(0)),
       site);
}

bool Engine::step(const Attendance& attendance, const std::vector<int>& parameters,
                  UpdateTraits traits, Update update) {
  shards_.check_changeable();
  const std::vector<Ledger::Share> shares = gradients_.complete(attendance);
  const bool skipped = std::ranges::all_of(parameters, [&](int i) { return shares[i].weightless; });
  const std::vector<Gradient> ready = gradients_.of(parameters, shares);
  Uses uses;
  for (const Gradient& gradient : ready) uses.writes.push_back(gradient.sum.use());
  std::set<int> changed_flats;
  for (const int index : parameters) {
    if (!traits.changes_all && !shares[index].scale) continue;
    const Parameter& parameter = layout().parameters[index];
    const Flat& flat = layout().flats[parameter.flat];
    uses.writes.insert(uses.writes.end(), {flat.shard.use(), flat.sent_shard().use()});
    if (!traits.rounds) changed_flats.insert(parameter.flat);
    // A graph from before the step must refuse to run backward, as it does in plain libtorch.
    if (shares[index].scale) parameter.tensor.unsafeGetTensorImpl()->bump_version();
  }
  shards_.change("step", uses, {changed_flats.begin(), changed_flats.end()}, [&] {
    if (!skipped) update(ready);
  });
  gradients_.clear(parameters);
  // Backwards that did not reach another optimizer's parameters must not dilute a later one that
  // does.
  std::vector<int> unreached = all_indices(layout().parameter_count());
  std::erase_if(unreached, [&](int i) { return shares[i].reached; });
  ledger_.clear(unreached);
  local_tensors_.note_step();
  age_host_cache();
  return !skipped;
}

void Engine::attend(const Meeting& meeting, const Attendance& attendance) {
  perform(meeting, attendance);
}

void Engine::serve(const Request& request) {
  const int subject = static_cast<int>(request.subject);
  switch (static_cast<Action>(request.action)) {
    case Action::kGather:
      pager_.serve(subject);
      break;
    case Action::kReduce:
      reducer_.serve(subject, Reducer::Reach::kEveryRank);
      break;
    case Action::kReduceWithinReplica:
      reducer_.serve(subject, Reducer::Reach::kThisReplica);
      break;
    case Action::kCopyMaster:
      shards_.serve_copy(subject);
      break;
    case Action::kCopyBuffers:
      local_tensors_.choose(0);
      break;
    case Action::kSendTokens:
    case Action::kSendGradients:
    case Action::kSendInputGradients:
    case Action::kPipelineWithExperts:
      experts_->serve(request);
      break;
  }
}

std::string Engine::describe(const Request& request) const {
  const std::size_t subject = request.subject;
  switch (static_cast<Action>(request.action)) {
    case Action::kGather:
      return "a gather of " + layout().units.at(subject).name;
    case Action::kCopyMaster:
      return absl::StrCat("a copy of '", layout().parameters.at(subject).name, "'");
    case Action::kCopyBuffers:
      return "a copy of the buffers";
    case Action::kSendTokens:
      return "a forward of the experts of " +
             layout().units.at(ExpertServer::unit_of(request)).name;
    case Action::kSendGradients:
    case Action::kSendInputGradients:
      return "a backward of the experts of " +
             layout().units.at(ExpertServer::unit_of(request)).name;
    case Action::kPipelineWithExperts:
      return "a Pipeline's call";
    case Action::kReduce:
    case Action::kReduceWithinReplica:
      break;
  }
  return "a reduce of " + layout().units[layout().flats.at(subject).unit].name;
}

void Engine::catch_up() {
  const std::vector<int> cleared = placeholders_->take_cleared();
  const bool has_backward = std::exchange(has_backward_after_clearing_, false);
  if (!cleared.empty()) meet(zero_grad_of(cleared), kUnknownSite);
  if (has_backward) ledger_.note_any_backward();
  if (runtime().on_training_thread()) listener_->follow_this_thread();
}

void Engine::end_join(int last_joiner) { local_tensors_.unify_buffers(last_joiner); }

Meeting Engine::zero_grad_of(const std::vector<int>& parameters) const {
  return context_.meeting(Call::kZeroGrad, absl::StrCat("zero_grad(", describe(parameters), ")"),
                          abbreviate(parameters));
}

std::vector<int> Engine::abbreviate(const std::vector<int>& parameters) const {
  return parameters.size() == layout().parameters.size() ? std::vector<int>() : parameters;
}

std::vector<int> Engine::expand(std::vector<int> parameters) const {
  return parameters.empty() ? all_indices(layout().parameter_count()) : std::move(parameters);
}

std::string Engine::describe(const std::vector<int>& parameters) const {
  if (abbreviate(parameters).empty()) return "all parameters";
  return absl::StrCat("'", layout().parameters[parameters.front()].name, "' and ",
                      parameters.size() - 1, " more");
}

at::Tensor Engine::meet(const Meeting& meeting, CallSite site) {
  at::Tensor result;
  runtime().sequencer().meet(
      meeting, site, [&](const Attendance& attendance) { result = perform(meeting, attendance); },
      [this] { return tally(); });
  return result;
}

at::Tensor Engine::perform(const Meeting& meeting, const Attendance& attendance) {
  WireReader arguments(meeting.arguments);
  switch (static_cast<Call>(meeting.kind)) {
    case Call::kZeroGrad:
      gradients_.clear(expand(arguments.next<std::vector<int>>()));
      break;
    case Call::kSync:
      gradients_.complete(attendance);
      break;
    case Call::kClip: {
      const std::vector<int> parameters = expand(arguments.next<std::vector<int>>());
      const auto max_norm = arguments.next<double>();
      return gradients_.clip(attendance, parameters, max_norm, arguments.next<double>());
    }
    case Call::kClamp: {
      const std::vector<int> parameters = expand(arguments.next<std::vector<int>>());
      gradients_.clamp(attendance, parameters, arguments.next<double>());
      break;
    }
    case Call::kEditGradient:
      gradients_.replace(attendance, arguments.next<int>(), {});
      break;
    case Call::kLerp: {
      const auto end =
          runtime().sequencer().find(arguments.next<ParticipantId>(), meeting.description);
      blend(state_, dynamic_cast<Engine&>(*end).state_, arguments.next<double>());
      break;
    }
    case Call::kGradient:
      return gradients_.whole(attendance, arguments.next<int>());
    case Call::kDivide: {
      const auto factor = arguments.next<double>();
      gradients_.set_divide_factor(factor > 0 ? std::optional(factor) : std::nullopt);
      break;
    }
    case Call::kPipeline:
      throw Error(absl::StrCat("it has joined, but ", attendance.active.describe(),
                               " of its team went on to ", meeting.description,
                               ". All stages of a pipeline join together"));
    case Call::kRead:
    case Call::kWrite:
    case Call::kWriteSpread:
      shards_.attend(meeting, attendance);
      break;
  }
  return {};
}

}  // namespace lockstep::internal
