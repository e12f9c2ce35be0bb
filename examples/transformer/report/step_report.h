#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace transformer {

/// What a step's routers did.
struct RouterReport {
  /// The load-balancing loss before its weight: the micro-batches' mean, by their targets.
  double loss = 0;
  /// Each expert's share of all layers' choices.
  std::vector<double> load;
  /// The busiest expert's tokens over its layer's mean.
  double imbalance = 0;
};

/// One optimizer step, over all ranks.
struct StepReport {
  /// From 1.
  std::int64_t step = 0;
  /// The mean over `tokens` targets.
  double loss = 0;
  std::int64_t tokens = 0;
  int active_ranks = 0;
  /// The ranks that had no data for this step, in order.
  std::vector<int> joined_ranks;
  double lr = 0;
  /// Before clipping.
  double grad_norm = 0;
  double seconds = 0;
  /// In which compute waited for data or for other ranks: the mean over the active ones.
  double exposed_seconds = 0;
  /// Model FLOPs utilisation, from 0 to 1, if the hardware's peak is known.
  std::optional<double> utilisation{};
  std::optional<RouterReport> routers{};
  /// The highest of any rank so far.
  std::int64_t peak_memory_bytes = 0;
  /// What rank 0 sent to other replicas.
  std::int64_t replica_traffic_bytes = 0;
  /// Some rank has been.
  bool asked_to_stop = false;
  /// By some rank's clock.
  bool autosave_is_due = false;
};

}  // namespace transformer
