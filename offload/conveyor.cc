#include "lockstep/offload/conveyor.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <utility>

#include <tuple>
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/collectives/error.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

// The chunks that are coming in, besides the one in hand. The other slots are going out.
constexpr int kAhead = 3;

}  // namespace

Conveyor::Conveyor(Tier tier, at::Tensor staging) : tier_(tier), staging_(std::move(staging)) {}

void Conveyor::run(std::span<const Job> jobs, VisitChunks visit) {
  const auto for_staged = [&](const Chunk& chunk, Access except, const auto& move) {
    for (std::size_t i = 0; i < chunk.tensors.size(); ++i) {
      const auto& [slab, access] = jobs[chunk.job][i];
      const at::Tensor& tensor = chunk.tensors[i];
      if (slab.tier() == tier_ && access != except)
        move(Operand{slab.narrow(chunk.begin, tensor.numel()), access}, tensor);
    }
  };
  std::deque<Chunk> coming;
  std::size_t job = 0;
  std::int64_t begin = 0;
  try {
    for (int slot = 0; job < jobs.size() || !coming.empty(); slot = (slot + 1) % kSlots) {
      while (job < jobs.size() && std::ssize(coming) <= kAhead) {
        const int next = (slot + static_cast<int>(coming.size())) % kSlots;
        const Chunk& chunk = coming.emplace_back(cut(jobs[job], job, begin, next));
        claim(next);
        for_staged(chunk, Access::kWrite, [&](const Operand& from, const at::Tensor& into) {
          bring(next, from.slab, into);
        });
        begin = chunk.is_last ? 0 : begin + chunk.tensors.front().numel();
        job += chunk.is_last ? 1 : 0;
      }
      const Chunk& chunk = coming.front();
      work_on(slot, chunk, [&] { visit({&chunk, 1}); });
      for_staged(chunk, Access::kRead,
                 [&](const Operand& into, const at::Tensor& from) { put_back(slot, from, into); });
      coming.pop_front();
    }
  } catch (...) {
    try {
      finish();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The first failure is the one to report.
    }
    throw;
  }
  finish();
}

Chunk Conveyor::cut(const Job& job, std::size_t index, std::int64_t begin, int slot) const {
  const auto is_staged = [this](const Operand& operand) { return operand.slab.tier() == tier_; };
  const std::int64_t slot_pages = staging_.numel() / kSlots / kIoAlignment;
  // A chunk is whole pages of each operand.
  std::int64_t staged_bytes = 0;
  std::int64_t page_elements = 1;
  for (const Operand& operand : job) {
    staged_bytes += is_staged(operand) ? operand.slab.element_size() : 0;
    page_elements = std::max(page_elements, kIoAlignment / operand.slab.element_size());
  }
  const std::int64_t most = slot_pages * kIoAlignment / std::max<std::int64_t>(staged_bytes, 1) /
                            page_elements * page_elements;
  TORCH_INTERNAL_ASSERT(most > 0);
  const std::int64_t left = job.front().slab.numel() - begin;
  const std::int64_t count = std::min(left, most);
  Chunk chunk{index, begin, left <= most};
  std::int64_t place = slot * slot_pages * kIoAlignment;
  for (const Operand& operand : job) {
    const Slab part = operand.slab.narrow(begin, count);
    const std::int64_t room = most * part.element_size();
    chunk.tensors.push_back(
        is_staged(operand) ? staging_.narrow(0, std::exchange(place, place + room), part.bytes())
                                 .view(part.dtype())
                           : part.memory());
  }
  return chunk;
}

FileConveyor::FileConveyor(at::Tensor staging, const AioOptions& options,
                           std::chrono::milliseconds patience)
    : Conveyor(Tier::kFile, std::move(staging)),
      engine_(std::make_unique<IoEngine>(options)),
      patience_(patience) {}

// A stalled engine would wait for the disk. It holds the memory that the disk may yet write.
FileConveyor::~FileConveyor() {
  if (has_stalled_) std::ignore = engine_.release();
}

void FileConveyor::transfer(IoCall call, const Slab& slab, const at::Tensor& memory) {
  await({submit(call, slab, memory, /*whole_pages=*/false)});
  slab.file().checked();
}

