#include "lockstep/fsdp/stages/stage_run.h"

#include <ATen/ops/empty.h>
#include <algorithm>
#include <array>
#include <deque>
#include <iterator>
#include <map>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/split_product.h"
#include "lockstep/fsdp/options_access.h"
#include "lockstep/fsdp/stages/boundary.h"
#include "lockstep/fsdp/stages/simulator.h"

namespace lockstep::internal {
namespace {

using Kind = Task::Kind;
using Tensors = PipelinePlan::Tensors;
using Way = Neighbours::Way;

class StageRun {
 public:
  // `work` may be more than the call's own. This rank then only serves in the other tasks' turns.
  StageRun(Engine& engine, const PipelineCall& call, const ExpertServer::PipelineWork& work)
      : engine_(engine),
        model_(engine.paged()),
        call_(call),
        timetable_(make_timetable(model_.settings.layers->schedule(), stages_,
                                  static_cast<int>(model_.settings.leg_sizes.size()),
                                  work.micro_batches)),
        results_(call.micro_batches.size()) {
    if (work.has_backward == 0) timetable_ = forwards_of(std::move(timetable_));
    simulation_ = simulate(timetable_);
  }

  std::vector<Tensors> run() && {
    const std::vector<Task>& tasks = timetable_.stages[stage_];
    model_.late->is_collecting = std::ranges::count(tasks, Kind::kInputGradient, &Task::kind) > 0;
    const bool votes = stages_ > 1 && model_.experts != nullptr;
    if (stages_ > 1) expect_messages();
    for (std::size_t i = 0; i < tasks.size(); ++i) {
      const auto [begin, end] = simulation_.times[stage_][i];
      if (stages_ > 1) receive_all_before({begin, stages_});
      if (is_own(tasks[i])) run_task(tasks[i]);
      if (votes) {
        const Runtime::Lock lock(model_.runtime);
        i + 1 < tasks.size() ? model_.experts->end_task() : model_.experts->end_pipeline();
      }
      if (!outgoing_) continue;
      receive_all_before({end, stage_});
      send(outgoing_->first, outgoing_->second);
      outgoing_.reset();
    }
    if (stages_ > 1) pass_results_back();
    return std::move(results_);
  }

 private:
  using Key = std::pair<int, int>;  // A leg of this stage, and a micro-batch.

  // Of a message: the simulated time of its sending, and its sender.
  using Turn = std::pair<double, int>;

  // From a forward to the end of its backward.
  struct Live {
    std::optional<Landing> inputs;
    std::optional<Departure> outputs;
    at::Tensor loss;
    std::vector<LateGradient> late;
  };
  struct Inbox {
    std::deque<std::pair<Key, Turn>> on_their_way;
    std::map<Key, Neighbours::Message> received;
  };

  bool is_last(int leg) const { return leg + 1 == timetable_.legs; }
  bool is_own(const Task& task) const {
    return task.micro_batch < std::ssize(call_.micro_batches) &&
           (call_.backward || task.kind == Kind::kForward);
  }
  Inbox& inbox(Way way) { return inboxes_[static_cast<std::size_t>(way)]; }

  void expect_messages() {
    const Runtime::Lock lock(model_.runtime);
    for (const Way way : {Way::kForward, Way::kBackward}) {
      const int step = way == Way::kForward ? 1 : -1;
      const int sender = (stage_ + stages_ - step) % stages_;
      for (std::size_t i = 0; i < timetable_.stages[sender].size(); ++i) {
        const Task& task = timetable_.stages[sender][i];
        const bool sends = way == Way::kForward ? task.kind == Kind::kForward && !is_last(task.leg)
                                                : task.sends_gradient() && task.leg > 0;
        if (sends && is_own(task))
          inbox(way).on_their_way.emplace_back(Key{task.leg + step, task.micro_batch},
                                               Turn{simulation_.times[sender][i].end, sender});
      }
      const bool gets_results = way == Way::kBackward && stage_ + 1 < stages_;
      engine_.neighbours().expect(way, inbox(way).on_their_way.size() + (gets_results ? 1 : 0));
    }
  }

  void receive_next(Way way) ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock) {
    inbox(way).received[inbox(way).on_their_way.front().first] = engine_.neighbours().receive(way);
    inbox(way).on_their_way.pop_front();
  }

