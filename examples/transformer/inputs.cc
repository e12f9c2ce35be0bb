#include "lockstep/examples/transformer/inputs.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "lockstep/examples/transformer/fail.h"
#include "lockstep/examples/transformer/model_config.h"

namespace transformer {
namespace {

constexpr std::int64_t kDefaultSeqLen = 128;
constexpr std::int64_t kMockValidationSamples = 16;

std::optional<std::int64_t> count_steps(const TrainOptions& options, const Loader& training) {
  if (is_mock(options.data) || (options.steps && !options.epochs)) return options.steps;
  constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
  const std::int64_t per_epoch =
      (training.largest_batch_count() + options.accumulate - 1) / options.accumulate;
  const std::int64_t epochs = std::min(options.epochs.value_or(1), kNoLimit / per_epoch);
  return std::min(epochs * per_epoch, options.steps.value_or(kNoLimit));
}

}  // namespace

Inputs open_inputs(const TrainOptions& options, int rank, int world_size) {
  Gpt2Config config = find_model_config(options.model);
  if (options.dropout) {
    config.embd_pdrop = config.attn_pdrop = config.resid_pdrop = *options.dropout;
  }
  const std::int64_t seq_len =
      options.seq_len.value_or(std::min(kDefaultSeqLen, config.n_positions));
  if (seq_len > config.n_positions) {
    fail("--seq_len (", seq_len, ") must not exceed the model's ", config.n_positions,
         " positions");
  }
  const ModelOptions& model = options.model_options;
  if (model.lora_rank > config.n_embd) {
    fail("--lora_rank (", model.lora_rank, ") must not exceed the model's width of ",
         config.n_embd);
  }
  if (world_size % model.replicas != 0) {
    fail("--replicas (", model.replicas, ") must divide the number of ranks (", world_size, ")");
  }

  const SampleFormat format = {.seq_len = seq_len, .vocab_size = config.vocab_size};
  Loader training({.paths = options.data,
                   .format = format,
                   .dealing = options.dealing,
                   .batch_size = options.batch_size},
                  rank, world_size);
  std::optional<Loader> validation;
  if (!options.val_data.empty()) {
    // Another seed, so that mock samples are not those trained on.
    validation.emplace(LoaderOptions{.paths = options.val_data,
                                     .format = format,
                                     .dealing = {.seed = options.dealing.seed + 1},
                                     .batch_size = options.batch_size,
                                     .mock_samples = kMockValidationSamples},
                       rank, world_size);
  }
  const std::optional<std::int64_t> total_steps = count_steps(options, training);
  return {.config = config,
          .seq_len = seq_len,
          .training = std::move(training),
          .validation = std::move(validation),
          .total_steps = total_steps};
}

}  // namespace transformer
