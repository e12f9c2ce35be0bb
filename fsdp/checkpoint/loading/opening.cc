#include "lockstep/fsdp/checkpoint/loading/opening.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/checkpoint/contents.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

// Of all files together, as they must fit in one control message.
constexpr std::int64_t kMostTravellingBytes = 64 << 20;

// A run of them, so that it lies in few files.
Range share_of(const Runtime& runtime, std::int64_t count) {
  return {count * runtime.rank() / runtime.size(), count * (runtime.rank() + 1) / runtime.size()};
}

bool is_wanted_everywhere(const StoredTensor& tensor) {
  return tensor.name.starts_with("rank/") && absl::StrContains(tensor.name, "/user/") &&
         tensor.dtype == at::kByte;
}

}  // namespace

Listing list_tensors(Runtime& runtime, const std::vector<fs::path>& files) {
  std::string mine;
  all_or_none(runtime, [&] {
    const Range share = share_of(runtime, std::ssize(files));
    for (std::int64_t file = share.begin; file < share.end; ++file) {
      const TensorStore store(files[file], read_safetensors_header(files[file]));
      std::int64_t room = kMostTravellingBytes / std::ssize(files);
      for (const auto& [name, tensor] : store.tensors()) {
        const bool travels = is_wanted_everywhere(tensor) && tensor.bytes() <= room;
        if (travels) room -= tensor.bytes();
        mine += encode(file, name, tensor.dtype, tensor.shape, tensor.offset, travels,
                       travels ? bytes_of(store.read_whole(tensor)) : "");
      }
    }
  });
  const std::string all = runtime.channel().concatenate(std::move(mine), "listing tensors");
  Listing listing;
  for (WireReader reader(all); !reader.is_at_end();) {
    StoredTensor& tensor = listing.tensors.emplace_back();
    tensor.file = files.at(reader.next<std::int64_t>());
    bool travels = false;
    std::string bytes;
    reader.read(tensor.name, tensor.dtype, tensor.shape, tensor.offset, travels, bytes);
    if (travels) listing.known[tensor.name] = tensor_of_bytes(bytes);
  }
  std::ranges::stable_sort(listing.tensors, {}, &StoredTensor::file);
  return listing;
}

void check_files(Runtime& runtime, const fs::path& folder, const Manifest& manifest,
                 const std::function<bool(const fs::path&)>& is_needed) {
  // An empty file must be there too.
  const auto blocks_of = [](const FileRecord& record) {
    return std::max<std::int64_t>(1, std::ssize(record.checksums));
  };
  std::int64_t blocks = 0;
  for (const auto& [name, record] : manifest.files)
    blocks += is_needed(folder / name) ? blocks_of(record) : 0;
  all_or_none(runtime, [&] {
    const Range share = share_of(runtime, blocks);
    std::int64_t first = 0;
    for (const auto& [name, record] : manifest.files) {
      if (!is_needed(folder / name)) continue;
      const Range mine = share.within({first, first + blocks_of(record)});
      if (mine.size() > 0) {
        check_bytes(folder / name, record, (mine.begin - first) * kChecksumBlockBytes,
                    std::min(record.bytes, (mine.end - first) * kChecksumBlockBytes));
      }
      first += blocks_of(record);
    }
  });
}

Listing check_and_list(Runtime& runtime, const fs::path& folder, const Manifest& manifest) {
  check_files(runtime, folder, manifest, [](const fs::path& /*file*/) { return true; });
  return list_tensors(runtime, tensor_files_of(folder, manifest));
}

std::vector<fs::path> tensor_files_of(const fs::path& folder, const Manifest& manifest) {
  std::vector<fs::path> files;
  for (const auto& [name, record] : manifest.files) {
    if (name.ends_with(".safetensors")) files.push_back(folder / name);
  }
  return files;
}

}  // namespace lockstep::internal
