#include "lockstep/fsdp/checkpoint/checkpointer.h"

#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/checkpoint/coordinator.h"
#include "lockstep/fsdp/checkpoint/sections/optimizer_section.h"
#include "lockstep/fsdp/checkpoint/sections/sampler_section.h"
#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/model_access.h"
#include "lockstep/fsdp/optim/grad_scaler.h"

namespace lockstep {
namespace {

using internal::Contents;
using internal::OpenCheckpoint;
using internal::Section;

std::string read_bytes(const OpenCheckpoint& open, const std::string& name) {
  return internal::bytes_of(open.store.read_whole(open.store.require(name)));
}

}  // namespace

Checkpointer::Checkpointer(const World& world, CallSite site)
    : coordinator_(std::make_unique<internal::Coordinator>(world, site)) {}
Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept = default;
Checkpointer::~Checkpointer() = default;

void Checkpointer::add(const std::string& name, const ShardedModel& model) {
  const std::shared_ptr<internal::Engine>& engine = internal::ModelAccess::engine(model);
  coordinator_->add_model(name, {engine, &engine->state()});
}

void Checkpointer::add(const std::string& name, Optimizer& optimizer) {
  coordinator_->add(name, internal::optimizer_section(name, *optimizer.impl_));
}

// A scaler that is off has no state, so a run can change its precision when it resumes.
void Checkpointer::add(const std::string& name, GradScaler& scaler) {
  const std::string scale_name = absl::StrCat("scaler/", name, "/scale");
  const std::string steps_name = absl::StrCat("scaler/", name, "/good_steps");
  const auto collect = [=, &scaler](Contents& contents) {
    const auto [scale, steps] = scaler.state();
    if (!scale.defined()) return;
    contents.shared.insert(contents.shared.end(), {{scale_name, scale}, {steps_name, steps}});
  };
  const auto prepare = [=, &scaler](const OpenCheckpoint& open) -> Section::Restore {
    const internal::TensorStore& store = open.store;
    if (!scaler.state().first.defined() || store.find(scale_name) == nullptr) return [] {};
    return [&scaler, scale = store.read_whole(store.require(scale_name, {}, at::kDouble)),
            steps = store.read_whole(store.require(steps_name, {}, at::kLong))] {
      scaler.state().first.copy_(scale);
      scaler.state().second.copy_(steps);
    };
  };
  coordinator_->add(name, {collect, prepare});
}

void Checkpointer::add(const std::string& name, const DistributedSampler& sampler,
                       std::function<std::size_t()> batches) {
  coordinator_->add(
      name, internal::sampler_section(name, coordinator_->runtime(), sampler, std::move(batches)));
}

void Checkpointer::add_shared(const std::string& name, std::function<std::string()> save,
                              std::function<void(const std::string&)> load) {
  const std::string key = absl::StrCat("user/", name);
  const auto collect = [key, save = std::move(save)](Contents& contents) {
    if (contents.is_source) contents.shared.push_back({key, internal::tensor_of_bytes(save())});
  };
  const auto prepare = [key, load = std::move(load)](const OpenCheckpoint& open) {
    return [&load, bytes = read_bytes(open, key)] { load(bytes); };
  };
  coordinator_->add(name, {collect, prepare, /*is_users=*/true});
}

void Checkpointer::add_per_rank(const std::string& name, std::function<std::string()> save,
                                std::function<void(const std::vector<std::string>&)> load) {
  const std::string key = absl::StrCat("user/", name);
  const auto collect = [key, save = std::move(save)](Contents& contents) {
    contents.per_rank.push_back({key, internal::tensor_of_bytes(save())});
  };
  const auto prepare = [key, load = std::move(load)](const OpenCheckpoint& open) {
    std::vector<std::string> by_rank;
    for (std::int64_t rank = 0; rank < open.ranks; ++rank) {
      by_rank.push_back(read_bytes(open, internal::rank_name(rank, key)));
    }
    return [&load, by_rank = std::move(by_rank)] { load(by_rank); };
  };
  coordinator_->add(name, {collect, prepare, /*is_users=*/true});
}

void Checkpointer::add_file(const std::string& relative_path, std::string contents) {
  coordinator_->add_file(relative_path, std::move(contents));
}

void Checkpointer::save(const std::filesystem::path& folder, const SaveOptions& options,
                        CallSite site) {
  coordinator_->save(folder, options, site);
}

void Checkpointer::wait(CallSite site) { coordinator_->wait(site); }

void Checkpointer::load(const std::filesystem::path& folder, const LoadOptions& options,
                        CallSite site) {
  coordinator_->load(folder, options, site);
}

std::optional<std::filesystem::path> Checkpointer::load_newest(const std::filesystem::path& parent,
                                                               const LoadOptions& options,
                                                               CallSite site) {
  std::vector<std::string> damage;
  for (const std::string& path : coordinator_->list(parent, site)) {
    try {
      coordinator_->load(path, options, site);
    } catch (const DamagedFile& error) {
      damage.emplace_back(error.what_without_backtrace());
      continue;
    }
    for (const std::string& message : damage) {
      if (coordinator_->runtime().rank() != 0) break;
      std::fprintf(stderr, "lockstep: passed over a checkpoint, as %s\n", message.c_str());
    }
    return path;
  }
  if (damage.empty()) return std::nullopt;
  throw DamagedFile(absl::StrCat("no checkpoint in '", parent.string(), "' is whole: ", damage[0]));
}

}  // namespace lockstep
