#include "lockstep/examples/transformer/inputs.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <utility>
#include <vector>

#include "lockstep/examples/transformer/data/content_id.h"
#include "lockstep/examples/transformer/layout.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kDefaultSeqLen = 128;
// No device holds the activations of more.
constexpr std::int64_t kMostBatchTokens = 1 << 24;
constexpr std::int64_t kMockValidationSamples = 16;

std::vector<fs::path> tensor_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || !name.ends_with(".safetensors")) continue;
    if (entry.is_regular_file(error)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

// A checkpoint with adapters keeps its weights with the training state.
std::uint64_t weights_id(const fs::path& folder) {
  const std::vector<fs::path> files = tensor_files(folder);
  return content_id(files.empty() ? tensor_files(folder / "training") : files);
}

SampleFormat format_for(const std::vector<std::string>& paths, const TrainOptions& options,
                        const ModelConfig& config) {
  SampleFormat format{.vocab_size = config.vocab_size(), .token_bits = options.token_bits};
  // Rows no longer than the longest example would be hard to fill.
  format.seq_len = options.seq_len
                       ? *options.seq_len
                       : std::min(std::max(kDefaultSeqLen,
                                           (options.pack ? 2 : 1) * longest_example(paths, format)),
                                  config.positions());
  if (format.seq_len > config.positions()) {
    fail("--seq_len (", format.seq_len, ") must not exceed the model's ", config.positions(),
         " positions");
  }
  if (options.batch_size * format.seq_len > kMostBatchTokens) {
    fail("--batch_size (", options.batch_size, ") times --seq_len (", format.seq_len,
         ") must not exceed ", kMostBatchTokens, "; for a larger step, use --accumulate");
  }
  return format;
}

}  // namespace

std::optional<std::int64_t> last_step(const TrainOptions& options, const Loader& training,
                                      std::int64_t step) {
  if (is_mock(options.data) || (options.steps && !options.epochs)) return options.steps;
  constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
  const auto steps_for = [&](std::int64_t batches) {
    return (batches + options.accumulate - 1) / options.accumulate;
  };
  const std::int64_t later_epochs = options.epochs.value_or(1) - training.epoch() - 1;
  if (later_epochs >= 0) {
    step += steps_for(training.largest_batch_count());
    const std::int64_t per_epoch = steps_for(training.largest_batch_count_per_epoch());
    step += std::min(later_epochs, (kNoLimit - step) / per_epoch) * per_epoch;
  }
  return std::min(step, options.steps.value_or(kNoLimit));
}

Inputs open_inputs(const TrainOptions& options, int rank, int world_size) {
  ModelConfig config = find_model_config(options.model);
  if (options.dropout) config.set_dropout(*options.dropout);
  if (options.router_loss.value_or(0) > 0 && config.mixture() == nullptr)
    fail("--router_loss needs a model with experts");
  if (options.router_loss && config.mixture() != nullptr)
    config.set_router_loss(*options.router_loss);
  check_layout(config, options.model_options, world_size);
  const int team = options.model_options.team.index_of(rank, world_size);
  const int teams = world_size / options.model_options.team.size();

  const SampleFormat format = format_for(options.data, options, config);
  Loader training({.paths = options.data,
                   .format = format,
                   .dealing = options.dealing,
                   .batch_size = options.batch_size,
                   .packs = options.pack},
                  team, teams);
  std::optional<Loader> validation;
  if (!options.val_data.empty()) {
    // Another seed, so that mock samples are not those trained on.
    validation.emplace(LoaderOptions{.paths = options.val_data,
                                     .format = format_for(options.val_data, options, config),
                                     .dealing = {.seed = options.dealing.seed + 1},
                                     .batch_size = options.batch_size,
                                     .packs = options.pack,
                                     .mock_samples = kMockValidationSamples},
                       team, teams);
  }
  return {.config = config,
          .base = config.folder ? std::optional(weights_id(*config.folder)) : std::nullopt,
          .seq_len = format.seq_len,
          .training = std::move(training),
          .validation = std::move(validation)};
}

}  // namespace transformer
