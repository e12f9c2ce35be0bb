#include "lockstep/examples/transformer/run/checkpoints.h"

#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/examples/transformer/precision.h"
#include "lockstep/examples/transformer/run/tokenizer_files.h"
#include "lockstep/fsdp/checkpoint/weights.h"
#include "lockstep/fsdp/optim/optimizer.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

}  // namespace

Checkpoints::Checkpoints(const TrainOptions& options, const Inputs& inputs,
                         const std::optional<OutputFolder>& output, LanguageModel& model,
                         lockstep::Optimizer& optimizer, lockstep::GradScaler& scaler,
                         std::function<RunPosition()> position)
    : options_(options),
      inputs_(inputs),
      output_(output),
      model_(model),
      position_(std::move(position)),
      checkpointer_(model.sharded().world()),
      base_folder_(base_folder_of(inputs.config, std::nullopt)) {
  checkpointer_.add("model", model.sharded());
  checkpointer_.add("optimizer", optimizer);
  checkpointer_.add("scaler", scaler);
  checkpointer_.add_shared(
      RunRecord::kName, [this] { return record().text(); },
      [this](const std::string& text) { loaded_ = RunRecord::parse(text); });
  // Another dtype would have transformers round the masters.
  checkpointer_.add_file("config.json", inputs.config.json("float32"));
  if (inputs.config.folder) add_tokenizer_files(*inputs.config.folder);
}

const Checkpoints::Resumed& Checkpoints::resume(const ResumePoint& point) {
  base_folder_ = base_folder_of(inputs_.config, point);
  if (!point.record.has_frozen) model_.load_pretrained(inputs_.config);
  for (const fs::path& folder : point.checkpoints) {
    try {
      checkpointer_.load(folder,
                         lockstep::LoadOptions().keep_hyperparameters(!point.record.flags.empty()));
    } catch (const lockstep::DamagedFile& error) {
      if (folder == point.checkpoints.back()) throw;
      if (model_.sharded().world().rank() == 0) {
        std::cerr << absl::StrCat("train: passed over a checkpoint, as ",
                                  error.what_without_backtrace(), "\n");
      }
      continue;
    } catch (const lockstep::WorldError&) {
      throw;
    } catch (const lockstep::Error& error) {
      fail(error.what_without_backtrace(),
           "\n--resume needs the --model, --lora_rank and --optimizer of the run, and its other "
           "--lora flags");
    }
    resumed_ = {folder, loaded_};
    break;
  }
  check_can_resume(point, loaded_, options_, inputs_);
  if (!inputs_.config.folder) add_tokenizer_files(resumed_->folder);
  return *resumed_;
}

fs::path Checkpoints::save_step() {
  return save_in_series("step-", options_.checkpoints.keep_last);
}

fs::path Checkpoints::autosave() { return save_in_series("autosave-", 1); }

fs::path Checkpoints::save_final() { return save(output_->final_for(position_().step), {}); }

fs::path Checkpoints::save_merged(bool has_trained) {
  const fs::path last = output_->final_for(position_().step);
  if (has_trained || (resumed_ && is_same_place(resumed_->folder, last))) {
    save_step();
    wait();
  }

  is_merged_ = true;
  return save(last, {});
}

void Checkpoints::export_model() {
  const Precision precision = options_.checkpoints.export_precision;
  const c10::ScalarType dtype = choose_dtype(precision, model_.sharded().world());
  lockstep::ExportOptions options;
  options.dtype(dtype).files(tokenizer_files_).files()["config.json"] =
      inputs_.config.json(c10::getDtypeNames(dtype).first);
  options.files()[RunRecord::kIdFile] = record().id() + "\n";
  lockstep::export_weights(model_.sharded(), options_.checkpoints.export_folder, options);
}

RunRecord Checkpoints::record() const {
  RunRecord record{.position = position_(),
                   .data_order = inputs_.training.fingerprint(),
                   .model = inputs_.config.signature(),
                   .data_content = inputs_.training.content(),
                   .base = inputs_.base,
                   .flags = options_.flags};
  if (resumed_ && resumed_->record.position.step == record.position.step) {
    record = resumed_->record;
  } else if (resumed_ && (!resumed_->record.flags.empty() || !options_.given.contains("model"))) {
    record.base = resumed_->record.base;
  }
  record.is_merged = is_merged_;
  record.base_folder = base_folder_;
  record.has_frozen = is_merged_ || options_.checkpoints.save_frozen;
  return record;
}

void Checkpoints::add_tokenizer_files(const fs::path& folder) {
  if (!output_ && options_.checkpoints.export_folder.empty()) return;
  tokenizer_files_ = read_tokenizer_files(folder);
  for (const auto& [name, bytes] : tokenizer_files_) checkpointer_.add_file(name, bytes);
}

fs::path Checkpoints::save_in_series(const std::string& series, std::optional<int> keep_last) {
  const std::int64_t step = position_().step;
  // The library would take those of later steps for the older ones.
  if (output_->has_later_than(step)) keep_last.reset();
  return save(output_->path() / absl::StrCat(series, step),
              lockstep::SaveOptions()
                  .background(options_.checkpoints.save_in_background)
                  .keep_last(keep_last));
}

bool Checkpoints::finish_background_save() {
  try {
    checkpointer_.wait();
    return true;
  } catch (const lockstep::WorldError&) {
    throw;
  } catch (const lockstep::Error& error) {
    if (model_.sharded().world().rank() == 0) {
      std::cerr << absl::StrCat("train: a background save failed: ", error.what_without_backtrace(),
                                "\n");
    }
    return false;
  }
}

fs::path Checkpoints::save(const fs::path& folder, lockstep::SaveOptions options) {
  // This save may yet succeed, and make up for one that failed.
  if (!finish_background_save()) options.background(false);
  options.merge_lora(is_merged_).frozen_weights(is_merged_ || options_.checkpoints.save_frozen);
  // A resumed run may come to a step again.
  checkpointer_.save(folder, options.replace(resumed_.has_value()));
  return folder;
}

}  // namespace transformer
