#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "lockstep/examples/transformer/data/dataset.h"
#include "lockstep/examples/transformer/data/token_file.h"

namespace transformer {

class FileDataset : public Dataset {
 public:
  /// Throws unless every file can be read.
  FileDataset(const std::vector<std::filesystem::path>& paths, SampleFormat format) {
    for (const std::filesystem::path& path : paths) files_.emplace_back(path, format, open_);
  }

  std::vector<std::int64_t> samples_per_file() const override {
    std::vector<std::int64_t> counts;
    for (const TokenFile& file : files_) counts.push_back(file.sample_count());
    return counts;
  }

  Row read(SampleId id) override { return {files_.at(id.file).read(id.index, open_)}; }

  /// The predictions in each of a file's examples. Empty if it has none.
  std::vector<std::int32_t> example_lengths(std::size_t file) {
    return files_.at(file).example_lengths(open_);
  }

 private:
  OpenFiles open_;
  std::vector<TokenFile> files_;
};

}  // namespace transformer
