// cuDNN wants a recurrent layer's weights packed in its own way. A sharded layer's lie in their
// flat, so cuDNN packs a copy in each call.
#pragma once

#include <c10/util/Exception.h>

namespace lockstep::internal {

// While it lives, this thread drops cuDNN's advice to call flatten_parameters(), which would come
// with every forward and could not be followed.
class NoPackingAdvice final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (!warning.msg().starts_with("RNN module weights are not part of single contiguous chunk")) {
      outer_->process(warning);
    }
  }

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace lockstep::internal
