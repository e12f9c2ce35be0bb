#include "lockstep/offload/io/staged_io.h"

#include <algorithm>
#include <array>

#include "absl/cleanup/cleanup.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {

void transfer_staged(IoEngine& engine, IoCall call, const std::shared_ptr<const IoFile>& file,
                     const at::Tensor& bytes, std::int64_t offset, const at::Tensor& staging) {
  const std::int64_t half = staging.numel() / 2;
  const std::int64_t parts = (bytes.numel() + half - 1) / half;
  const auto part = [&](std::int64_t i) { return bytes.slice(0, i * half, (i + 1) * half); };
  const auto place = [&](std::int64_t i) {
    return staging.narrow(0, i % 2 * half, part(i).numel());
  };
  std::array<std::shared_future<void>, 2> moving;
  const absl::Cleanup settle = [&] {
    for (const auto& each : moving) {
      if (each.valid()) each.wait();
    }
  };
  for (std::int64_t i = 0; i <= parts; ++i) {
    if (i < parts) {
      if (call == IoCall::kWrite) place(i).copy_(part(i));
      moving[i % 2] = engine.submit(call, file, memory_of(place(i)), offset + (i * half));
    }
    if (i == 0) continue;
    moving[(i - 1) % 2].get();
    if (call == IoCall::kRead) part(i - 1).copy_(place(i - 1));
  }
}

}  // namespace lockstep::internal
