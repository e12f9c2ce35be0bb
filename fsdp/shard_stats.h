#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lockstep {

/// One rank's counters for one sharded model.
struct ShardStats {
  /// This rank's share of the parameters, and of their gradients.
  std::int64_t parameter_bytes = 0;
  std::int64_t gradient_bytes = 0;
  /// In half precision, the share of the parameters again, as gathers send it.
  std::int64_t rounded_bytes = 0;
  /// What is kept for ShardOptions::reshard_group_size.
  std::int64_t resharded_bytes = 0;
  /// Whole parameters held now, and the most ever held.
  std::int64_t gathered_bytes = 0;
  std::int64_t peak_gathered_bytes = 0;
  /// Whole gradients that have not been reduced yet.
  std::int64_t unreduced_bytes = 0;
  /// Everything allocated for whole parameters and gradients, in use or waiting to be reused.
  std::int64_t buffer_bytes = 0;
  /// Under an NVMeOffloadPolicy: what is in the file, optimizer state included, and the host memory
  /// through which it passes.
  std::int64_t swap_bytes = 0;
  std::int64_t staging_bytes = 0;

  /// Collectives so far, those served for other ranks included, and their unsharded sizes. A unit
  /// takes one for each kind of parameter that it holds. Gathers that need no other rank are not
  /// counted.
  std::int64_t gathers = 0;
  std::int64_t gather_traffic_bytes = 0;
  std::int64_t reduces = 0;
  std::int64_t reduce_traffic_bytes = 0;
  /// What this rank has sent to other replicas: of gradients, 1-bit momenta and Muon's updates.
  std::int64_t replica_traffic_bytes = 0;
  /// The units that this rank made ready before it needed them.
  std::int64_t prefetches = 0;
  /// Collectives on activations among teammates, and the sizes of their buffers.
  std::int64_t team_collectives = 0;
  std::int64_t team_traffic_bytes = 0;
  /// The part of those bytes that was gathered for each operator that cannot work on parts.
  std::map<std::string, std::int64_t> operators_without_rule{};
  /// Collectives among the ranks that experts are spread over, and the bytes of the rows that this
  /// rank has sent to others and received from them.
  std::int64_t expert_collectives = 0;
  std::int64_t expert_traffic_bytes = 0;
};

}  // namespace lockstep
