// The least that a step could take: the trainer's forward and backward, with Lockstep's allocator
// and an embedding's gradient kept as rows. Ranks exchange nothing, and there is no optimizer.

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/randint.h>

#include <chrono>
#include <fstream>
#include <string>
#include <variant>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/lockstep.h"
#include "lockstep/offload/host_cache.h"
#include "lockstep/tools/transformer/model_config.h"

ABSL_FLAG(std::string, model, "gpt2", "A GPT-2, as the trainer takes it");
ABSL_FLAG(int, batch_size, 1, "Samples per rank");
ABSL_FLAG(int, seq_len, 128, "Tokens per sample");
ABSL_FLAG(int, steps, 1, "How many to time");
ABSL_FLAG(std::string, metrics, "", "A file for rank 0's times, as JSON lines");

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const lockstep::World world = lockstep::init(lockstep::InitOptions().device_type(c10::kCPU));
  const auto config = std::get<transformer::Gpt2Config>(
      transformer::find_model_config(absl::GetFlag(FLAGS_model)).architecture);
  transformer::Gpt2 model(config);
  model->transformer->wte->options.sparse(true);
  lockstep::internal::install_host_cache();
  const at::Tensor tokens =
      at::randint(config.vocab_size,
                  {absl::GetFlag(FLAGS_batch_size), absl::GetFlag(FLAGS_seq_len)}, at::kLong);
  std::ofstream metrics(world.rank() == 0 ? absl::GetFlag(FLAGS_metrics) : "/dev/null");
  for (int step = 0; step < absl::GetFlag(FLAGS_steps); ++step) {
    // So that ranks compete for memory as they do in training. The wait is not timed.
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    at::cross_entropy_loss(model(tokens).flatten(0, 1), tokens.flatten()).backward();
    model->zero_grad();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    metrics << "{\"step_s\": " << taken.count() << "}\n";
  }
}
