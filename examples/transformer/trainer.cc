#include "lockstep/examples/transformer/trainer.h"

#include <torch/utils.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/fail.h"
#include "lockstep/examples/transformer/gather_report.h"
#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/optimizer.h"
#include "lockstep/examples/transformer/precision.h"
#include "lockstep/examples/transformer/report/metrics_file.h"
#include "lockstep/examples/transformer/report/printable.h"
#include "lockstep/examples/transformer/report/progress.h"
#include "lockstep/lockstep.h"

namespace transformer {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int64_t kByteVocabulary = 256;
// In fp16, one batch can overflow in forward. If this many do in a row, the weights have diverged.
constexpr int kFp16OverflowsInARow = 10;

// Ranks that disagree here would train some samples twice and others never, without an error.
void check_ranks_agree(const lockstep::World& world, const TrainOptions& options,
                       const Inputs& inputs) {
  const std::vector<std::int64_t> plan = {
      static_cast<std::int64_t>(inputs.training.fingerprint()),
      inputs.validation ? static_cast<std::int64_t>(inputs.validation->fingerprint()) : 0,
      inputs.total_steps.value_or(-1), options.accumulate, options.eval_every};
  const std::vector<at::Tensor> plans = world.all_gather(at::tensor(plan));
  for (int rank = 1; rank < world.size(); ++rank) {
    if (!plans[rank].equal(plans[0])) {
      fail("rank ", rank, " has other data than rank 0; all need the same files and flags");
    }
  }
}

class Trainer : public lockstep::Joinable {
 public:
  Trainer(const TrainOptions& options, const lockstep::World& world, Inputs inputs)
      : options_(options),
        world_(world),
        inputs_(std::move(inputs)),
        metrics_(world.rank() == 0 && !options.metrics.empty()
                     ? std::make_optional<MetricsFile>(options.metrics)
                     : std::nullopt),
        progress_(std::cout, stdout_is_terminal(), inputs_.total_steps),
        dtype_(choose_dtype(options.model_options.precision, world)),
        model_(LanguageModel::build(inputs_.config, options.model_options, dtype_, world)),
        optimizer_(make_optimizer(model_.sharded(), options.optimizer, inputs_.total_steps)),
        scaler_(make_scaler(dtype_, options.batch_size * inputs_.seq_len, world)) {}

