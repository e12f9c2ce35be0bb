#include "lockstep/examples/transformer/checkpoints.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/optim/optimizer.h"
#include "lockstep/tools/transformer/fail.h"
#include "nlohmann/json.hpp"

namespace transformer {
namespace {

namespace fs = std::filesystem;

// What transformers keeps beside a model's weights, other than its config.json.
constexpr const char* kTokenizerFiles[] = {"added_tokens.json",
                                           "chat_template.jinja",
                                           "chat_template.json",
                                           "generation_config.json",
                                           "merges.txt",
                                           "special_tokens_map.json",
                                           "tokenizer.json",
                                           "tokenizer.model",
                                           "tokenizer_config.json",
                                           "vocab.json",
                                           "vocab.txt"};

void add_tokenizer_files(lockstep::Checkpointer& checkpointer, const fs::path& folder) {
  for (const char* name : kTokenizerFiles) {
    if (std::error_code error; !fs::exists(folder / name, error)) continue;
    const std::ifstream file(folder / name, std::ios::binary);
    if (!file) fail("cannot read '", (folder / name).string(), "': ", std::strerror(errno));
    std::ostringstream bytes;
    bytes << file.rdbuf();
    checkpointer.add_file(name, std::move(bytes).str());
  }
}

bool holds_checkpoints(const fs::path& folder) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (!entry.path().filename().string().starts_with('.') &&
        lockstep::is_checkpoint(entry.path())) {
      return true;
    }
  }
  return false;
}

bool is_same_place(const fs::path& a, const fs::path& b) {
  std::error_code error;
  return fs::equivalent(a, b, error);
}

// Whether --resume names --output, or a checkpoint within it.
bool continues_output(const CheckpointOptions& options) {
  return !options.resume.empty() && (is_same_place(options.resume, options.output) ||
                                     is_same_place(options.resume / "..", options.output));
}

}  // namespace

void check_folders(const CheckpointOptions& options) {
  if (!options.output.empty()) {
    std::error_code error;
    fs::create_directories(options.output, error);
    if (error || access(options.output.c_str(), W_OK) != 0) {
      fail("cannot write to --output '", options.output.string(),
           "': ", error ? error.message() : std::strerror(errno));
    }
    if (holds_checkpoints(options.output) && !continues_output(options)) {
      fail("--output '", options.output.string(),
           "' holds another run's checkpoints: give it to --resume too, or choose another folder");
    }
    const fs::path last = options.output / "final";
    if (fs::exists(last, error) && !fs::is_empty(last, error) && !lockstep::is_checkpoint(last)) {
      fail("'", last.string(), "' is in the way of the last checkpoint");
    }
  }
  // One command then both starts a run and continues it after a failure.
  const bool may_be_new = is_same_place(options.resume, options.output);
  if (!options.resume.empty() && !may_be_new && !lockstep::is_checkpoint(options.resume) &&
      !holds_checkpoints(options.resume)) {
    fail("--resume '", options.resume.string(), "' is no checkpoint, and holds none");
  }
}

Checkpoints::Checkpoints(CheckpointOptions options, const Inputs& inputs, LanguageModel& model,
                         lockstep::Optimizer& optimizer, lockstep::GradScaler& scaler,
                         std::function<RunPosition()> position)
    : options_(std::move(options)), model_(model), checkpointer_(model.sharded().world()) {
  checkpointer_.add("model", model.sharded());
  checkpointer_.add("optimizer", optimizer);
  checkpointer_.add("scaler", scaler);
  const std::uint64_t fingerprint = inputs.training.fingerprint();
  const std::string signature = inputs.config.signature();
  const auto describe = [fingerprint, signature, position = std::move(position)] {
    const auto [step, data] = position();
    return nlohmann::json({{"step", step},
                           {"epoch", data.epoch},
                           {"taken", data.taken},
                           {"data", fingerprint},
                           {"model", signature}})
        .dump();
  };
  const auto load = [this, fingerprint, signature](const std::string& text) {
    const auto stored = nlohmann::json::parse(text);
    loaded_ = {stored.at("step"), {stored.at("epoch"), stored.at("taken").get<Taken>()}};
    if (stored.at("model") != signature) {
      fail("--resume '", options_.resume.string(), "' is of a model with ",
           stored.at("model").get<std::string>(), ", and --model has ", signature);
    }
    if (!loaded_.data.taken.empty() && stored.at("data") != fingerprint) {
      fail("--resume '", options_.resume.string(),
           "' stopped within an epoch of other data: it needs the same files, --seq_len, --deal, "
           "--shuffle and --seed. To train its weights on new data, give it to --model instead");
    }
  };
  checkpointer_.add_shared("trainer", describe, load);
  checkpointer_.add_file("config.json", inputs.config.json);
  if (inputs.config.folder && !options_.output.empty()) {
    add_tokenizer_files(checkpointer_, *inputs.config.folder);
  }
}

std::optional<Checkpoints::Resumed> Checkpoints::resume() {
  if (options_.resume.empty()) return std::nullopt;
  const auto loading = lockstep::LoadOptions().keep_hyperparameters(true);
  std::optional<fs::path> folder = options_.resume;
  try {
    if (lockstep::is_checkpoint(*folder)) {
      checkpointer_.load(*folder, loading);
    } else {
      folder = checkpointer_.load_newest(options_.resume, loading);
    }
  } catch (const lockstep::DamagedFile&) {
    throw;
  } catch (const lockstep::WorldError&) {
    throw;
  } catch (const lockstep::Error& error) {
    fail(error.what_without_backtrace(),
         "\n--resume needs the --model, --lora_rank and --optimizer of the run");
  }
  if (!folder) return std::nullopt;
  return {{*folder, loaded_}};
}

fs::path Checkpoints::save_step(std::int64_t step) {
  saved_step_ = step;
  return save(absl::StrCat("step-", step), lockstep::SaveOptions()
                                               .background(options_.save_in_background)
                                               .keep_last(options_.keep_last));
}

fs::path Checkpoints::save_final(std::int64_t step) {
  if (!options_.merge_lora) return save("final", {});
  // Merging cannot be undone.
  if (!finish_background_save() || saved_step_ != step) save(absl::StrCat("step-", step), {});
  return save("final", lockstep::SaveOptions().hidden_tensors(model_.merge_lora()));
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

fs::path Checkpoints::save(const std::string& name, lockstep::SaveOptions options) {
  // This save may yet succeed, and make up for one that failed.
  if (!finish_background_save()) options.background(false);
  // A resumed run may come to a step again.
  checkpointer_.save(options_.output / name, options.replace(!options_.resume.empty()));
  return options_.output / name;
}

}  // namespace transformer
