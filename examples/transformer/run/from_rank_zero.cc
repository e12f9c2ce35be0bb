#include "lockstep/examples/transformer/run/from_rank_zero.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>

#include <cstdint>

#include "absl/strings/str_split.h"

namespace transformer {

std::vector<std::string> from_rank_zero(const lockstep::World& world,
                                        const std::function<std::vector<std::string>()>& find) {
  std::string bytes;
  if (world.rank() == 0) {
    for (const std::string& each : find()) bytes += each + '\0';
  }
  const at::Tensor size = at::scalar_tensor(std::ssize(bytes), at::kLong);
  world.broadcast(size, 0);
  bytes.resize(size.item<std::int64_t>());
  if (bytes.empty()) return {};
  world.broadcast(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte), 0);
  bytes.pop_back();
  return absl::StrSplit(bytes, absl::ByChar('\0'));
}

}  // namespace transformer
