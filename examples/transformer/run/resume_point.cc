#include "lockstep/examples/transformer/run/resume_point.h"

#include <algorithm>
#include <exception>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "lockstep/examples/transformer/run/from_rank_zero.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

// The record's text, its checkpoint, and then all checkpoints.
std::vector<std::string> survey(const fs::path& resume, const fs::path& output) {
  std::vector<fs::path> checkpoints = {resume};
  if (std::error_code error; !lockstep::is_checkpoint(resume)) {
    checkpoints = fs::is_directory(resume, error) ? lockstep::list_checkpoints(resume)
                                                  : std::vector<fs::path>();
  }
  if (checkpoints.empty()) {
    // One command then both starts a run and continues it after a failure.
    if (is_same_place(resume, output)) return {};
    fail("--resume '", resume.string(), "' is no checkpoint, and holds none");
  }
  std::exception_ptr damage;
  for (fs::path& newest : checkpoints) {
    try {
      RunRecord record = RunRecord::read(newest);
      find_model_config(newest / "config.json");
      // Its optimizer's state is that of the adapters before they were merged.
      const auto unmerged =
          std::ranges::find(checkpoints, resume / absl::StrCat("step-", record.position.step));
      if (record.is_merged && unmerged != checkpoints.end()) {
        std::swap(newest, *unmerged);
        record = RunRecord::read(newest);
      }
      std::vector<std::string> found = {record.text(), newest};
      found.insert(found.end(), checkpoints.begin(), checkpoints.end());
      return found;
    } catch (const std::exception&) {
      // Loading will say what is wrong with it.
      if (!damage) damage = std::current_exception();
    }
  }
  std::rethrow_exception(damage);
}

}  // namespace

RunFlags ResumePoint::flags() const {
  RunFlags flags = record.flags;
  flags["model"] = newest.has_parent_path() ? newest : "." / newest;  // Not a preset's name.
  if (record.is_merged) flags.erase("save_frozen");  // The base no longer has them.
  if (!record.has_frozen) flags["model"] = record.base_folder;
  return flags;
}

bool ResumePoint::includes(const fs::path& folder) const {
  return std::ranges::any_of(checkpoints,
                             [&](const fs::path& each) { return is_same_place(each, folder); });
}

std::optional<ResumePoint> find_resume_point(const lockstep::World& world, const fs::path& resume,
                                             const fs::path& output) {
  const std::vector<std::string> found = from_rank_zero(
      world, [&] { return resume.empty() ? std::vector<std::string>() : survey(resume, output); });
  if (found.empty()) return std::nullopt;
  return ResumePoint{{found.begin() + 2, found.end()}, found[1], RunRecord::parse(found[0])};
}

bool is_same_place(const fs::path& a, const fs::path& b) {
  if (a.empty() || b.empty()) return false;
  std::error_code error;
  const auto spelled_out = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path, error), error) / "";
  };
  return fs::equivalent(a, b, error) || (spelled_out(a) == spelled_out(b) && !error);
}

std::string base_folder_of(const ModelConfig& config, const std::optional<ResumePoint>& point) {
  if (point && point->record.is_merged) return fs::absolute(point->newest);
  if (!config.folder) return "";
  return point && point->includes(*config.folder) ? point->record.base_folder
                                                  : fs::absolute(*config.folder).string();
}

bool has_same_data(const RunRecord& record, const Loader& training) {
  return record.data_content ? record.data_content == training.content()
                             : record.data_order == training.fingerprint();
}

void check_can_resume(const ResumePoint& point, const RunRecord& record,
                      const TrainOptions& options, const Inputs& inputs) {
  const std::string run = absl::StrCat("--resume '", options.checkpoints.resume.string(), "'");
  if (record.model != inputs.config.signature()) {
    fail(run, " is of a model with ", record.model, ", and --model has ",
         inputs.config.signature());
  }
  const bool knows_its_base = !record.flags.empty();
  const bool is_its_own = inputs.config.folder && point.includes(*inputs.config.folder);
  if (knows_its_base && inputs.base != record.base && !is_its_own) {
    fail(run, " did not start from the weights of --model '", options.model,
         "'. To go on with its own, leave --model out");
  }
  const bool is_within_epoch = !record.position.data.taken.empty();
  if (options.steps != 0 && is_within_epoch &&
      (record.data_order != inputs.training.fingerprint() ||
       !has_same_data(record, inputs.training))) {
    fail(run,
         " stopped within an epoch of other data: it needs the same files, --seq_len, --pack, "
         "--deal, "
         "--shuffle and --seed. To train its weights on new data, give it to --model instead");
  }
}

}  // namespace transformer
