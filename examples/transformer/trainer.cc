#include "lockstep/examples/transformer/trainer.h"

#include <torch/utils.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <iostream>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/divergence.h"
#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/optimizer.h"
#include "lockstep/examples/transformer/pending_report.h"
#include "lockstep/examples/transformer/precision.h"
#include "lockstep/examples/transformer/report/event_file.h"
#include "lockstep/examples/transformer/report/metrics_file.h"
#include "lockstep/examples/transformer/report/printable.h"
#include "lockstep/examples/transformer/report/progress.h"
#include "lockstep/examples/transformer/report/utilisation.h"
#include "lockstep/examples/transformer/run/checkpoints.h"
#include "lockstep/examples/transformer/run/lora_settings.h"
#include "lockstep/examples/transformer/run/output_folder.h"
#include "lockstep/examples/transformer/run/resume_point.h"
#include "lockstep/examples/transformer/run/start_checks.h"
#include "lockstep/examples/transformer/stop_signal.h"
#include "lockstep/lockstep.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

// Enough to fill a pipeline.
constexpr std::int64_t kBatchesEvaluatedAtOnce = 64;

// Adds their targets to `tokens`.
std::vector<Batch> read(Loader& loader, std::int64_t first, std::int64_t end,
                        std::int64_t& tokens) {
  std::vector<Batch> batches;
  for (std::int64_t index = first; index < std::min(end, loader.batch_count()); ++index)
    tokens += batches.emplace_back(loader.batch(index)).target_count;
  return batches;
}

class Trainer : public lockstep::Joinable {
 public:
  Trainer(const TrainOptions& options, const lockstep::World& world, Inputs inputs,
          std::optional<OutputFolder> output, const std::optional<ResumePoint>& resume_point)
      : options_(options),
        world_(world),
        inputs_(std::move(inputs)),
        output_(std::move(output)),
        metrics_(world.rank() == 0 && !options.metrics.empty()
                     ? std::make_optional<MetricsFile>(options.metrics)
                     : std::nullopt),
        events_(world.rank() == 0 && !options.tensorboard.empty()
                    ? std::make_optional<EventFile>(options.tensorboard)
                    : std::nullopt),
        dtype_(choose_dtype(options.model_options.precision, world)),
        model_(inputs_.config, options.model_options, dtype_, world,
               /*will_be_loaded=*/resume_point || inputs_.config.folder,
               find_frozen_dtypes(world, options, inputs_.config, resume_point)),
        optimizer_(make_optimizer(model_, options.optimizer)),
        scaler_(make_scaler(dtype_, options.batch_size * inputs_.seq_len, world)),
        checkpoints_(options_, inputs_, output_, model_, *optimizer_, scaler_,
                     [this] {
                       return RunPosition{step_, inputs_.training.position_after(batches_in_pass_)};
                     }),
        profiler_(world, lockstep::ProfilerOptions().trace(!options.trace.empty())) {}

  Ending run(const std::optional<ResumePoint>& resume_point) {
    start_or_resume(resume_point);
    const bool is_exported = has_exported(options_, resume_point);
    if (is_exported && !is_at_last_step())
      fail("--export '", options_.checkpoints.export_folder.string(),
           "' has an earlier step of this run. Name a new folder");
    const std::int64_t first_step = step_;
    {
      const auto signals = output_ ? std::make_optional<StopSignals>() : std::nullopt;
      while (!is_stopping_ && !is_at_last_step()) train_pass();
      // An evaluation can fail, or outlast the job's time, so saving comes first.
      if (output_ && is_at_last_step()) save_at_end(/*has_trained=*/step_ > first_step);
      checkpoints_.wait();
      if (is_at_last_step() && !is_exported) export_model();
    }
    save_trace();
    if (is_stopping_) {
      note(absl::StrCat("stopped by a signal after step ", step_, "; go on with --output=",
                        output_->path().string(), " --resume=", output_->path().string()));
      return is_at_last_step() ? Ending::kFinished : Ending::kStopped;
    }
    evaluate();
    print_sample();
    return Ending::kFinished;
  }

  /// A joined rank ends each step along with the active ones. So it counts the same steps, takes
  /// its part of each evaluation and, if it is rank 0, goes on reporting.
  std::unique_ptr<lockstep::JoinHook> join_hook() override {
    struct Hook : lockstep::JoinHook {
      explicit Hook(Trainer& trainer) : trainer(trainer) {}
      void main_hook() override { trainer.end_step(std::nullopt); }
      Trainer& trainer;
    };
    return std::make_unique<Hook>(*this);
  }

