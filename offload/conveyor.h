// A conveyor carries slabs past a function, a chunk at a time, through a ring of staging slots.
// While one chunk is worked on, the next ones are on their way in and the last ones on their way
// out.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <chrono>
#include <string>
#include "absl/functional/function_ref.h"
#include "lockstep/collectives/streams/streams.h"
#include "lockstep/offload/slab.h"

namespace lockstep::internal {

enum class Access : std::uint8_t { kRead, kWrite, kUpdate };

struct Operand {
  Slab slab;
  Access access;
};

// Slabs of one length, whose elements are worked on side by side. A job that writes a slab must be
// the only one to use it, and the rest of its last page.
using Job = std::vector<Operand>;

// Part of a job. Even an empty job has one.
struct Chunk {
  std::size_t job = 0;
  std::int64_t begin = 0;
  bool is_last = true;
  std::vector<at::Tensor> tensors{};  // By operand.
};

using VisitChunks = absl::FunctionRef<void(std::span<const Chunk>)>;

// One thread at a time.
class Conveyor {
 public:
  static constexpr int kSlots = 6;

  virtual ~Conveyor() = default;

  // Operands that are not on this conveyor's tier are used where they are.
  void run(std::span<const Job> jobs, VisitChunks visit);

 protected:
  // `staging` is of bytes.
  Conveyor(Tier tier, at::Tensor staging);
  const at::Tensor& staging() const { return staging_; }

  // The slot's last chunk must be out before the next comes in.
  virtual void claim(int slot) = 0;
  virtual void bring(int slot, const Slab& from, const at::Tensor& into) = 0;
  // Calls `work` once all that was brought has arrived.
  virtual void work_on(int slot, const Chunk& chunk, absl::FunctionRef<void()> work) = 0;
  virtual void put_back(int slot, const at::Tensor& from, const Operand& into) = 0;
  // All is out when this returns. It is also called after a failure.
  virtual void finish() = 0;

 private:
  Chunk cut(const Job& job, std::size_t index, std::int64_t begin, int slot) const;

  Tier tier_;
  at::Tensor staging_;
};

// From a file to host memory.
class FileConveyor : public Conveyor {
 public:
  // A wait that takes longer than `patience` throws, and so does every later call.
  FileConveyor(at::Tensor staging, const AioOptions& options, std::chrono::milliseconds patience);
  FileConveyor(const FileConveyor&) = delete;
  FileConveyor& operator=(const FileConveyor&) = delete;
  ~FileConveyor() override;

  // Moves a slab straight to or from host memory of its size, and blocks.
  void transfer(IoCall call, const Slab& slab, const at::Tensor& memory);

 private:
  void claim(int slot) override;
  void bring(int slot, const Slab& from, const at::Tensor& into) override;
  void work_on(int slot, const Chunk& chunk, absl::FunctionRef<void()> work) override;
  void put_back(int slot, const at::Tensor& from, const Operand& into) override;
  void finish() override;

  std::shared_future<void> submit(IoCall call, const Slab& slab, const at::Tensor& memory,
                                  bool whole_pages);

  // Throws the first error only once all have ended.
  void await(const std::vector<std::shared_future<void>>& transfers);
  [[noreturn]] void throw_stalled() const;

  std::unique_ptr<IoEngine> engine_;
  std::chrono::milliseconds patience_;
  std::string path_;  // Of the last transfer.
  bool has_stalled_ = false;
  std::vector<std::vector<std::shared_future<void>>> moving_{kSlots};
};

// From host memory to the device, for work on the compute stream. Callers hold the streams.
class DeviceConveyor : public Conveyor {
 public:
  DeviceConveyor(at::Tensor staging, Streams& streams);

 private:
  void claim(int slot) override;
  void bring(int slot, const Slab& from, const at::Tensor& into) override;
  void work_on(int slot, const Chunk& chunk, absl::FunctionRef<void()> work) override;
  void put_back(int slot, const at::Tensor& from, const Operand& into) override;
  void finish() override;

  Streams& streams_;
  std::vector<Event> last_use_;
};

}  // namespace lockstep::internal
