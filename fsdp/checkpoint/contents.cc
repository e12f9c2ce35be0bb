#include "lockstep/fsdp/checkpoint/contents.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/checkpoint/format/json.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"

namespace lockstep::internal {

bool is_reserved(std::string_view name) {
  constexpr std::array kPrefixes{"checkpoint/", "model/",  "optimizer/", "rank/",
                                 "sampler/",    "scaler/", "user/"};
  return std::ranges::any_of(kPrefixes, [&](const char* each) { return name.starts_with(each); });
}

std::string rank_name(std::int64_t rank, std::string_view name) {
  return absl::StrCat("rank/", rank, "/", name);
}

void check_file_name(const std::string& path) {
  if (!stays_inside(path) || *std::filesystem::path(path).begin() == kStateFolder ||
      path == kIndexName || path.ends_with(".safetensors")) {
    throw Error(absl::StrCat("a checkpoint cannot take a file named '", path,
                             "': it must lie within the folder, outside ", kStateFolder,
                             "/, and not pass for weights"));
  }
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

bool is_finite(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() || tensor.element_size() == 1 || tensor.numel() == 0) return true;
  const auto [least, most] = tensor.aminmax();  // One pass, and no copy. A NaN comes through.
  return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
}

}  // namespace lockstep::internal
