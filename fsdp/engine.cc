#include "lockstep/fsdp/engine.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <exception>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/fsdp/shard_io.h"
#include "lockstep/offload/host_cache.h"

namespace lockstep::internal {
namespace {

// This rank's use of an engine.
struct Use {
  explicit Use(World world) : world(std::move(world)) {}
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() {
    Runtime& runtime = WorldAccess::runtime(world);
    const Runtime::Lock lock(runtime);
    if (engine) runtime.sequencer().release(engine->context().id);
    engine.reset();
  }

  World world;
  std::shared_ptr<Engine> engine;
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

Ledger::All ledgers_of(Runtime& runtime) {
  Ledger::All ledgers;
  for (const auto& [id, participant] : runtime.sequencer().participants()) {
    if (auto* engine = dynamic_cast<Engine*>(participant.get())) ledgers[id] = &engine->ledger();
  }
  return ledgers;
}

}  // namespace

std::vector<int> all_indices(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

std::shared_ptr<Engine> Engine::create(const World& world, const UnitPlan& plan,
                                       const ShardOptions& options, CallSite site) {
  Runtime& runtime = WorldAccess::runtime(world);
  const Settings settings(options, plan, world);
  const auto use = std::make_shared<Use>(world);
  const Runtime::Lock lock = runtime.enter();
  std::shared_ptr<Engine> result;
  runtime.sequencer().meet_to_create("fully_shard()", site, [&] {
    require_same(runtime, "built different models", internal::describe(plan));
    require_same(runtime, "chose different options", settings.describe(plan));
    use->engine = std::make_shared<Engine>(runtime, plan, settings);
    use->engine->context_.id = runtime.sequencer().add(use->engine);
    result = std::shared_ptr<Engine>(use, use->engine.get());
    result->take_over(result);
  });
  if (options.cache_host_memory() && runtime.device().is_cpu()) install_host_cache();
  return result;
}

Engine::Engine(Runtime& runtime, const UnitPlan& plan, const Settings& settings)
    : context_(runtime, plan, settings),
      local_tensors_(runtime, plan),
      names_(plan.names),
      pager_(context_),
      reducer_(context_),
      ledger_(context_.layout.parameter_count(), [&runtime] { return ledgers_of(runtime); }),
      gradients_(context_, reducer_, ledger_),
      tracker_(context_, pager_, reducer_, ledger_, local_tensors_) {}

Engine::~Engine() {
  try {
    // The memory goes back to an allocator that knows of the compute stream alone.
    for (const Stream stream : {Stream::kGather, Stream::kReduce, Stream::kFetch, Stream::kStore}) {
      context_.streams.follow(Stream::kCompute, stream, Edge::kBufferFreed);
    }
    // Host memory goes back to the system, which knows of no stream.
    if (context_.settings.tiers.state != Tier::kDevice) context_.streams.drain();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The world has failed, and its collectives have been aborted.
  }
}

void Engine::take_over(const std::weak_ptr<Engine>& self) {
  placeholders_ = std::make_unique<Placeholders>(layout(), self, runtime().device());
  take_over_parameters(context_, self);
  pager_.gatherer().end_update();
  local_tensors_.start();
  tracker_.tap_parameters(self);
  placeholders_->take_cleared();
}

std::vector<NamedTensor> Engine::names() const {
  std::vector<NamedTensor> names;
  for (const NamedTensor& named : names_) names.push_back(named.now());
  return names;
}

ShardStats Engine::stats() const {
  ShardStats stats = context_.counters;
  for (const Flat& flat : layout().flats) {
    stats.parameter_bytes += flat.shard.bytes();
    stats.rounded_bytes += flat.rounded_shard.bytes();
  }
  stats.gradient_bytes = reducer_.sum_bytes();
  stats.resharded_bytes = pager_.gatherer().resharded_bytes();
  stats.gathered_bytes = pager_.resident_bytes();
  stats.unreduced_bytes = reducer_.unreduced_bytes();
  stats.buffer_bytes = context_.pool.allocated_bytes();
  stats.swap_bytes = context_.offloader->swap_bytes();
  stats.staging_bytes = context_.offloader->staging_bytes();
  return stats;
}

at::Tensor Engine::fetch(int parameter) {
  const Parameter& wanted = layout().parameters[parameter];
  if (context_.shard_group.size() == 1) return assemble_master(wanted.flat, wanted.range);
  at::Tensor values;
  runtime().sequencer().request(
      context_.request(Action::kFetch, parameter, layout().flat_of(parameter).unit,
                       Direction::kForward),
      [&] { values = assemble_master(wanted.flat, wanted.range); });
  return values;
}

void Engine::zero_grad(const std::vector<int>& parameters, CallSite site) {
  hold(meeting(Call::kZeroGrad, encode(abbreviate(parameters)),
               absl::StrCat("zero_grad(", describe(parameters), ")")),
       site);
}

void Engine::sync_gradients(CallSite site) {
  hold(meeting(Call::kSync, "", "sync_gradients()"), site);
}

at::Tensor Engine::clip_grad_norm(const std::vector<int>& parameters, double max_norm,
                                  CallSite site) {
  return hold(meeting(Call::kClip, encode(abbreviate(parameters), max_norm),
                      absl::StrCat("clip_grad_norm_(", describe(parameters), ", ", max_norm, ")")),
              site);
}

at::Tensor Engine::full_gradient(int parameter, CallSite site) {
  return hold(meeting(Call::kGradient, encode(parameter),
                      absl::StrCat("full_gradient('", layout().parameters[parameter].name, "')")),
              site);
}

void Engine::set_divide_factor(std::optional<double> factor, CallSite site) {
  hold(meeting(
           Call::kDivide, factor ? encode(*factor) : "",
           absl::StrCat("set_gradient_divide_factor(", factor ? absl::StrCat(*factor) : "", ")")),
       site);
}

at::Tensor Engine::read(int flat, const Range& range) {
  return hold(meeting(Call::kRead, encode(flat, range), describe(flat, range)), kUnknownSite);
}

void Engine::write(int flat, const Range& range, const at::Tensor& values) {
  runtime().sequencer().meet(meeting(Call::kWrite, encode(flat, range), describe(flat, range)),
                             kUnknownSite,
                             [&](const RankSet& active) { store(flat, range, values, active); });
}

bool Engine::step(const std::vector<int>& parameters, bool update_rounds, Update update) {
  pager_.check_unpinned();
  const std::vector<Ledger::Share> shares = gradients_.settle();
  const bool skipped = std::ranges::all_of(parameters, [&](int i) { return shares[i].weightless; });
  const std::vector<Gradient> ready = gradients_.of(parameters, shares);
  Uses uses;
  std::set<int> changed_flats;
  for (const Gradient& gradient : ready) {
    const Flat& flat = layout().flat_of(gradient.parameter);
    uses.writes.insert(uses.writes.end(),
                       {gradient.sum.use(), flat.shard.use(), flat.sent_shard().use()});
    changed_flats.insert(layout().parameters[gradient.parameter].flat);
    // A graph from before the step must refuse to run backward, as it does in plain libtorch.
    layout().parameters[gradient.parameter].tensor.unsafeGetTensorImpl()->bump_version();
  }
  if (update_rounds) changed_flats.clear();
  change_shards("step", uses, {changed_flats.begin(), changed_flats.end()}, [&] { update(ready); });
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

void Engine::overwrite_shards(absl::FunctionRef<void()> write) {
  Uses uses;
  for (const Flat& flat : layout().flats) uses.writes.push_back(flat.shard.use());
  for (const Parameter& parameter : layout().parameters) {
    parameter.tensor.unsafeGetTensorImpl()->bump_version();
  }
  change_shards("load", uses, all_indices(layout().flat_count()), write);
}

void Engine::change_shards(const char* label, const Uses& uses, const std::vector<int>& to_round,
                           absl::FunctionRef<void()> write) {
  pager_.evict_all();
  pager_.gatherer().begin_update();
  // Also if `write` stops halfway, operators must read what the shards now hold.
  std::exception_ptr error;
  try {
    context_.streams.run(Stream::kCompute, label, uses, [&] { write(); });
  } catch (...) {
    error = std::current_exception();
  }
  for (const int flat : to_round) round_shard(context_, layout().flats[flat]);
  pager_.gatherer().end_update();
  if (error) std::rethrow_exception(error);
}

void Engine::attend(const Meeting& meeting, const RankSet& active) {
  if (static_cast<Call>(meeting.kind) != Call::kWrite) {
    perform(meeting);
    return;
  }
  int flat = 0;
  Range range;
  WireReader(meeting.arguments).read(flat, range);
  store(flat, range,
        at::empty({range.size()},
                  at::dtype(layout().flats.at(flat).master_dtype).device(runtime().device())),
        active);
}

void Engine::serve(const Request& request) {
  const int subject = static_cast<int>(request.subject);
  switch (request.action) {
    case Action::kGather:
      pager_.serve(subject);
      break;
    case Action::kReduce:
      reducer_.serve(subject, Reducer::Reach::kEveryRank);
      break;
    case Action::kReduceWithinReplica:
      reducer_.serve(subject, Reducer::Reach::kThisReplica);
      break;
    case Action::kFetch:
      assemble_master(layout().parameters.at(subject).flat, layout().parameters[subject].range);
      break;
  }
}

std::string Engine::describe(const Request& request) const {
  if (request.action == Action::kGather) {
    return "a gather of " + layout().units.at(request.subject).name;
  }
  if (request.action == Action::kFetch) {
    return absl::StrCat("a copy of '", layout().parameters.at(request.subject).name, "'");
  }
  return "a reduce of " + layout().units[layout().flats.at(request.subject).unit].name;
}

void Engine::catch_up() {
  const std::vector<int> cleared = placeholders_->take_cleared();
  if (!cleared.empty()) zero_grad(cleared, kUnknownSite);
}

void Engine::end_join(int last_joiner) { local_tensors_.unify_buffers(last_joiner); }

Meeting Engine::meeting(Call call, std::string arguments, const std::string& description) const {
  return {.host = context_.id,
          .kind = static_cast<std::uint32_t>(call),
          .arguments = std::move(arguments),
          .description = absl::StrCat(description, " on model #", context_.id)};
}

std::string Engine::describe(int flat, const Range& range) const {
  const Parameter& parameter = layout().parameters[layout().parameter_at(flat, range.begin)];
  return absl::StrCat("a write to '", parameter.name, "'[", range.begin - parameter.range.begin,
                      ":", range.end - parameter.range.begin, "]");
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

at::Tensor Engine::hold(const Meeting& meeting, CallSite site) {
  at::Tensor result;
  runtime().sequencer().meet(meeting, site,
                             [&](const RankSet& /*active*/) { result = perform(meeting); });
  return result;
}

at::Tensor Engine::perform(const Meeting& meeting) {
  WireReader arguments(meeting.arguments);
  switch (static_cast<Call>(meeting.kind)) {
    case Call::kZeroGrad:
      gradients_.clear(expand(arguments.next<std::vector<int>>()));
      break;
    case Call::kSync:
      gradients_.settle();
      break;
    case Call::kClip: {
      const std::vector<int> parameters = expand(arguments.next<std::vector<int>>());
      return gradients_.clip(parameters, arguments.next<double>());
    }
    case Call::kGradient:
      return gradients_.whole(arguments.next<int>());
    case Call::kDivide:
      gradients_.set_divide_factor(
          meeting.arguments.empty() ? std::nullopt : std::optional(arguments.next<double>()));
      break;
    case Call::kRead: {
      const int flat = arguments.next<int>();
      return assemble_master(flat, arguments.next<Range>());
    }
    case Call::kWrite:  // It needs the active ranks' values too.
      break;
  }
  return {};
}

at::Tensor Engine::assemble_master(int flat, const Range& range) {
  const Flat& source = layout().flats.at(flat);
  return assemble(context_, source, source.shard, source.owned, range);
}

void Engine::store(int index, const Range& range, const at::Tensor& values, const RankSet& active) {
  broadcast(runtime(), values, active.list().front());
  // This comes first, as the gathered copy may be the shard itself, and is checked for stray
  // writes.
  pager_.patch(index, range, values);
  pager_.gatherer().begin_update();
  store_in_shard(context_, layout().flats[index], range, values);
  pager_.gatherer().end_update();
}

}  // namespace lockstep::internal