 private:
  int team_size() const { return options_.model_options.team.size(); }
  int team() const { return options_.model_options.team.index_of(world_.rank(), world_.size()); }
  bool is_at_last_step() const { return last_step_ && step_ >= *last_step_; }
  bool is_finished() const { return is_stopping_ || is_at_last_step(); }
  bool is_due(std::int64_t interval) const { return interval > 0 && step_ % interval == 0; }

  bool autosave_is_due() const {
    const CheckpointOptions& saving = options_.checkpoints;
    return output_ && saving.save_every == 0 && saving.autosave_every.count() > 0 &&
           std::chrono::steady_clock::now() - saved_at_ >= saving.autosave_every;
  }

  void start_or_resume(const std::optional<ResumePoint>& resume_point) {
    seed_dropout();
    const Checkpoints::Resumed* resumed =
        resume_point ? &checkpoints_.resume(*resume_point) : nullptr;
    if (resumed != nullptr) {
      go_on_from(resumed->record);
    } else if (inputs_.config.folder) {
      model_.load_pretrained(inputs_.config);
      if (!options_.adapter.empty()) lockstep::load_adapter(model_.sharded(), options_.adapter);
    }
    last_step_ = last_step(options_, inputs_.training, step_);
    if (resumed != nullptr && options_.steps != 0 && is_at_last_step() &&
        !has_same_data(resumed->record, inputs_.training)) {
      fail("--resume '", resumed->folder.string(), "' has had its ", step_, " steps and ",
           inputs_.training.epoch(),
           " epochs on other data. To train on this too, raise --steps or --epochs");
    }
    optimizer_->set_schedule(make_schedule(options_.optimizer, last_step_));
    progress_.emplace(std::cout, stdout_is_terminal(), last_step_);
    describe_run();
    if (resumed != nullptr) {
      note(absl::StrCat("resumed from ", resumed->folder.string(), " at step ", step_));
    }
    if (output_ && !is_at_last_step()) {
      note("checkpoints go to " + output_->path().string());
      if (const char* advice = advice_on_stopping()) note(advice);
    }
    saved_at_ = std::chrono::steady_clock::now();
    restart_clocks();
  }

  // Each stage of each team draws its own masks.
  void seed_dropout() const {
    const TeamOptions& team = options_.model_options.team;
    torch::manual_seed(options_.dealing.seed + 1 + (world_.rank() / (team.context * team.tensor)) +
                       (step_ * world_.size()));
  }

  void go_on_from(const RunRecord& record) {
    step_ = record.position.step;
    // A run that only evaluates may have any data.
    if (options_.steps != 0) inputs_.training.seek(record.position.data);
    if (record.flags.empty()) reconcile(*optimizer_, options_);
    // Ranks that were teammates have saved one generator.
    for (const char* name : {"context_parallel", "tensor_parallel"}) {
      if (record.flags.contains(name) && record.flags.at(name) != options_.flags.at(name))
        seed_dropout();
    }
    if (events_) events_->resume_after(step_);
  }

  // What comes between steps does not count as part of the next.
  void restart_clocks() {
    profiler_.take_exposed_time();
    step_start_ = Moment(world_.device());
  }

  void train_pass() {
    Loader& training = inputs_.training;
    lockstep::Join join(world_, {this});
    const std::int64_t batches = training.batch_count();
    while (batches_in_pass_ < batches && !is_finished()) {
      const LocalStep local =
          train_step(batches_in_pass_, std::min(batches_in_pass_ + options_.accumulate, batches));
      lockstep::Join::notify_join_context(*this);
      end_step(local);
    }
    join.finish();
    training.seek(training.position_after(std::exchange(batches_in_pass_, 0)));
  }

  LocalStep train_step(std::int64_t first_batch, std::int64_t end_batch) {
    LocalStep local;
    local.loss_sum =
        model_.train(read(inputs_.training, first_batch, end_batch, local.tokens), scaler_);
    scaler_.unscale_(*optimizer_);
    // The norm is reported even when clipping is off.
    local.grad_norm = model_.sharded().clip_grad_norm_(
        options_.clip > 0 ? options_.clip : std::numeric_limits<double>::infinity());
    local.lr = optimizer_->next_lr();
    scaler_.step(*optimizer_);
    scaler_.update();
    return local;
  }

