#include "lockstep/examples/transformer/divergence.h"

#include <cmath>

#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

constexpr int kFp16BadLosses = 10;
// Each such step is skipped. In fp16 that is also how the loss scale comes down.
constexpr int kBadGradients = 10;
constexpr int kFp16BadGradients = 100;
constexpr char kAdvice[] = "; try a lower --lr";

}  // namespace

void DivergenceCheck::check_step(const StepReport& report) {
  bad_losses_ = std::isfinite(report.loss) ? 0 : bad_losses_ + 1;
  if (bad_losses_ >= (is_fp16_ ? kFp16BadLosses : 1)) {
    fail("the loss is not finite at step ", report.step, kAdvice);
  }
  bad_gradients_ = std::isfinite(report.grad_norm) ? 0 : bad_gradients_ + 1;
  if (bad_gradients_ >= (is_fp16_ ? kFp16BadGradients : kBadGradients)) {
    fail("the gradient is not finite in ", bad_gradients_, " steps up to ", report.step, kAdvice);
  }
}

void DivergenceCheck::check_validation(double loss, std::int64_t step, bool is_last) const {
  if (!std::isfinite(loss) && (is_last || !is_fp16_)) {
    fail("the validation loss is not finite after step ", step, kAdvice);
  }
}

void DivergenceCheck::check_weights(LanguageModel& model, Inputs& inputs, std::int64_t step) const {
  for (int index = 0; index < (is_fp16_ ? kFp16BadLosses : 1); ++index) {
    const Batch batch = make_batch({inputs.training.row(index)});
    const at::Tensor loss = model.sharded().world().weighted_mean(model.evaluate({batch}), 1);
    if (std::isfinite(loss.item<double>())) return;
  }
  fail("the loss is not finite after step ", step, ", so those weights were not saved", kAdvice);
}

}  // namespace transformer
