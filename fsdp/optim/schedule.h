#pragma once

#include <cstdint>
#include <functional>

namespace lockstep {

/// Maps the number of steps taken so far to a factor on the learning rate. It must depend on
/// nothing else.
using Schedule = std::function<double(std::int64_t)>;

/// Rises in equal increments from 1 / `warmup_steps` to 1, and stays there.
Schedule warmup_schedule(std::int64_t warmup_steps);

/// Warms up likewise, then falls along half a cosine to `final_factor`, which it reaches after
/// `total_steps` and keeps.
Schedule cosine_schedule(std::int64_t warmup_steps, std::int64_t total_steps,
                         double final_factor = 0);

}  // namespace lockstep
