#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <chrono>
#include "lockstep/collectives/streams/streams.h"
#include "lockstep/offload/conveyor.h"
#include "lockstep/offload/offload_policy.h"
#include "lockstep/offload/slab.h"

namespace lockstep::internal {

// An OffloadPolicy, checked and worked out.
struct Tiers {
  // Throws, naming the option, if one is out of range.
  explicit Tiers(OffloadPolicy chosen);

  // Empty without offloading.
  std::string describe() const;

  OffloadPolicy policy;
  Tier shards = Tier::kDevice;  // And their gradients.
  Tier state = Tier::kDevice;   // The optimizers'.
};

// Makes one model's slabs, and moves values between them and tensors.
//
// The host can touch an offloaded slab only once the streams have finished with it. So on the
// compute stream, calls that touch one first drain all streams. That is what a step costs under
// offloading. On the other streams no call waits for a GPU or a disk, and sums are made where they
// live: values cross the bus once, in the tensor's dtype.
class Offloader : public std::enable_shared_from_this<Offloader> {
 public:
  // `timeout` is the world's.
  Offloader(Tiers tiers, Streams& streams, c10::Device device, std::chrono::milliseconds timeout);

  const Tiers& tiers() const { return tiers_; }
  // Where shards are worked on.
  c10::Device home() const { return tiers_.shards == Tier::kDevice ? device_ : c10::kCPU; }
  // Whether a sweep over shards and state finds all of them at home, in memory.
  bool works_in_place() const {
    return tiers_.state == tiers_.shards && tiers_.state != Tier::kFile;
  }

  // Throws, with the bytes needed, unless there is room for slabs of these sizes.
  void reserve(Tier tier, std::span<const std::int64_t> sizes, std::string_view purpose);
  Slab allocate(Tier tier, std::int64_t numel, at::ScalarType dtype);
  Slab zeros(Tier tier, std::int64_t numel, at::ScalarType dtype);

  // From a task on `stream`. The tensor may be on any device, and may differ in floating-point
  // dtype.
  void load(Stream stream, const at::Tensor& into, const Slab& from);
  // into = from * scale, or with `adds`, into += from * scale.
  void store(Stream stream, const Slab& into, const at::Tensor& from, double scale = 1,
             bool adds = false);
  // From a task on the compute stream. Shows `visit` all of the jobs' elements, in order, at home.
  // Those that are there already come in one call.
  void sweep(std::span<const Job> jobs, VisitChunks visit);
  // The same, for one slab.
  void sweep(const Slab& slab, Access access, absl::FunctionRef<void(const at::Tensor&)> visit);

  std::int64_t swap_bytes() const { return swap_ ? swap_->allocated_bytes() : 0; }
  std::int64_t staging_bytes() const { return staging_bytes_; }

 private:
  void prepare(Stream stream, Tier tier);
  // These do the work on the calling thread.
  void read_file(Stream stream, const at::Tensor& into, const Slab& from);
  void store_on_host(Stream stream, const Slab& into, const at::Tensor& from, double scale,
                     bool adds);
  // Calls visit(a piece of `tensor`, the same piece of `slab`, pinned memory for it), in order.
  using VisitPiece = absl::FunctionRef<void(const at::Tensor&, const Slab&, const at::Tensor&)>;
  void cross_bus(Stream stream, const at::Tensor& tensor, const Slab& slab, VisitPiece visit);
  std::int64_t staging_share(Stream stream) const;
  FileConveyor& conveyor(Stream stream);

  Tiers tiers_;
  Streams& streams_;
  c10::Device device_;
  std::chrono::milliseconds timeout_;
  std::optional<c10::Device> pins_for_;
  std::shared_ptr<SwapFile> swap_;
  // Each is used by one stream's tasks alone.
  std::array<std::unique_ptr<FileConveyor>, kStreamCount> conveyors_;
  std::array<at::Tensor, kStreamCount> bus_buffers_;
  std::atomic<std::int64_t> staging_bytes_ = 0;
};

}  // namespace lockstep::internal
