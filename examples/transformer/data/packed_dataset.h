#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <optional>
#include "lockstep/examples/transformer/data/file_dataset.h"

namespace transformer {

/// Each file's examples, packed into rows: the longest first, each into the fullest row that has
/// room. The rows are the same in every epoch. Files without examples stay as they are.
class PackedDataset : public Dataset {
 public:
  PackedDataset(std::unique_ptr<FileDataset> files, std::int64_t seq_len);

  std::vector<std::int64_t> samples_per_file() const override;
  Row read(SampleId id) override;

  /// The share of the packed rows that is left empty, if there are any.
  std::optional<double> padding() const;

 private:
  struct Rows {
    std::vector<std::int64_t> examples;  // Row after row.
    std::vector<std::int64_t> starts;    // Of each row among them, and then their number.
  };
  static Rows pack(const std::vector<std::int32_t>& lengths, std::int64_t seq_len);

  std::unique_ptr<FileDataset> files_;
  std::vector<Rows> rows_;  // By file.
  std::int64_t room_ = 0;
  std::int64_t used_ = 0;
};

}  // namespace transformer
