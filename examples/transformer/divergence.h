#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/report/step_report.h"

namespace transformer {

/// Ends a run whose weights have become useless. In fp16, single batches overflow even in a good
/// run, so it takes several in a row.
class DivergenceCheck {
 public:
  explicit DivergenceCheck(c10::ScalarType dtype) : is_fp16_(dtype == at::kHalf) {}

  void check_step(const StepReport& report);
  void check_validation(double loss, std::int64_t step, bool is_last) const;
  /// Collective. A step's loss is that of the weights before it, so this tries those that are about
  /// to be saved.
  void check_weights(LanguageModel& model, Inputs& inputs, std::int64_t step) const;

 private:
  bool is_fp16_;
  int bad_losses_ = 0;
  int bad_gradients_ = 0;
};

}  // namespace transformer
