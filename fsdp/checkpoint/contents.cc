#include "lockstep/fsdp/checkpoint/contents.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace lockstep::internal {

std::string rank_name(std::int64_t rank, std::string_view name) {
  return absl::StrCat("rank/", rank, "/", name);
}

at::Tensor tensor_of_bytes(std::string_view bytes) {
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, memory_of(tensor).begin());
  return tensor;
}

std::string bytes_of(const at::Tensor& tensor) {
  const std::span<char> memory = memory_of(tensor);
  return {memory.begin(), memory.end()};
}

}  // namespace lockstep::internal
