#include "lockstep/fsdp/checkpoint/coordinator.h"

#include <algorithm>
#include <cstdio>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/crc/crc32c.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/fsdp/checkpoint/format/peft.h"
#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/fsdp/checkpoint/loading/opening.h"
#include "lockstep/fsdp/checkpoint/saving/saver.h"
#include "lockstep/fsdp/checkpoint/sections/adapters.h"
#include "lockstep/fsdp/checkpoint/sections/model_section.h"
#include "lockstep/fsdp/checkpoint/sections/random_section.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

void hide(Contents& contents, const std::vector<std::string>& names) {
  std::set<std::string> left(names.begin(), names.end());
  const auto hide_among = [&](auto& entries) {
    for (auto& entry : entries) {
      if (entry.is_weight && left.erase(entry.name) > 0) entry.is_weight = false;
    }
  };
  hide_among(contents.sharded);
  hide_among(contents.shared);
  if (!left.empty()) {
    throw Error(absl::StrCat("hidden_tensors names '", *left.begin(),
                             "', which is no tensor of the first model"));
  }
}

// Collective.
void arrange_weights(ModelContext& model, const SaveOptions& options, Contents& contents) {
  const bool has_lora = model.settings.lora.has_value();
  if (has_lora && options.merge_lora()) {
    merge_adapters(model, contents);
    return;
  }
  if (has_lora) move_to_adapter_files(model, absl::StrCat(kAdapterFolder, "/"), contents);
  if (!options.frozen_weights()) leave_out_frozen(model, contents);
  if (!has_lora && options.frozen_weights()) return;
  // transformers would open what is left without a word.
  for (ShardedEntry& entry : contents.sharded) entry.is_weight = false;
  for (WholeEntry& entry : contents.shared) entry.is_weight = false;
}

Manifest manifest_of(const fs::path& folder) {
  if (std::error_code error; !is_checkpoint(folder)) {
    throw Error(absl::StrCat(
        "'", folder.string(), "' is no checkpoint: it ",
        fs::exists(folder, error) ? absl::StrCat("has no ", kManifestName) : "does not exist"));
  }
  return read_manifest(folder / kManifestName);
}

}  // namespace

Coordinator::Coordinator(World world, CallSite site) : world_(std::move(world)) {
  // No name of the user's is empty.
  sections_[""] = random_section(world_.rank(), world_.device());
  const Runtime::Lock lock = runtime().enter();
  runtime().sequencer().meet_to_create("a new Checkpointer", site,
                                       [&] { id_ = runtime().sequencer().add_borrowed(*this); });
}

Coordinator::~Coordinator() {
  const Monitor::Unheard unheard;
  try {
    if (draft_) {
      draft_->await_files();
      draft_->await_publication(/*all_written=*/false);
    }
  } catch (...) {
    runtime().monitor().fail(describe_current_exception(world_.rank()));
    draft_->abandon();
  }
  const Runtime::Lock lock(runtime());
  runtime().sequencer().remove(id_);
}

Runtime& Coordinator::runtime() const { return WorldAccess::runtime(world_); }

void Coordinator::add(const std::string& name, Section section) {
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
  if (name.empty() || !std::ranges::all_of(name, is_plain)) {
    throw Error(absl::StrCat("a name in a checkpoint is of letters, digits, '_' and '-', unlike '",
                             name, "'"));
  }
  if (!sections_.emplace(name, std::move(section)).second) {
    throw Error(absl::StrCat("the Checkpointer has something named '", name, "' already"));
  }
}

void Coordinator::add_model(const std::string& name, const std::shared_ptr<ModelState>& model) {
  add(name, model_section(name, model, models_.empty()));
  models_.push_back(model);
}

void Coordinator::add_file(const std::string& path, std::string contents) {
  check_file_name(path);
  files_[path] = std::move(contents);
}

void Coordinator::save(const fs::path& folder, const SaveOptions& options, CallSite site) {
  if (options.keep_last().value_or(1) < 1) throw Error("keep_last must be at least 1");
  if (options.merge_lora() && !options.frozen_weights())
    throw Error("merge_lora contradicts frozen_weights(false)");
  meet(Meeting::of(id_, kSave, absl::StrCat("save('", folder.string(), "') on checkpointer #", id_),
                   folder.string(), options.background(), options.keep_last().value_or(0),
                   options.replace(), options.hidden_tensors(), options.frozen_weights(),
                   options.merge_lora()),
       site);
}

void Coordinator::wait(CallSite site) {
  meet(Meeting::of(id_, kWait, absl::StrCat("wait() on checkpointer #", id_)), site);
}

void Coordinator::load(const fs::path& folder, const LoadOptions& options, CallSite site) {
  for (const std::string& name : options.skip()) {
    if (name.empty() || !sections_.contains(name)) {
      throw Error(absl::StrCat("cannot skip '", name, "': nothing of that name was added"));
    }
  }
  // Ranks that restored different things would go on with a mixture.
  std::string call = absl::StrCat("load('", folder.string(), "') on checkpointer #", id_, ", of");
  for (const auto& [name, section] : sections_) {
    if (!name.empty() && std::ranges::count(options.skip(), name) == 0)
      absl::StrAppend(&call, " ", name);
  }
  if (options.keep_hyperparameters()) call += ", keeping hyperparameters";
  meet_everyone(runtime(), call, site, [&] {
    finish_save();
    restore(folder, options);
  });
}