  void end_step(const std::optional<LocalStep>& local) {
    ++step_;
    batches_in_pass_ += options_.accumulate;
    publish_report();
    pending_report_.emplace(
        world_, step_, step_start_,
        RankReport{local, profiler_.poll_exposed_time().count(), is_asked_to_stop(),
                   autosave_is_due(), take_replica_traffic()},
        model_.balance());
    step_start_ = pending_report_->end();
    // A GPU's report is read only once the next step has been launched, so that the GPU never runs
    // dry. But nothing is saved, evaluated or left before its loss has been seen.
    const bool saves = is_due(options_.checkpoints.save_every);
    const bool evaluates = is_due(options_.eval_every);
    if (world_.device().is_cpu() || saves || autosaves_ || evaluates || is_finished())
      publish_report();
    if (is_at_last_step()) return;
    if (saves || autosaves_ || is_stopping_) {
      divergence_.check_weights(model_, inputs_, step_);
      note_saved(saves || is_stopping_ ? checkpoints_.save_step() : checkpoints_.autosave());
      autosaves_ = false;
      saved_at_ = std::chrono::steady_clock::now();
      restart_clocks();
    }
    if (evaluates && !is_stopping_) evaluate();
  }

  std::int64_t take_replica_traffic() {
    const std::int64_t total = model_.sharded().stats().replica_traffic_bytes;
    return total - std::exchange(reported_traffic_, total);
  }

  // All ranks read each report at the same step, and so stop together.
  void publish_report() {
    if (!pending_report_) return;
    StepReport report = std::exchange(pending_report_, std::nullopt)->read();
    report.tokens /= team_size();
    if (full_tokens_per_second_) {
      report.utilisation =
          static_cast<double>(report.tokens) / report.seconds / *full_tokens_per_second_;
    }
    if (metrics_) metrics_->write_step(report);
    if (events_) events_->write_step(report);
    if (world_.rank() == 0) {
      progress_->show_step(report);
      divergence_.check_step(report);
    }
    is_stopping_ |= report.asked_to_stop;
    autosaves_ |= report.autosave_is_due;
  }

  void save_at_end(bool has_trained) {
    const bool merges = options_.checkpoints.merge_lora;
    // With an inherited flag, a mere evaluation would write a model to a new folder.
    const bool is_asked =
        options_.given.contains("merge_lora") || !options_.checkpoints.output.empty();
    if (!has_trained && (!merges || !is_asked || output_->has_merged(step_))) return;
    divergence_.check_weights(model_, inputs_, step_);
    note("saved " +
         (merges ? checkpoints_.save_merged(has_trained) : checkpoints_.save_final()).string());
    if (merges) return;
    // Second, as a run that is killed in between would find nothing left to train or save.
    if (is_due(options_.checkpoints.save_every)) note_saved(checkpoints_.save_step());
    if (options_.model_options.lora && options_.checkpoints.export_folder.empty()) {
      note("PEFT opens its adapter/. For a whole model, resume it with --export=FOLDER");
    }
  }

  void export_model() {
    if (options_.checkpoints.export_folder.empty()) return;
    divergence_.check_weights(model_, inputs_, step_);
    checkpoints_.export_model();
    note("exported " + options_.checkpoints.export_folder.string());
  }

  void note_saved(const std::filesystem::path& folder) {
    note((options_.checkpoints.save_in_background ? "saving " : "saved ") + folder.string());
  }

  void save_trace() {
    if (options_.trace.empty()) return;
    profiler_.save_trace(options_.trace);
    note("wrote " + options_.trace);
  }

  // At the hardware's peak. The formula holds for training every weight in half precision.
  std::optional<double> full_tokens_per_second() const {
    const std::optional<double> peak = peak_flops(world_.device_name());
    if (!peak || dtype_ == at::kFloat || options_.model_options.lora) return std::nullopt;
    return *peak * world_.size() /
           flops_per_token(model_.parameter_count() - inputs_.config.unchosen_parameters(),
                           inputs_.config.layers(), inputs_.config.width(), inputs_.seq_len);
  }

  // Ranks may have different numbers of batches. That needs no Join: one that is waiting in a
  // collective serves the others.
  void evaluate() {
    if (!inputs_.validation) return;
    Loader& validation = *inputs_.validation;
    at::Tensor loss_sum = zero();
    std::int64_t tokens = 0;
    for (std::int64_t first = 0; first < validation.batch_count(); first += kBatchesEvaluatedAtOnce)
      loss_sum += model_.evaluate(read(validation, first, first + kBatchesEvaluatedAtOnce, tokens));
    const auto weight = static_cast<double>(tokens);
    const auto val_loss = world_.weighted_mean(loss_sum / weight, weight).item<double>();
    if (metrics_) metrics_->write_evaluation(step_, val_loss);
    if (events_) events_->write_evaluation(step_, val_loss);
    note(absl::StrFormat("step %d  validation loss %.3f", step_, val_loss));
    divergence_.check_validation(val_loss, step_, is_at_last_step());
    restart_clocks();
  }

