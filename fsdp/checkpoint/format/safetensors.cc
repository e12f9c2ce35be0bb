#include "lockstep/fsdp/checkpoint/format/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/format/json.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;
using c10::ScalarType;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr std::int64_t kLengthBytes = 8;
constexpr std::size_t kMaxDimensions = 64;
constexpr char kMetadata[] = "__metadata__";

struct Dtype {
  std::string_view name;
  ScalarType type;
};

constexpr auto kDtypes = std::to_array<Dtype>({
    {"F64", ScalarType::Double},
    {"F32", ScalarType::Float},
    {"F16", ScalarType::Half},
    {"BF16", ScalarType::BFloat16},
    {"F8_E4M3", ScalarType::Float8_e4m3fn},
    {"F8_E5M2", ScalarType::Float8_e5m2},
    {"C64", ScalarType::ComplexFloat},
    {"I64", ScalarType::Long},
    {"I32", ScalarType::Int},
    {"I16", ScalarType::Short},
    {"I8", ScalarType::Char},
    {"U64", ScalarType::UInt64},
    {"U32", ScalarType::UInt32},
    {"U16", ScalarType::UInt16},
    {"U8", ScalarType::Byte},
    {"BOOL", ScalarType::Bool},
});

// Its offset is from the start of the data.
StoredTensor parse_tensor(const JsonFile& header, const std::string& name) {
  const json& entry = header.object(header.root(), name);
  const auto refuse = [&](const auto&... why) {
    header.fail(absl::StrCat("tensor '", name, "' ", why...));
  };
  const std::string& dtype_name = header.text(entry, "dtype");
  const auto* dtype = std::ranges::find(kDtypes, dtype_name, &Dtype::name);
  if (dtype == kDtypes.end()) refuse("has the unknown dtype ", dtype_name);
  StoredTensor tensor{{name, dtype->type}};

  const json& shape = header.array(entry, "shape");
  if (shape.size() > kMaxDimensions) refuse("has over ", kMaxDimensions, " dimensions");
  auto extent = static_cast<std::int64_t>(c10::elementSize(tensor.dtype));
  for (const json& size : shape) {
    tensor.shape.push_back(header.as_count(size, "shape"));
    if (__builtin_mul_overflow(extent, std::max<std::int64_t>(tensor.shape.back(), 1), &extent)) {
      refuse("has a shape too large for any file");
    }
  }
  const json& offsets = header.array(entry, "data_offsets");
  if (offsets.size() != 2) refuse("needs two data_offsets");
  tensor.offset = header.as_count(offsets[0], "data_offsets");
  const std::int64_t given = header.as_count(offsets[1], "data_offsets") - tensor.offset;
  if (given != tensor.bytes()) {
    refuse("is given ", given, " bytes, but its shape needs ", tensor.bytes());
  }
  return tensor;
}

std::string read_header_text(const File& file) {
  const std::string start = file.read(0, kLengthBytes);
  if (start == "version ") {
    fail_damaged(file.path(), "it is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof(length));
  if (length > kMaxJsonBytes) {
    fail_damaged(file.path(), absl::StrCat("it is no safetensors file, or its header of ", length,
                                           " bytes is over the limit of ", kMaxJsonBytes));
  }
  return file.read(kLengthBytes, static_cast<std::int64_t>(length));
}

}  // namespace

std::int64_t TensorInfo::numel() const {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

std::int64_t TensorInfo::bytes() const {
  return numel() * static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::vector<StoredTensor> read_safetensors_header(const fs::path& path) {
  const File file = File::open_to_read(path);
  const std::string text = read_header_text(file);
  const JsonFile header(path, text);
  std::vector<StoredTensor> tensors;
  for (const auto& item : header.root().items()) {
    if (item.key() != kMetadata) tensors.push_back(parse_tensor(header, item.key()));
  }
  std::ranges::sort(tensors, {},
                    [](const StoredTensor& each) { return std::pair(each.offset, each.bytes()); });

  const std::int64_t data_start = kLengthBytes + std::ssize(text);
  std::int64_t data_bytes = 0;
  for (StoredTensor& tensor : tensors) {
    if (tensor.offset != data_bytes) {
      header.fail(absl::StrCat("tensor '", tensor.name, "' overlaps another or leaves a gap"));
    }
    data_bytes += tensor.bytes();
    tensor.file = path;
    tensor.offset += data_start;
  }
  if (const std::int64_t needed = data_start + data_bytes; needed != file.size()) {
    header.fail(absl::StrCat(needed > file.size() ? "it is truncated: " : "", "it has ",
                             file.size(), " bytes, but its header describes ", needed));
  }
  return tensors;
}

SafetensorsIndex read_safetensors_index(const fs::path& path) {
  const JsonFile text(path, read_file(path, kMaxJsonBytes));
  const json& map = text.object(text.root(), "weight_map");
  SafetensorsIndex index{path};
  for (const auto& item : map.items()) {
    const std::string& file = text.text(map, item.key());
    text.require_inside(file);
    index.names_by_file[path.parent_path() / file].push_back(item.key());
  }
  return index;
}

std::vector<fs::path> SafetensorsIndex::files() const {
  std::vector<fs::path> files;
  for (const auto& [file, names] : names_by_file) files.push_back(file);
  return files;
}

std::vector<StoredTensor> SafetensorsIndex::select(const std::vector<StoredTensor>& found) const {
  std::map<std::pair<fs::path, std::string>, const StoredTensor*> by_place;
  for (const StoredTensor& tensor : found) by_place[{tensor.file, tensor.name}] = &tensor;
  std::vector<StoredTensor> tensors;
  for (const auto& [file, names] : names_by_file) {
    for (const std::string& name : names) {
      const StoredTensor* tensor = by_place[{file, name}];
      if (tensor == nullptr) {
        fail_damaged(path, absl::StrCat("it places tensor '", name, "' in '",
                                        file.filename().string(), "', which lacks it"));
      }
      tensors.push_back(*tensor);
    }
  }
  return tensors;
}

std::string safetensors_header(const std::vector<TensorInfo>& tensors) {
  // transformers looks for this.
  json header = {{kMetadata, {{"format", "pt"}}}};
  std::int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    const auto* dtype = std::ranges::find(kDtypes, tensor.dtype, &Dtype::type);
    if (dtype == kDtypes.end()) {
      throw Error(absl::StrCat("cannot save '", tensor.name, "': safetensors has no dtype ",
                               c10::toString(tensor.dtype)));
    }
    header[tensor.name] = {{"dtype", dtype->name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  if (text.size() > kMaxJsonBytes) {
    throw Error(absl::StrCat("cannot save ", tensors.size(),
                             " tensors in one file: its header would be over the limit"));
  }
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

std::string safetensors_index(const std::map<std::string, std::string>& files,
                              std::int64_t total_bytes) {
  return json({{"metadata", {{"total_size", total_bytes}}}, {"weight_map", files}}).dump(2) + "\n";
}

}  // namespace lockstep::internal