std::vector<std::string> Coordinator::list(const fs::path& parent, CallSite site) {
  std::vector<std::string> paths;
  meet_everyone(runtime(),
                absl::StrCat("load_newest('", parent.string(), "') on checkpointer #", id_), site,
                [&] {
                  finish_save();
                  all_or_none(runtime(), [&] {
                    if (world_.rank() != 0) return;
                    for (const fs::path& path : list_checkpoints(parent)) paths.push_back(path);
                  });
                  paths = decode<std::vector<std::string>>(runtime().channel().any(
                      world_.rank() == 0 ? encode(paths) : "", "load_newest"));
                });
  return paths;
}

// What to do about a failure is for the active ranks to decide.
void Coordinator::attend(const Meeting& meeting, const Attendance& attendance) {
  recoverable([&] { perform(meeting, attendance.active); });
}

void Coordinator::meet(const Meeting& meeting, CallSite site) {
  const Runtime::Lock lock = runtime().enter();
  std::exception_ptr error;
  runtime().sequencer().meet(meeting, site, [&](const Attendance& attendance) {
    error = recoverable([&] { perform(meeting, attendance.active); });
  });
  if (error) std::rethrow_exception(error);
}

void Coordinator::perform(const Meeting& meeting, const RankSet& active) {
  finish_save();
  if (meeting.kind == kWait) return;
  std::string folder;
  int keep_last = 0;
  SaveOptions options;
  WireReader(meeting.arguments)
      .read(folder, options.background(), keep_last, options.replace(), options.hidden_tensors(),
            options.frozen_weights(), options.merge_lora());
  if (keep_last > 0) options.keep_last(keep_last);
  start_save(folder, options, active);
  if (!options.background()) finish_save();
}

void Coordinator::start_save(const fs::path& folder, const SaveOptions& options,
                             const RankSet& active) {
  Contents contents = collect(options, active);
  auto draft = std::make_unique<Draft>(runtime(), folder, options, Draft::Kind::kCheckpoint);
  const absl::Cleanup on_failure = [&] {
    if (draft) draft->abandon();
  };
  write_contents(runtime(), std::move(contents), active.list().front(), *draft);
  draft->close();
  draft_ = std::move(draft);
}

Contents Coordinator::collect(const SaveOptions& options, const RankSet& active) {
  Contents contents{.is_source = world_.rank() == active.list().front(), .files = files_};
  std::string outline;
  all_or_none(runtime(), [&] {
    for (const auto& [name, section] : sections_) {
      section.collect(contents);
      outline += encode(name, static_cast<bool>(section.agree));
    }
    for (const ShardedEntry& entry : contents.sharded) {
      outline += encode(entry.name, entry.context->id,
                        entry.context->layout.is_frozen(entry.parameter) &&
                            (entry.context->settings.lora || !options.frozen_weights()));
    }
  });
  const std::string mine = encode(static_cast<std::uint32_t>(absl::ComputeCrc32c(outline)));
  const std::string first = runtime().channel().any(mine, "a checkpoint");
  all_or_none(runtime(), [&] {
    if (mine == first) return;
    throw Error(absl::StrCat("rank ", world_.rank(),
                             " has added other things to its Checkpointer than rank 0 has"));
  });
  for (const auto& [name, section] : sections_) {
    if (section.agree) section.agree(contents, active);
  }
  all_or_none(runtime(), [&] { hide(contents, options.hidden_tensors()); });
  if (!models_.empty()) arrange_weights(models_.front()->context, options, contents);
  return contents;
}

void Coordinator::finish_save() {
  if (draft_) std::exchange(draft_, nullptr)->finish(runtime());
}

void Coordinator::restore(const fs::path& folder, const LoadOptions& options) {
  Manifest manifest;
  all_or_none(runtime(), [&] { manifest = manifest_of(folder); });
  Listing listing = check_and_list(runtime(), folder, manifest);
  const OpenCheckpoint open{{folder, std::move(listing.tensors), std::move(listing.known)},
                            manifest.ranks,
                            options.keep_hyperparameters()};

  std::vector<Section::Restore> users;
  std::vector<Section::Restore> own;
  all_or_none(runtime(), [&] {
    for (const auto& [name, section] : sections_) {
      if (std::ranges::count(options.skip(), name) > 0) continue;
      (section.is_users ? users : own).push_back(section.prepare(open));
    }
  });
  all_or_none(runtime(), [&] {
    for (const Section::Restore& restore : users) restore();
  });
  // A read that fails now leaves a mixture of old and new, and so fails the world.
  for (const Section::Restore& restore : own) restore();
  // Ranks that saved their generators apart may be teammates now.
  for (const std::shared_ptr<ModelState>& model : models_) model->context.share_generators();
  runtime().channel().barrier("the end of a load");
}

}  // namespace lockstep::internal
