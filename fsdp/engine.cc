#include "lockstep/fsdp/engine.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/fsdp/shard_io.h"
#include "lockstep/offload/host_cache.h"

namespace lockstep::internal {
namespace {

// As in torch::nn::utils::clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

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
void require_same_model(Runtime& runtime, const std::vector<std::string>& mine) {
  Channel& channel = runtime.channel();
  const auto first = decode<std::vector<std::string>>(
      channel.any(runtime.rank() == 0 ? encode(mine) : "", "fully_shard"));
  const auto [theirs, ours] = std::ranges::mismatch(first, mine);
  std::string difference;
  if (theirs != first.end() || ours != mine.end()) {
    difference = absl::StrCat("ranks built different models: rank 0 has ",
                              theirs == first.end() ? "nothing more" : *theirs, " where rank ",
                              runtime.rank(), " has ", ours == mine.end() ? "nothing more" : *ours);
  }
  difference = channel.any(difference, "fully_shard");
  if (!difference.empty()) runtime.monitor().raise(difference);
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
  const auto use = std::make_shared<Use>(world);
  const Runtime::Lock lock = runtime.enter();
  std::shared_ptr<Engine> result;
  runtime.sequencer().meet_to_create("fully_shard()", site, [&] {
    require_same_model(runtime, internal::describe(plan));
    use->engine = std::make_shared<Engine>(runtime, plan, options);
    use->engine->context_.id = runtime.sequencer().add(use->engine);
    result = std::shared_ptr<Engine>(use, use->engine.get());
    result->take_over(result);
  });
  if (options.cache_host_memory() && runtime.device().is_cpu()) install_host_cache();
  return result;
}

Engine::Engine(Runtime& runtime, const UnitPlan& plan, const ShardOptions& options)
    : context_(runtime, plan),
      buffers_(plan.buffers),
      pager_(context_, options.gather_budget_bytes()),
      reducer_(context_),
      ledger_(context_.layout.parameter_count()),
      tracker_(context_, pager_, reducer_, ledger_) {}

Engine::~Engine() {
  try {
    // The memory goes back to an allocator that knows of the compute stream alone.
    for (const Stream stream : {Stream::kGather, Stream::kReduce}) {
      context_.streams.follow(Stream::kCompute, stream, Edge::kBufferFreed);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The world has failed, and its collectives have been aborted.
  }
}

void Engine::take_over(const std::weak_ptr<Engine>& self) {
  placeholders_ = std::make_unique<Placeholders>(layout(), self, runtime().device());
  take_over_parameters(context_, self);
  pager_.end_update();
  broadcast_buffers(runtime(), buffers_, 0);
  tracker_.tap_parameters(self);
  placeholders_->take_cleared();
}

ShardStats Engine::stats() const {
  ShardStats stats = context_.counters;
  for (const Flat& flat : layout().flats) {
    stats.parameter_bytes += static_cast<std::int64_t>(flat.shard.nbytes());
  }
  stats.gradient_bytes = reducer_.sum_bytes();
  stats.gathered_bytes = pager_.resident_bytes();
  stats.unreduced_bytes = reducer_.unreduced_bytes();
  stats.buffer_bytes = context_.pool.allocated_bytes();
  return stats;
}

void Engine::zero_grad(const std::vector<int>& parameters, CallSite site) {
  runtime().sequencer().meet(meeting(Call::kZeroGrad, encode(abbreviate(parameters)),
                                     absl::StrCat("zero_grad(", describe(parameters), ")")),
                             site, [&](const RankSet& /*active*/) { clear(parameters); });
}

void Engine::sync_gradients(CallSite site) {
  runtime().sequencer().meet(meeting(Call::kSync, "", "sync_gradients()"), site,
                             [&](const RankSet& /*active*/) { settle(); });
}

at::Tensor Engine::clip_grad_norm(const std::vector<int>& parameters, double max_norm,
                                  CallSite site) {
  at::Tensor norm;
  runtime().sequencer().meet(
      meeting(Call::kClip, encode(abbreviate(parameters), max_norm),
              absl::StrCat("clip_grad_norm_(", describe(parameters), ", ", max_norm, ")")),
      site, [&](const RankSet& /*active*/) { norm = clip(parameters, max_norm); });
  return norm;
}

at::Tensor Engine::read(int flat, const Range& range) {
  at::Tensor values;
  runtime().sequencer().meet(meeting(Call::kRead, encode(flat, range), describe(flat, range)),
                             CallSite::unknown(), [&](const RankSet& /*active*/) {
                               const Flat& source = layout().flats[flat];
                               values = assemble(context_, source, source.shard, range);
                             });
  return values;
}

void Engine::write(int flat, const Range& range, const at::Tensor& values) {
  runtime().sequencer().meet(meeting(Call::kWrite, encode(flat, range), describe(flat, range)),
                             CallSite::unknown(),
                             [&](const RankSet& active) { store(flat, range, values, active); });
}

bool Engine::step(const std::vector<int>& parameters, Update update) {
  pager_.check_unpinned();
  const std::vector<Ledger::Share> shares = settle();
  const bool skipped = std::ranges::all_of(parameters, [&](int i) { return shares[i].weightless; });
  const std::vector<Gradient> ready = gradients(parameters, shares);
  Uses uses;
  for (const Gradient& gradient : ready) {
    uses.writes.insert(uses.writes.end(),
                       {gradient.sum, layout().flat_of(gradient.parameter).shard});
    // A graph from before the step must refuse to run backward, as it does in plain libtorch.
    layout().parameters[gradient.parameter].tensor.unsafeGetTensorImpl()->bump_version();
  }
  pager_.end_pass();
  pager_.begin_update();
  context_.streams.run(Stream::kCompute, "step", uses, [&] { update(ready); });
  pager_.end_update();
  clear(parameters);
  // Backwards that did not reach another optimizer's parameters must not dilute a later one that
  // does.
  std::vector<int> unreached = all_indices(layout().parameter_count());
  std::erase_if(unreached, [&](int i) { return shares[i].reached; });
  ledger_.clear(unreached);
  age_host_cache();
  return !skipped;
}

void Engine::attend(const Meeting& meeting, const RankSet& active) {
  WireReader arguments(meeting.arguments);
  const auto call = static_cast<Call>(meeting.kind);
  if (call == Call::kZeroGrad) {
    clear(expand(arguments.next<std::vector<int>>()));
  } else if (call == Call::kSync) {
    settle();
  } else if (call == Call::kClip) {
    const std::vector<int> parameters = expand(arguments.next<std::vector<int>>());
    clip(parameters, arguments.next<double>());
  } else {
    const int index = arguments.next<int>();
    const auto range = arguments.next<Range>();
    const Flat& flat = layout().flats.at(index);
    if (call == Call::kRead) {
      assemble(context_, flat, flat.shard, range);
    } else {
      store(index, range, at::empty({range.size()}, flat.shard.options()), active);
    }
  }
}

void Engine::serve(const Request& request) {
  const int subject = static_cast<int>(request.subject);
  if (request.action == Action::kGather) {
    pager_.serve(subject);
  } else {
    reducer_.serve(subject);
  }
}

std::string Engine::describe(const Request& request) const {
  if (request.action == Action::kGather) {
    return "a gather of " + layout().units.at(request.subject).name;
  }
  return "a reduce of " + layout().units[layout().flats.at(request.subject).unit].name;
}

void Engine::catch_up() {
  const std::vector<int> cleared = placeholders_->take_cleared();
  if (!cleared.empty()) zero_grad(cleared, CallSite::unknown());
}

void Engine::end_join(int last_joiner) { broadcast_buffers(runtime(), buffers_, last_joiner); }

Meeting Engine::meeting(Call call, std::string arguments, const std::string& description) const {
  return {.host = context_.id,
          .kind = static_cast<std::uint32_t>(call),
          .arguments = std::move(arguments),
          .description = absl::StrCat(description, " on model #", context_.id)};
}

std::string Engine::describe(int flat, const Range& range) const {
  for (const int index : layout().flats[flat].parameters) {
    const Parameter& parameter = layout().parameters[index];
    if (range.begin >= parameter.range.end) continue;
    return absl::StrCat("a write to '", parameter.name, "'[", range.begin - parameter.range.begin,
                        ":", range.end - parameter.range.begin, "]");
  }
  return "a write to a parameter";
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

void Engine::clear(const std::vector<int>& parameters) {
  reducer_.clear(parameters);
  ledger_.clear(parameters);
}

// Reduces what any rank has held back, and works out what to divide by.
std::vector<Ledger::Share> Engine::settle() {
  std::vector<double> counts = ledger_.counts();
  const std::size_t ledger_size = counts.size();
  for (int flat = 0; flat < layout().flat_count(); ++flat) {
    counts.push_back(reducer_.has_unreduced(flat) ? 1 : 0);
  }
  counts = runtime().channel().sum(counts, "the end of a gradient's accumulation");
  for (int flat = layout().flat_count() - 1; flat >= 0; --flat) {
    if (counts[ledger_size + flat] > 0) reducer_.reduce(flat);
  }
  reducer_.await();

  std::optional<double> divisor;
  const std::optional<JoinRules>& join = runtime().sequencer().join();
  if (join && join->divide_by_initial_world_size) divisor = runtime().size();
  return Ledger::settle(std::span(counts).first(ledger_size), divisor);
}

std::vector<Gradient> Engine::gradients(const std::vector<int>& parameters,
                                        const std::vector<Ledger::Share>& shares) const {
  std::vector<Gradient> found;
  for (const int parameter : parameters) {
    if (const std::optional<double> scale = shares[parameter].scale) {
      found.push_back(
          {parameter, reducer_.sum_of(parameter), *scale, reducer_.factor_of(parameter)});
    }
  }
  return found;
}

at::Tensor Engine::clip(const std::vector<int>& parameters, double max_norm) {
  const std::vector<Gradient> found = gradients(parameters, settle());
  at::Tensor norm = gradient_norm(context_, found);
  // The factor stays on the device. One that is not finite makes the optimizer skip the step.
  const at::Tensor factor = norm.add(kClipEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1);
  std::vector<int> clipped;
  for (const Gradient& gradient : found) clipped.push_back(gradient.parameter);
  reducer_.scale(clipped, factor.where(norm.isfinite(), std::numeric_limits<double>::quiet_NaN()));
  return norm;
}

void Engine::store(int index, const Range& range, const at::Tensor& values, const RankSet& active) {
  broadcast(runtime(), values, active.list().front());
  const Flat& flat = layout().flats[index];
  pager_.begin_update();
  context_.streams.run(Stream::kCompute, "write", {.reads = {values}, .writes = {flat.shard}}, [&] {
    range.view(flat.shard, flat.owned).copy_(flat.owned.view(values, range));
  });
  pager_.end_update();
  pager_.patch(index, range, values);
}

}  // namespace lockstep::internal
