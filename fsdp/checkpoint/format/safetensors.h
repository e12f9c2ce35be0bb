// The safetensors format: the length of a JSON header in 8 bytes, the header, and then the tensors,
// row-major and without gaps. An index says which of several files holds each tensor.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace lockstep::internal {

inline constexpr char kWeightsName[] = "model.safetensors";
inline constexpr char kIndexName[] = "model.safetensors.index.json";

struct TensorInfo {
  std::string name;
  c10::ScalarType dtype{};
  std::vector<std::int64_t> shape{};

  std::int64_t numel() const;
  std::int64_t bytes() const;
};

struct StoredTensor : TensorInfo {
  std::filesystem::path file{};
  std::int64_t offset = 0;  // From the start of the file.
};

// Throws unless the header describes exactly the rest of the file.
std::vector<StoredTensor> read_safetensors_header(const std::filesystem::path& path);
struct SafetensorsIndex {
  std::filesystem::path path;
  std::map<std::filesystem::path, std::vector<std::string>> names_by_file{};

  std::vector<std::filesystem::path> files() const;
  // Those of all the files' tensors that it lists. Throws unless each is where it says.
  std::vector<StoredTensor> select(const std::vector<StoredTensor>& found) const;
};

SafetensorsIndex read_safetensors_index(const std::filesystem::path& path);

// All that comes before the first of `tensors`, which follow in this order.
std::string safetensors_header(const std::vector<TensorInfo>& tensors);
// `files` gives each tensor's file.
std::string safetensors_index(const std::map<std::string, std::string>& files,
                              std::int64_t total_bytes);

}  // namespace lockstep::internal
