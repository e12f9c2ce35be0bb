#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lockstep/examples/transformer/data/dataset.h"

namespace transformer {

/// Text files, a token per byte. Sample i of a file starts at token i * seq_len and ends on the
/// first token of the next, so every token but the file's first is a target exactly once.
///
/// Samples are read on demand rather than mapped: memory does not grow with the files, and one that
/// shrinks gives an error instead of SIGBUS.
class FileDataset : public Dataset {
 public:
  /// Throws unless every file can be read.
  FileDataset(const std::vector<std::filesystem::path>& paths, SampleFormat format);

  std::vector<std::int64_t> samples_per_file() const override;
  Sample read(SampleId id) override;

 private:
  struct File {
    std::filesystem::path path;
    std::int64_t tokens = 0;
  };

  std::ifstream& stream(std::size_t file);

  SampleFormat format_;
  std::vector<File> files_;
  absl::flat_hash_map<std::size_t, std::ifstream> open_streams_;
};

}  // namespace transformer
