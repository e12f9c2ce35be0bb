#include "lockstep/examples/transformer/data/packed_dataset.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

namespace transformer {

PackedDataset::PackedDataset(std::unique_ptr<FileDataset> files, std::int64_t seq_len)
    : files_(std::move(files)) {
  const std::size_t count = files_->samples_per_file().size();
  for (std::size_t file = 0; file < count; ++file) {
    const std::vector<std::int32_t> lengths = files_->example_lengths(file);
    room_ += seq_len * (std::ssize(rows_.emplace_back(pack(lengths, seq_len)).starts) - 1);
    used_ = std::accumulate(lengths.begin(), lengths.end(), used_);
  }
}

std::vector<std::int64_t> PackedDataset::samples_per_file() const {
  std::vector<std::int64_t> counts = files_->samples_per_file();
  for (std::size_t file = 0; file < counts.size(); ++file) {
    if (!rows_[file].examples.empty()) counts[file] = std::ssize(rows_[file].starts) - 1;
  }
  return counts;
}

Row PackedDataset::read(SampleId id) {
  const Rows& rows = rows_.at(id.file);
  if (rows.examples.empty()) return files_->read(id);
  Row row;
  for (std::int64_t i = rows.starts.at(id.index); i < rows.starts.at(id.index + 1); ++i) {
    row.push_back(std::move(files_->read({id.file, rows.examples[i]}).front()));
  }
  return row;
}

std::optional<double> PackedDataset::padding() const {
  if (room_ == 0) return std::nullopt;
  return static_cast<double>(room_ - used_) / static_cast<double>(room_);
}

PackedDataset::Rows PackedDataset::pack(const std::vector<std::int32_t>& lengths,
                                        std::int64_t seq_len) {
  Rows rows{std::vector<std::int64_t>(lengths.size()), {0}};
  std::iota(rows.examples.begin(), rows.examples.end(), 0);
  std::ranges::stable_sort(rows.examples, std::greater(),
                           [&](std::int64_t example) { return lengths[example]; });
  std::vector<std::int64_t> row_of(lengths.size());
  std::map<std::int64_t, std::vector<std::int64_t>> rows_by_room;
  for (const std::int64_t example : rows.examples) {
    std::int64_t room = seq_len;
    std::int64_t& row = row_of[example];
    if (const auto fullest = rows_by_room.lower_bound(lengths[example]);
        fullest == rows_by_room.end()) {
      row = std::ssize(rows.starts) - 1;
      rows.starts.push_back(0);
    } else {
      room = fullest->first;
      row = fullest->second.back();
      fullest->second.pop_back();
      if (fullest->second.empty()) rows_by_room.erase(fullest);
    }
    rows_by_room[room - lengths[example]].push_back(row);
    ++rows.starts[row + 1];
  }
  std::partial_sum(rows.starts.begin(), rows.starts.end(), rows.starts.begin());
  std::ranges::stable_sort(rows.examples, {},
                           [&](std::int64_t example) { return row_of[example]; });
  return rows;
}

}  // namespace transformer