  // A send may hold up its host until the receive has been launched, as when NCCL connects or CUDA
  // loads a kernel. So all ranks launch theirs in one order.
  void receive_all_before(const Turn& turn) {
    const Runtime::Lock lock(model_.runtime);
    if (!engine_.neighbours().runs_on_device()) return;
    const auto next_turn = [&](Way way) {
      return inbox(way).on_their_way.empty() ? turn : inbox(way).on_their_way.front().second;
    };
    while (std::min(next_turn(Way::kForward), next_turn(Way::kBackward)) < turn)
      receive_next(next_turn(Way::kForward) < next_turn(Way::kBackward) ? Way::kForward
                                                                        : Way::kBackward);
  }

  Neighbours::Message await(Way way, const Key& key) {
    const Runtime::Lock lock(model_.runtime);
    while (!inbox(way).received.contains(key)) receive_next(way);
    Neighbours::Message message = std::move(inbox(way).received.extract(key).mapped());
    engine_.neighbours().finish(message);
    return message;
  }

  void send(Way way, const Neighbours::Message& message) {
    const Runtime::Lock lock(model_.runtime);
    engine_.neighbours().send(way, message);
  }

  void run_task(const Task& task) {
    const Key key{task.leg, task.micro_batch};
    const std::string label =
        timetable_.legs > stages_ ? absl::StrCat(task.label(), " of leg ", task.leg) : task.label();
    model_.runtime.monitor().check();
    model_.runtime.monitor().note("the pipeline's " + label);
    Neighbours::Message message;
    if (task.kind == Kind::kForward && task.leg > 0) message = await(Way::kForward, key);
    if (task.sends_gradient() && !is_last(task.leg)) message = await(Way::kBackward, key);

    const Timeline::Scope traced(model_.runtime.timeline(), Timeline::kSchedule, label);
    if (task.kind == Kind::kForward) forward(task, message, live_[key]);
    if (task.sends_gradient()) backward(task, std::move(message), live_.at(key));
    if (task.kind == Kind::kWeightGradient) finish_weights(live_.at(key));
    if (!call_.backward || task.kind == Kind::kBackward || task.kind == Kind::kWeightGradient)
      live_.erase(key);
  }

  void forward(const Task& task, const Neighbours::Message& message, Live& live) {
    const MicroBatch& micro_batch = call_.micro_batches[task.micro_batch];
    Tensors tensors =
        task.leg == 0 ? micro_batch.data : live.inputs.emplace(message, model_).take_tensors();
    const auto& layers = OptionsAccess::layers(*model_.settings.layers);
    const std::vector<int>& sizes = model_.settings.leg_sizes;
    const int first = std::reduce(sizes.begin(), sizes.begin() + task.leg);
    for (int i = first; i < first + sizes[task.leg] && i < std::ssize(layers); ++i)
      tensors = layers[i].run(tensors, micro_batch);
    if (!is_last(task.leg)) {
      outgoing_.emplace(Way::kForward,
                        live.outputs.emplace(tensors, model_.runtime.device()).take_message());
      return;
    }
    if (call_.finish) tensors = call_.finish(tensors, micro_batch);
    if (call_.backward) live.loss = tensors.front();
    results_[task.micro_batch] = c10::fmap(
        tensors, [](const at::Tensor& each) { return each.defined() ? each.detach() : each; });
  }

  void backward(const Task& task, Neighbours::Message message, Live& live) {
    if (is_last(task.leg)) {
      call_.backward(live.loss, call_.micro_batches[task.micro_batch].weight);
    } else {
      call_.backward(live.outputs->root_for(std::move(message.tensors)), std::nullopt);
    }
    if (task.leg > 0) outgoing_.emplace(Way::kBackward, live.inputs->gradients());
    live = {
        .inputs = {}, .outputs = {}, .loss = {}, .late = std::exchange(model_.late->pending, {})};
  }

  // One at a time, so that each is added up while it is in cache.
  void finish_weights(Live& live) const {
    for (LateGradient& each : live.late) {
      const LateGradient late = std::move(each);
      if (late.input._version() != late.input_version)
        throw Error(
            "a layer's input was written in place before the zero-bubble schedule came to its "
            "weight's gradient. Give the layer a clone");
      const auto compute = [&](const at::Tensor& /*one*/) {
        return weight_gradient(late.input, late.weight, late.gradient);
      };
      call_.backward(linked(at::empty({}, late.weight.device()), late.weight, compute),
                     std::nullopt);
    }
  }

