#include "lockstep/examples/transformer/data/loader.h"

#include <algorithm>

#include <limits>
#include <utility>
#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/data/content_id.h"
#include "lockstep/examples/transformer/data/file_dataset.h"
#include "lockstep/examples/transformer/data/file_kinds.h"
#include "lockstep/examples/transformer/data/list_files.h"
#include "lockstep/examples/transformer/data/packed_dataset.h"
#include "lockstep/examples/transformer/data/random.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

std::unique_ptr<Dataset> open_dataset(const LoaderOptions& options) {
  if (is_mock(options.paths)) {
    return std::make_unique<MockDataset>(options.mock_samples, options.format,
                                         options.dealing.seed);
  }
  auto files = std::make_unique<FileDataset>(list_files(options.paths), options.format);
  if (options.packs)
    return std::make_unique<PackedDataset>(std::move(files), options.format.seq_len);
  return files;
}

std::uint64_t content_of(const LoaderOptions& options) {
  if (is_mock(options.paths)) return 0;
  std::vector<std::filesystem::path> files;
  for (std::filesystem::path path : list_files(options.paths)) {
    files.push_back(path);
    if (path.extension() != ".bin") continue;
    for (const char* companion : {".idx", ".mask"}) {
      if (std::filesystem::exists(path.replace_extension(companion))) files.push_back(path);
    }
  }
  return content_id(files);
}

DealOptions dealing_for(const LoaderOptions& options) {
  DealOptions dealing = options.dealing;
  // Mock data is one file, which would otherwise all go to rank 0.
  if (is_mock(options.paths)) dealing.deal = Deal::kSamples;
  return dealing;
}

}  // namespace

bool is_mock(const std::vector<std::string>& paths) {
  return paths.size() == 1 && paths.front() == "mock";
}

std::int64_t longest_example(const std::vector<std::string>& paths, SampleFormat format) {
  if (is_mock(paths)) return 0;
  format.seq_len = std::numeric_limits<std::int32_t>::max();
  std::int64_t longest = 0;
  OpenFiles open;
  for (const std::filesystem::path& path : list_files(paths)) {
    for (const std::int64_t length : TokenFile(path, format, open).example_lengths(open))
      longest = std::max(longest, length);
  }
  return longest;
}

Loader::Loader(const LoaderOptions& options, int rank, int world_size)
    : options_(options),
      rank_(rank),
      world_size_(world_size),
      dataset_(open_dataset(options)),
      content_(content_of(options)),
      dealer_(deal({})) {
  if (largest_batch_count() == 0) {
    fail("there is no data in '", absl::StrJoin(options.paths, ","),
         "': a sample needs a file of at least two tokens");
  }
}

void Loader::seek(const DataPosition& position) {
  dealer_ = deal(position.taken);
  start_ = position;
}

DataPosition Loader::position_after(std::int64_t batches) const {
  if (batches == 0) return start_;
  if (batches >= largest_batch_count()) return {start_.epoch + 1};
  return {start_.epoch, dealer_.taken_after(batches * options_.batch_size)};
}

std::int64_t Loader::batch_count() const { return batches_for(dealer_.hand_size()); }

std::int64_t Loader::largest_batch_count() const {
  return batches_for(std::ranges::max(dealer_.hand_sizes()));
}

std::int64_t Loader::largest_batch_count_per_epoch() const {
  return batches_for(std::ranges::max(samples_per_rank()));
}

bool Loader::has_text() const {
  return !is_mock(options_.paths) &&
         !std::ranges::all_of(list_files(options_.paths), is_token_file);
}

std::optional<double> Loader::padding() const {
  const auto* packed = dynamic_cast<const PackedDataset*>(dataset_.get());
  return packed != nullptr ? packed->padding() : std::nullopt;
}

Batch Loader::batch(std::int64_t index) {
  const std::int64_t begin = index * options_.batch_size;
  const std::int64_t end = std::min(begin + options_.batch_size, dealer_.hand_size());
  std::vector<Row> rows;
  for (std::int64_t position = begin; position < end; ++position) {
    rows.push_back(dataset_->read(dealer_.sample(start_.epoch, position)));
  }
  return make_batch(rows);
}

Row Loader::row(std::int64_t index) {
  const Dealer in_file_order(dataset_->samples_per_file(), {}, /*rank=*/0, /*world_size=*/1);
  return dataset_->read(in_file_order.sample(/*epoch=*/0, index % in_file_order.hand_size()));
}

std::uint64_t Loader::fingerprint() const {
  std::vector<std::int64_t> facts = dataset_->samples_per_file();
  facts.insert(facts.end(),
               {options_.format.seq_len, static_cast<std::int64_t>(options_.dealing.deal),
                static_cast<std::int64_t>(options_.dealing.shuffle)});
  if (padding()) facts.push_back(-1);  // The rows are other samples, even if they are as many.
  std::uint64_t hash = options_.dealing.seed;
  for (const std::int64_t fact : facts) hash = random_bits(hash, fact);
  return hash;
}

Dealer Loader::deal(const Taken& taken) const {
  return {dataset_->samples_per_file(), dealing_for(options_), rank_, world_size_, taken};
}

std::int64_t Loader::batches_for(std::int64_t samples) const {
  return (samples + options_.batch_size - 1) / options_.batch_size;
}

}  // namespace transformer
