#pragma once

#include <torch/arg.h>
#include <torch/data/samplers/base.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/mesh.h"
#include "lockstep/collectives/world.h"

namespace lockstep {

namespace internal {
struct SamplerState;
}  // namespace internal

struct SamplerOptions {
  TORCH_ARG(bool, shuffle) = true;
  /// The same on every rank.
  TORCH_ARG(std::uint64_t, seed) = 0;
};

/// A point in the order of samples. It means the same for any number of ranks.
struct SamplerPosition {
  std::uint64_t epoch = 0;
  /// The samples of this epoch that all ranks together have used.
  std::uint64_t samples = 0;
};

/// A sampler for torch::data::make_data_loader that gives each sample to exactly one rank in each
/// epoch. It neither pads nor drops, so ranks may get different numbers of batches: use it inside a
/// Join. Each pass over the loader is the next epoch, in a new order.
///
/// Copies share their state, so the one you keep still steers the one that the loader took. No call
/// communicates.
class DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  /// The size and the options must be the same on every rank. If not, next() throws once the ranks
  /// have made a collective call.
  DistributedSampler(std::size_t dataset_size, const World& world,
                     const SamplerOptions& options = {}, CallSite site = CallSite::current());

  /// The same, but it deals to *teams*: ranks that differ only along the mesh's dimensions
  /// "pipeline", "context" and "tensor" get the same samples.
  DistributedSampler(std::size_t dataset_size, const World& world, const Mesh& mesh,
                     const SamplerOptions& options = {}, CallSite site = CallSite::current());

  std::size_t dataset_size() const;
  const SamplerOptions& options() const;

  /// Where all ranks stand once each has trained `batches` batches of the current pass, or has run
  /// out. A loader's workers read ahead, so only the training loop knows that number. Resume every
  /// rank from rank 0's position: it is the last to run out. Throws if ranks have different batch
  /// sizes, which only a Checkpointer can resume.
  SamplerPosition position_after(std::size_t batches) const;
  /// Makes the next pass start at `position`.
  void seek(SamplerPosition position);

  /// These are for the loader. save() stores the position after the batches handed out so far; load
  /// rank 0's.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct internal::SamplerState;

  std::shared_ptr<internal::SamplerState> state_;
};

}  // namespace lockstep