void FileConveyor::claim(int slot) { await(std::exchange(moving_[slot], {})); }

void FileConveyor::bring(int slot, const Slab& from, const at::Tensor& into) {
  moving_[slot].push_back(submit(IoCall::kRead, from, into, /*whole_pages=*/true));
}

void FileConveyor::work_on(int slot, const Chunk& /*chunk*/, absl::FunctionRef<void()> work) {
  claim(slot);
  work();
}

void FileConveyor::put_back(int slot, const at::Tensor& from, const Operand& into) {
  moving_[slot].push_back(
      submit(IoCall::kWrite, into.slab, from, /*whole_pages=*/into.access == Access::kUpdate));
}

void FileConveyor::finish() {
  std::vector<std::shared_future<void>> all;
  for (const auto& slot : std::exchange(moving_, decltype(moving_)(kSlots)))
    all.insert(all.end(), slot.begin(), slot.end());
  await(all);
}

void FileConveyor::await(const std::vector<std::shared_future<void>>& transfers) {
  for (const auto& each : transfers) {
    has_stalled_ = has_stalled_ || each.wait_for(patience_) != std::future_status::ready;
    if (has_stalled_) throw_stalled();
  }
  for (const auto& each : transfers) each.get();
}

void FileConveyor::throw_stalled() const {
  throw Error(absl::StrCat("the disk of swap file '", path_,
                           "' has stalled: a transfer did not end within ",
                           absl::FormatDuration(absl::FromChrono(patience_))));
}

// A slot has room for the rest of the last page. Taking that along keeps a step out of the page
// cache.
std::shared_future<void> FileConveyor::submit(IoCall call, const Slab& slab,
                                              const at::Tensor& memory, bool whole_pages) {
  std::span<char> bytes = memory_of(memory);
  if (whole_pages && slab.file_offset() % kIoAlignment == 0)
    bytes = {bytes.data(), static_cast<std::size_t>(extent_bytes(slab.bytes()))};
  if (has_stalled_) throw_stalled();
  const std::shared_ptr<const IoFile>& file = slab.file().checked();
  path_ = file->buffered.path();
  return engine_->submit(call, file, bytes, slab.file_offset(),
                         std::make_shared<at::Tensor>(memory));
}

DeviceConveyor::DeviceConveyor(at::Tensor staging, Streams& streams)
    : Conveyor(Tier::kHost, std::move(staging)), streams_(streams) {
  streams.note("allocate", {.writes = {this->staging()}});
  last_use_.assign(kSlots, streams.record(Stream::kCompute));
}

void DeviceConveyor::claim(int slot) {
  streams_.wait(Stream::kFetch, last_use_[slot], Edge::kBufferReused);
  last_use_[slot] = streams_.record(Stream::kFetch);
}

void DeviceConveyor::bring(int slot, const Slab& from, const at::Tensor& into) {
  streams_.run(Stream::kFetch, "fetch", {.reads = {from.use()}, .writes = {into}},
               [from, into] { into.copy_(from.memory(), /*non_blocking=*/true); });
  last_use_[slot] = streams_.record(Stream::kFetch);
}

void DeviceConveyor::work_on(int slot, const Chunk& chunk, absl::FunctionRef<void()> work) {
  streams_.wait(Stream::kCompute, last_use_[slot], Edge::kFetched);
  streams_.run(Stream::kCompute, "work", {.writes = chunk.tensors}, [&] { work(); });
  last_use_[slot] = streams_.record(Stream::kCompute);
}

void DeviceConveyor::put_back(int slot, const at::Tensor& from, const Operand& into) {
  streams_.wait(Stream::kStore, last_use_[slot], Edge::kStoreReady);
  streams_.run(Stream::kStore, "store", {.reads = {from}, .writes = {into.slab.use()}},
               [from, slab = into.slab] { slab.memory().copy_(from, /*non_blocking=*/true); });
  last_use_[slot] = streams_.record(Stream::kStore);
}

void DeviceConveyor::finish() {
  for (const Event& event : last_use_) streams_.wait(Stream::kCompute, event, Edge::kBufferFreed);
}

}  // namespace lockstep::internal
