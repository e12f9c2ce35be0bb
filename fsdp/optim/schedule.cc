#include "lockstep/fsdp/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/collectives/error.h"

namespace lockstep {

Schedule warmup_schedule(std::int64_t warmup_steps) {
  if (warmup_steps < 0) throw Error("a schedule's warm-up cannot be negative");
  return [warmup_steps](std::int64_t step) {
    return step < warmup_steps ? static_cast<double>(step + 1) / static_cast<double>(warmup_steps)
                               : 1.0;
  };
}

Schedule cosine_schedule(std::int64_t warmup_steps, std::int64_t total_steps, double final_factor) {
  if (total_steps < 0 || !std::isfinite(final_factor) || final_factor < 0) {
    throw Error("a cosine schedule needs a length and a final factor of 0 or more");
  }
  return [=, warmup = warmup_schedule(warmup_steps)](std::int64_t step) {
    if (step < warmup_steps) return warmup(step);
    if (step >= total_steps) return final_factor;
    const double progress =
        static_cast<double>(step - warmup_steps) / static_cast<double>(total_steps - warmup_steps);
    return std::lerp(final_factor, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
  };
}

}  // namespace lockstep