  void run() {
    describe_run();
    step_start_ = Clock::now();
    for (std::int64_t epoch = 0; !is_finished(); ++epoch) train_epoch(epoch);
    if (!is_evaluation_step()) evaluate();
    print_sample();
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
  bool is_finished() const { return step_ == inputs_.total_steps; }

  bool is_evaluation_step() const {
    return step_ > 0 && options_.eval_every > 0 && step_ % options_.eval_every == 0;
  }

  void train_epoch(std::int64_t epoch) {
    lockstep::Join join(world_, {this});
    const std::int64_t batches = inputs_.training.batch_count();
    for (std::int64_t first = 0; first < batches && !is_finished(); first += options_.accumulate) {
      const LocalStep local =
          train_step(epoch, first, std::min(first + options_.accumulate, batches));
      lockstep::Join::notify_join_context(*this);
      end_step(local);
    }
    join.finish();
  }

  LocalStep train_step(std::int64_t epoch, std::int64_t first_batch, std::int64_t end_batch) {
    LocalStep local;
    local.loss_sum = zero();
    for (std::int64_t index = first_batch; index < end_batch; ++index) {
      const Batch batch = inputs_.training.batch(epoch, index);
      const at::Tensor loss = model_.training_loss(batch);
      model_.sharded().backward(scaler_.scale(loss),
                                /*weight=*/static_cast<double>(batch.target_count));
      local.loss_sum += loss.detach();
      local.tokens += batch.target_count;
    }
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
    if (std::optional<StepReport> report = gather_report(world_, local)) {
      const Clock::time_point now = Clock::now();
      report->step = step_;
      report->seconds = std::chrono::duration<double>(now - step_start_).count();
      step_start_ = now;
      if (metrics_) metrics_->write_step(*report);
      progress_.show_step(*report);
      check_not_diverged(report->loss);
    }
    if (is_evaluation_step()) evaluate();
  }

  void check_not_diverged(double loss) {
    non_finite_losses_ = std::isfinite(loss) ? 0 : non_finite_losses_ + 1;
    if (non_finite_losses_ >= (dtype_ == at::kHalf ? kFp16OverflowsInARow : 1)) {
      fail("the loss is not finite at step ", step_, "; try a lower --lr");
    }
  }

  // Ranks may have different numbers of batches. That needs no Join: one that is waiting in a
  // collective serves the others.
  void evaluate() {
    if (!inputs_.validation) return;
    Loader& validation = *inputs_.validation;
    at::Tensor loss_sum = zero();
    std::int64_t tokens = 0;
    for (std::int64_t index = 0; index < validation.batch_count(); ++index) {
      const Batch batch = validation.batch(/*epoch=*/0, index);
      loss_sum += model_.evaluation_loss(batch);
      tokens += batch.target_count;
    }
    const auto weight = static_cast<double>(tokens);
    const auto val_loss = world_.weighted_mean(loss_sum / weight, weight).item<double>();
    if (metrics_) metrics_->write_evaluation(step_, val_loss);
    note(absl::StrFormat("step %d  validation loss %.3f", step_, val_loss));
    step_start_ = Clock::now();
  }

  void print_sample() {
    const bool writes_text =
        inputs_.config.vocab_size <= kByteVocabulary && !is_mock(options_.data);
    if (world_.rank() == 0 && writes_text && options_.sample_tokens > 0) {
      const Sample prompt = {inputs_.training.first_sample().front()};
      const Sample tokens = model_.generate(prompt, options_.sample_tokens, inputs_.seq_len);
      note("sample:");
      note(printable(std::string(tokens.begin(), tokens.end())));
    }
    // The other ranks serve their shards from here.
    world_.barrier();
  }

  void describe_run() {
    const bool sharded = options_.model_options.strategy != lockstep::Strategy::kDdp;
    note(absl::StrFormat("%s: %.1fM parameters in %s, %s over %d %s on %s", options_.model,
                         static_cast<double>(model_.parameter_count()) / 1e6, name_of(dtype_),
                         sharded ? "sharded" : "replicated", world_.size(),
                         world_.size() == 1 ? "rank" : "ranks",
                         c10::DeviceTypeName(world_.device().type())));
    if (options_.summary) {
      note(std::string(absl::StripTrailingAsciiWhitespace(model_.sharded().summary())));
    }
    if (is_mock(options_.data)) return;
    note(absl::StrCat("samples per epoch, by rank: ",
                      absl::StrJoin(inputs_.training.samples_per_rank(), ", ")));
  }

  void note(const std::string& text) {
    if (world_.rank() == 0) progress_.note(text);
  }

  at::Tensor zero() const { return at::zeros({}, at::device(world_.device()).dtype(at::kDouble)); }

  TrainOptions options_;
  lockstep::World world_;
  Inputs inputs_;
  // Opened before the model is built, which can take minutes, so that a bad path fails at once.
  std::optional<MetricsFile> metrics_;
  Progress progress_;
  c10::ScalarType dtype_;
  LanguageModel model_;
  std::unique_ptr<lockstep::Optimizer> optimizer_;
  lockstep::GradScaler scaler_;
  std::int64_t step_ = 0;
  int non_finite_losses_ = 0;
  Clock::time_point step_start_;
};

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

void train(const TrainOptions& options, const lockstep::World& world) {
  try {
    Inputs inputs = open_inputs(options, world.rank(), world.size());
    check_ranks_agree(world, options, inputs);
    torch::manual_seed(options.dealing.seed);
    Trainer trainer(options, world, std::move(inputs));
    // Each rank draws its own dropout masks.
    torch::manual_seed(options.dealing.seed + 1 + world.rank());
    trainer.run();
  } catch (const std::exception& error) {
    world.abort(message_of(error));
    throw;
  }
}

}  // namespace transformer
