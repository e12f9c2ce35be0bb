#include "lockstep/examples/transformer/data/content_id.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "lockstep/examples/transformer/data/random.h"
#include "lockstep/examples/transformer/data/token_file.h"

namespace transformer {

std::uint64_t content_id(const std::vector<std::filesystem::path>& files) {
  constexpr std::int64_t kBlockBytes = 4 << 10;
  constexpr std::int64_t kBlocks = 1024;
  OpenFiles open;
  std::uint64_t id = 0;
  for (const std::filesystem::path& path : files) {
    const std::int64_t size = open.size(path);
    const auto add = [&](std::int64_t offset, std::int64_t count) {
      id = random_bits(
          id, static_cast<std::uint32_t>(absl::ComputeCrc32c(open.read(path, offset, count))));
    };
    id = random_bits(id, size);
    const std::int64_t blocks = std::max<std::int64_t>(2, kBlocks / std::ssize(files));
    if (size <= blocks * kBlockBytes) {
      add(0, size);
      continue;
    }
    for (std::int64_t i = 0; i < blocks; ++i)
      add((size - kBlockBytes) * i / (blocks - 1), kBlockBytes);
  }
  return id;
}

}  // namespace transformer