  void print_sample() {
    const bool writes_text =
        inputs_.config.vocab_size() <= kByteVocabulary && !is_mock(options_.data);
    if (team() == 0 && writes_text && options_.sample_tokens > 0) {
      const Tokens prompt = {inputs_.training.row(0).front().tokens.front()};
      const Tokens tokens = model_.generate(prompt, options_.sample_tokens, inputs_.seq_len);
      note("sample:");
      note(printable(std::string(tokens.begin(), tokens.end())));
    }
    // The other ranks serve their shards from here.
    world_.barrier();
  }

  void describe_run() {
    const bool sharded = options_.model_options.strategy != lockstep::Strategy::kDdp;
    note(absl::StrFormat(
        "%s: %.1fM parameters in %s, %s over %d %s on %s", options_.model,
        static_cast<double>(model_.parameter_count()) / 1e6,
        options_.model_options.precision == Precision::kFp8 ? "bf16 and FP8" : name_of(dtype_),
        sharded ? "sharded" : "replicated", world_.size(), world_.size() == 1 ? "rank" : "ranks",
        c10::DeviceTypeName(world_.device().type())));
    if (team_size() > 1) {
      const TeamOptions& team = options_.model_options.team;
      note(absl::StrFormat("teams of %d ranks: pipeline %d x context %d x tensor %d", team.size(),
                           team.stages, team.context, team.tensor));
    }
    if (options_.model_options.precision == Precision::kFp8 && inputs_.config.mixture() != nullptr)
      note("experts and routers stay in bf16");
    if (const int ranks = options_.model_options.expert_ranks; ranks > 1)
      note(absl::StrFormat("%d experts a layer, spread over %d ranks",
                           inputs_.config.mixture()->experts, ranks));
    if (options_.summary) {
      note(std::string(absl::StripTrailingAsciiWhitespace(model_.sharded().summary())));
    }
    if (is_mock(options_.data) || options_.steps == 0) return;
    if (const std::optional<double> padding = inputs_.training.padding())
      note(absl::StrFormat("packed into rows of %d tokens, with %.2f%% padding", inputs_.seq_len,
                           100 * *padding));
    note(absl::StrCat("samples per epoch, by ", team_size() == 1 ? "rank: " : "team: ",
                      absl::StrJoin(inputs_.training.samples_per_rank(), ", ")));
  }

  void note(const std::string& text) {
    if (world_.rank() == 0) progress_->note(text);
  }

  at::Tensor zero() const { return at::zeros({}, at::device(world_.device()).dtype(at::kDouble)); }

  TrainOptions options_;
  lockstep::World world_;
  Inputs inputs_;
  std::optional<OutputFolder> output_;
  // Opened before the model is built, which can take minutes, so that a bad path fails at once.
  std::optional<MetricsFile> metrics_;
  std::optional<EventFile> events_;
  c10::ScalarType dtype_;
  LanguageModel model_;
  std::unique_ptr<lockstep::Optimizer> optimizer_;
  lockstep::GradScaler scaler_;
  Checkpoints checkpoints_;
  lockstep::Profiler profiler_;
  std::optional<double> full_tokens_per_second_ = full_tokens_per_second();
  std::optional<Progress> progress_;
  std::optional<std::int64_t> last_step_;
  std::int64_t step_ = 0;
  std::int64_t batches_in_pass_ = 0;  // That each rank has trained, unless it ran out.
  std::int64_t reported_traffic_ = 0;
  bool is_stopping_ = false;
  bool autosaves_ = false;  // After this step.
  std::chrono::steady_clock::time_point saved_at_;
  DivergenceCheck divergence_{dtype_};
  Moment step_start_{world_.device()};
  std::optional<PendingReport> pending_report_;
};

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

Ending train(const StartOptions& start, const lockstep::World& world) {
  try {
    const std::optional<ResumePoint> resume_point =
        find_resume_point(world, start.resume, start.output);
    TrainOptions options = read_options(resume_point ? resume_point->flags() : RunFlags());
    Inputs inputs = open_inputs(options, world.rank(), world.size());
    if (resume_point) check_can_resume(*resume_point, resume_point->record, options, inputs);
    settle_lora(options, inputs.config, resume_point);
    check_start(world, options, inputs, resume_point);
    std::optional<OutputFolder> output;
    if (options.checkpoints.save) output.emplace(world, options.checkpoints.output, resume_point);
    torch::manual_seed(options.dealing.seed);
    return Trainer(options, world, std::move(inputs), std::move(output), resume_point)
        .run(resume_point);
  } catch (const std::exception& error) {
    world.abort(message_of(error));
    throw;
  }
}

}  // namespace transformer