  void pass_results_back() {
    const c10::AutoGradMode no_grad(false);
    Neighbours::Message message;
    if (stage_ + 1 == stages_) {
      Tensors all;
      for (const Tensors& each : results_) all.insert(all.end(), each.begin(), each.end());
      message = Departure(all, model_.runtime.device()).take_message();
      message.note = encode(message.note,
                            c10::fmap(results_, [](const Tensors& each) { return each.size(); }));
      send(Way::kBackward, message);
      return;
    }
    const Key last{-1, -1};
    inbox(Way::kBackward).on_their_way.emplace_back(last, Turn());
    message = await(Way::kBackward, last);
    // A copy, as the caller may write to the results while they travel on.
    if (stage_ > 0)
      send(Way::kBackward,
           {message.note,
            Departure(message.tensors, model_.runtime.device()).take_message().tensors});
    std::vector<std::size_t> counts;
    WireReader(std::exchange(message.note, {})).read(message.note, counts);
    const Tensors all = Landing(message, model_).take_tensors();
    auto next = all.begin();
    for (std::size_t i = 0; i < counts.size(); ++i) {
      while (results_[i].size() < counts[i]) results_[i].push_back(*next++);
    }
  }

  Engine& engine_;
  const PagedModel& model_;
  const PipelineCall& call_;
  int stages_ = model_.settings.pipeline.size();
  int stage_ = model_.settings.stage();
  Timetable timetable_;
  Simulation simulation_;
  std::array<Inbox, 2> inboxes_;  // By Way.
  std::map<Key, Live> live_;
  std::optional<std::pair<Way, Neighbours::Message>> outgoing_;  // Of the task that has just run.
  std::vector<Tensors> results_;
};

std::vector<Tensors> run_at_once(Engine& engine, const PipelineCall& call) {
  const PagedModel& model = engine.paged();
  Runtime& runtime = model.runtime;
  ExpertServer::PipelineWork work{static_cast<std::int32_t>(call.micro_batches.size()),
                                  call.backward ? 1 : 0};
  if (model.settings.pipeline.size() == 1) return StageRun(engine, call, work).run();

  // A rank that waits for its neighbour serves nobody. So all that needs a vote comes first.
  std::vector<int> units = all_indices(call.micro_batches.empty() ? 0 : model.layout.unit_count());
  std::erase_if(units, [&](int unit) {
    return !model.layout.units[unit].is_here || model.layout.units[unit].is_spread;
  });
  {
    const Runtime::Lock lock = runtime.enter();
    runtime.sequencer().catch_up();
    for (const int unit : units) model.pager->pin(unit);
  }
  const absl::Cleanup release = [&] {
    const Runtime::Lock lock(runtime);
    runtime.sequencer().forbid_rounds({});
    *model.late = {};
    for (const int unit : units) model.pager->unpin(unit);
  };
  {
    const Runtime::Lock lock(runtime);
    model.pager->start(units);
    engine.meet_team(
        absl::StrCat("Pipeline::", call.name, "(", call.micro_batches.size(), " micro-batches)"),
        call.site);
    if (model.experts != nullptr && work.micro_batches > 0)
      work = model.experts->begin_pipeline(work);
    runtime.sequencer().forbid_rounds(
        "inside a layer of a Pipeline, whose other stages are waiting for it");
  }
  if (call.micro_batches.empty()) return {};
  try {
    return StageRun(engine, call, work).run();
  } catch (...) {
    runtime.monitor().raise(describe_current_exception(runtime.rank()));
  }
}

}  // namespace

std::vector<Tensors> run_stage(Engine& engine, const PipelineCall& call) {
  // With no backward to wait for, a fast stage would pile up its results at the next.
  constexpr std::size_t kMostForwardsPerStage = 16;
  const std::size_t most = call.backward
                               ? call.micro_batches.size()
                               : kMostForwardsPerStage * engine.paged().settings.pipeline.size();
  std::vector<Tensors> results;
  do {
    PipelineCall part = call;
    const auto rest = call.micro_batches.subspan(results.size());
    part.micro_batches = rest.first(std::min(most, rest.size()));
    std::ranges::move(run_at_once(engine, part), std::back_inserter(results));
  } while (results.size() < call.micro_batches.size());
  return results;
}

}  // namespace lockstep::internal
