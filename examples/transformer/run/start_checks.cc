#include "lockstep/examples/transformer/run/start_checks.h"

#include <ATen/ops/tensor.h>
#include <unistd.h>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <system_error>
#include <vector>

#include "lockstep/examples/transformer/run/tokenizer_files.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

// Ranks that disagree here would train some samples twice and others never, without an error.
void check_ranks_agree(const lockstep::World& world, const TrainOptions& options,
                       const Inputs& inputs) {
  const std::vector<std::int64_t> plan = {
      static_cast<std::int64_t>(inputs.training.fingerprint()),
      static_cast<std::int64_t>(inputs.training.content()),
      static_cast<std::int64_t>(inputs.base.value_or(0)),
      inputs.validation ? static_cast<std::int64_t>(inputs.validation->fingerprint()) : 0,
      last_step(options, inputs.training, 0).value_or(-1),
      options.batch_size,
      options.accumulate,
      options.model_options.team.stages,
      options.model_options.team.context,
      options.model_options.team.tensor,
      options.eval_every,
      options.checkpoints.save_every,
      options.checkpoints.save ? 1 : 0,
      options.checkpoints.export_folder.empty() ? 0 : 1,
      options.trace.empty() ? 0 : 1};
  const std::vector<at::Tensor> plans = world.all_gather(at::tensor(plan));
  for (int rank = 1; rank < world.size(); ++rank) {
    if (!plans[rank].equal(plans[0])) {
      fail("rank ", rank, " has other data than rank 0; all need the same files and flags");
    }
  }
}

// A run on bytes can go on as it began, and so can a model that has never known a tokenizer.
void check_text_suits_model(const Inputs& inputs, const std::optional<ResumePoint>& resume_point) {
  const auto& folder = inputs.config.folder;
  if (!folder) return;
  const bool may_know_bytes =
      inputs.config.vocab_size() <= kByteVocabulary || lockstep::is_checkpoint(*folder);
  if (may_know_bytes && !has_tokenizer(*folder)) return;
  const bool has_text =
      inputs.training.has_text() || (inputs.validation && inputs.validation->has_text());
  if (has_text && !(resume_point && inputs.training.has_text() &&
                    has_same_data(resume_point->record, inputs.training))) {
    fail("files other than .bin and .npy are read a byte at a time, which are not the tokens of '",
         folder->string(), "': convert them with //examples/transformer:tokenise");
  }
}

// So that a bad path does not come to light only after the run.
void check_trace_is_writable(const std::string& path) {
  if (!path.empty() && !std::ofstream(path, std::ios::app)) {
    fail("cannot write the trace '", path, "': ", std::strerror(errno));
  }
}

void check_export_is_free(const TrainOptions& options) {
  const fs::path& folder = options.checkpoints.export_folder;
  if (folder.empty()) return;
  const auto refuse = [&](const std::string& why) {
    fail("cannot --export to '", folder.string(), "': ", why);
  };
  std::error_code error;
  if (fs::is_symlink(folder, error) ||
      (fs::exists(folder, error) &&
       !(fs::is_directory(folder, error) && fs::is_empty(folder, error))))
    refuse("it exists already");
  const fs::path whole = (fs::absolute(folder).lexically_normal() / "").parent_path();
  const std::string name = whole.filename();
  const bool is_checkpoints =
      name.starts_with("final") || name.starts_with("step-") || name.starts_with("autosave-");
  if (is_checkpoints && is_same_place(whole.parent_path(), options.checkpoints.output))
    refuse("checkpoints go there");
  for (const fs::path other :
       {options.checkpoints.output.string(), options.metrics, options.tensorboard, options.trace,
        options.flags.at("offload_dir")}) {
    if (other.empty()) continue;
    for (fs::path above = fs::absolute(other); above.has_relative_path();
         above = above.parent_path()) {
      if (is_same_place(above, whole))
        refuse(absl::StrCat("'", other.string(), "' would be in the way"));
    }
  }
  if (name.starts_with('.') || folder.filename() == ".")
    refuse("it needs a name without a leading dot");
  fs::path nearest = whole.parent_path();
  while (!fs::exists(nearest, error)) nearest = nearest.parent_path();
  if (access((nearest / "").c_str(), W_OK) != 0) refuse(std::strerror(errno));
}

}  // namespace

bool has_exported(const TrainOptions& options, const std::optional<ResumePoint>& resume_point) {
  const CheckpointOptions& saving = options.checkpoints;
  if (!resume_point || saving.export_folder.empty() || !is_same_place(saving.resume, saving.output))
    return false;
  std::string id;
  std::ifstream(saving.export_folder / RunRecord::kIdFile) >> id;
  return id == resume_point->record.id();
}

void check_start(const lockstep::World& world, const TrainOptions& options, const Inputs& inputs,
                 const std::optional<ResumePoint>& resume_point) {
  check_text_suits_model(inputs, resume_point);
  if (world.rank() == 0) {
    check_trace_is_writable(options.trace);
    if (!has_exported(options, resume_point)) check_export_is_free(options);
  }
  check_ranks_agree(world, options, inputs);
}

}  // namespace transformer
