#include "lockstep/examples/transformer/data/file_dataset.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>

#include "lockstep/examples/transformer/fail.h"

namespace transformer {
namespace {

// Well below the usual limit of 1,024 descriptors, which sockets need too.
constexpr std::size_t kMaxOpenStreams = 128;

std::ifstream open(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail("cannot read data file '", path.string(), "': ", std::strerror(errno));
  return stream;
}

}  // namespace

FileDataset::FileDataset(const std::vector<std::filesystem::path>& paths, SampleFormat format)
    : format_(format) {
  for (const std::filesystem::path& path : paths) {
    if (path.extension() == ".bin") {
      fail("'", path.string(), "' is a token file (.bin), and only text files are supported");
    }
    const std::int64_t bytes = open(path).seekg(0, std::ios::end).tellg();
    if (bytes < 0) fail("cannot find the size of data file '", path.string(), "'");
    files_.push_back({.path = path, .tokens = bytes});
  }
}

std::vector<std::int64_t> FileDataset::samples_per_file() const {
  std::vector<std::int64_t> counts;
  counts.reserve(files_.size());
  for (const File& file : files_) {
    const std::int64_t targets = std::max<std::int64_t>(file.tokens - 1, 0);
    counts.push_back((targets + format_.seq_len - 1) / format_.seq_len);
  }
  return counts;
}

Sample FileDataset::read(SampleId id) {
  const File& file = files_.at(id.file);
  const std::int64_t start = id.index * format_.seq_len;
  std::string bytes(std::min(format_.seq_len + 1, file.tokens - start), '\0');
  if (!stream(id.file).seekg(start).read(bytes.data(), std::ssize(bytes))) {
    fail("cannot read data file '", file.path.string(), "' at byte ", start, "; it had ",
         file.tokens, " bytes when the run began");
  }
  Sample sample;
  sample.reserve(bytes.size());
  for (const char byte : bytes) {
    const std::int64_t token = static_cast<unsigned char>(byte);
    if (token >= format_.vocab_size) {
      fail("data file '", file.path.string(), "' has token ", token, " at byte ",
           start + std::ssize(sample), ", beyond the model's vocabulary of ", format_.vocab_size);
    }
    sample.push_back(token);
  }
  return sample;
}

std::ifstream& FileDataset::stream(std::size_t file) {
  if (const auto found = open_streams_.find(file); found != open_streams_.end()) {
    return found->second;
  }
  if (open_streams_.size() == kMaxOpenStreams) open_streams_.clear();
  return open_streams_.emplace(file, open(files_[file].path)).first->second;
}

}  // namespace transformer
