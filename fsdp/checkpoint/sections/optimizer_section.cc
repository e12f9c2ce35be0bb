#include "lockstep/fsdp/checkpoint/sections/optimizer_section.h"

#include <ATen/ops/scalar_tensor.h>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>
#include <torch/serialize/archive.h>
#include <algorithm>
#include <sstream>
#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/checkpoint/loading/shard_reader.h"
#include "lockstep/fsdp/optim/hyperparameters.h"
#include "lockstep/fsdp/optim/own_options.h"

namespace lockstep::internal {
namespace {

constexpr char kArchives[] = "archives/";
constexpr char kOwnOptions[] = "archive";

std::string state_prefix(const std::string& prefix, const Parameter& parameter) {
  return absl::StrCat(prefix, "state/", parameter.name, "/");
}

// It says which elements of which replica, so that another layout finds none.
std::string residual_name(const std::string& prefix, const ModelContext& context, int parameter) {
  const std::string place = encode(context.layout.part_of(parameter, context.runtime.rank()),
                                   context.runtime.size(), context.settings.replicate);
  return absl::StrCat(prefix, "residuals/", context.layout.parameters[parameter].name, "/",
                      absl::Hex(static_cast<std::uint32_t>(absl::ComputeCrc32c(place))));
}

// One for all groups, or else each one's.
std::string kinds_of(const ShardedOptimizer::Groups& groups) {
  const auto kinds =
      c10::fmap(groups, [](const auto& group) { return optimizer_kind(group.options()); });
  return std::ranges::count(kinds, kinds.front()) == std::ssize(kinds)
             ? kinds.front()
             : absl::StrJoin(kinds, " + ");
}

// A group's parameters, sorted, a line each.
std::string members_of(const ShardedOptimizer& optimizer, std::size_t group) {
  const Layout& layout = optimizer.context().layout;
  std::set<std::string> names;
  for (const at::Tensor& tensor : optimizer.groups()[group].params()) {
    names.insert(layout.parameters[layout.index_of(tensor, "the optimizer")].name);
  }
  return absl::StrJoin(names, "\n");
}

void collect_states(const std::string& prefix, ShardedOptimizer& optimizer, Contents& contents) {
  ModelContext& context = optimizer.context();
  for (const int parameter : optimizer.parameters()) {
    const std::optional<int> owner = optimizer.rule().owner(parameter);
    if (owner && owner != context.runtime.rank()) continue;
    const Parameter& shapes = context.layout.parameters[parameter];
    const std::string own = state_prefix(prefix, shapes);
    const UpdateRule::State state = optimizer.rule().state(parameter);
    if (state.step)
      (owner ? contents.owned : contents.shared)
          .push_back({own + "step", at::scalar_tensor(*state.step, at::kLong)});
    if (state.residual.defined() && state.residual.numel() > 0) {
      const at::Tensor values = at::empty({state.residual.numel()}, state.residual.dtype());
      context.offloader->load(Stream::kCompute, values, state.residual);
      contents.per_rank.push_back({residual_name(prefix, context, parameter), values});
    }
    for (const auto& [moment, values] : state.moments) {
      if (owner) {
        contents.owned.push_back({own + moment, shapes.in_whole_shape(values.memory())});
      } else {
        contents.sharded.push_back({own + moment, false, &context, parameter, values});
      }
    }
  }
}

void collect_archives(const std::string& prefix, const std::vector<UpdateRule::Archived>& archived,
                      Contents& contents) {
  for (const UpdateRule::Archived& each : archived) {
    if (each.is_duplicate) continue;
    torch::serialize::OutputArchive archive;
    each.optimizer->save(archive);
    std::ostringstream bytes;
    archive.save_to(bytes);
    contents.owned.push_back(
        {absl::StrCat(prefix, kArchives, each.name), tensor_of_bytes(bytes.view())});
  }
}

void collect_optimizer(const std::string& prefix, ShardedOptimizer& optimizer, Contents& contents) {
  ShardedOptimizer::Groups& groups = optimizer.groups();
  contents.shared.push_back({prefix + "kind", tensor_of_bytes(kinds_of(groups))});
  contents.shared.push_back(
      {prefix + "step_count", at::scalar_tensor(optimizer.step_count(), at::kLong)});
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::string group = absl::StrCat(prefix, "groups/", i, "/");
    if (const std::string own = optimizer.own_options(i); !own.empty())
      contents.shared.push_back({group + kOwnOptions, tensor_of_bytes(own)});
    contents.shared.push_back({group + "parameters", tensor_of_bytes(members_of(optimizer, i))});
    const std::vector<std::string> names = hyperparameter_names(groups[i].options());
    const std::vector<double> values = read_hyperparameters(groups[i].options());
    for (std::size_t j = 0; j < names.size(); ++j) {
      contents.shared.push_back({group + names[j], at::scalar_tensor(values[j], at::kDouble)});
    }
  }
  if (const auto archived = optimizer.rule().archived()) {
    collect_archives(prefix, *archived, contents);
  } else {
    collect_states(prefix, optimizer, contents);
  }
}

struct StoredOptions {
  std::vector<double> values;
  std::string own{};
};

std::vector<StoredOptions> stored_options(const std::string& prefix,
                                          const ShardedOptimizer& optimizer,
                                          const TensorStore& store) {
  ShardedOptimizer::Groups& groups = optimizer.groups();
  const std::string stored_kind = bytes_of(store.read_whole(store.require(prefix + "kind")));
  std::size_t count = 0;
  while (store.find(absl::StrCat(prefix, "groups/", count, "/lr")) != nullptr) ++count;
  const std::string kind = kinds_of(groups);
  if (stored_kind != kind || count != groups.size()) {
    throw Error(absl::StrCat("'", store.path().string(), "' holds the state of ", stored_kind,
                             " with ", count, " groups, which does not fit ", kind, " with ",
                             groups.size()));
  }
  std::vector<StoredOptions> options;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string group = absl::StrCat(prefix, "groups/", i, "/");
    if (bytes_of(store.read_whole(store.require(group + "parameters"))) !=
        members_of(optimizer, i)) {
      throw Error(absl::StrCat("'", store.path().string(), "' has other parameters in group ", i,
                               " of its optimizer"));
    }
    auto& [values, own] =
        options.emplace_back(StoredOptions{read_hyperparameters(groups[i].options())});
    if (const StoredTensor* archive = store.find(group + kOwnOptions))
      own = bytes_of(store.read_whole(*archive));
    const std::vector<std::string> names = hyperparameter_names(groups[i].options());
    for (std::size_t j = 0; j < names.size(); ++j) {
      if (store.find(group + names[j]) == nullptr) continue;
      values[j] = store.read_whole(store.require(group + names[j], {}, at::kDouble)).item<double>();
    }
  }
  return options;
}

struct StoredState {
  int parameter;
  std::optional<std::int64_t> step{};
  std::map<std::string, const StoredTensor*> moments{};
  const StoredTensor* residual = nullptr;
};

std::int64_t read_count(const TensorStore& store, const std::string& name) {
  return store.read_whole(store.require(name, {}, at::kLong)).item<std::int64_t>();
}

StoredState stored_state(const std::string& prefix, const Layout& layout, int parameter,
                         const TensorStore& store) {
  StoredState state{parameter};
  const std::string own = state_prefix(prefix, layout.parameters[parameter]);
  for (auto item = store.tensors().lower_bound(own);
       item != store.tensors().end() && item->first.starts_with(own); ++item) {
    const std::string field = item->first.substr(own.size());
    if (field == "step") {
      state.step = read_count(store, item->first);
    } else {
      state.moments[field] = &store.require(item->first, layout.parameters[parameter].whole_shape,
                                            layout.flat_of(parameter).master_dtype);
    }
  }
  return state;
}

// Collective.
void restore_states(ShardedOptimizer& optimizer, const std::vector<StoredState>& stored,
                    const TensorStore& store) {
  ModelContext& context = optimizer.context();
  Offloader& offloader = *context.offloader;
  UpdateRule& rule = optimizer.rule();
  ShardReader reader(context, store);
  std::map<int, UpdateRule::State> states;
  for (const auto& [parameter, step, moments, residual] : stored) {
    const std::optional<int> owner = rule.owner(parameter);
    if (owner && owner != context.runtime.rank()) continue;
    rule.set_state(parameter, {});  // Its memory is free before more is taken.
    UpdateRule::State& state = states[parameter] = {step};
    const Slab shard = context.layout.shard_of(parameter);
    if (residual != nullptr) {
      state.residual = offloader.allocate(offloader.tiers().state, shard.numel(), shard.dtype());
      offloader.store(Stream::kCompute, state.residual, store.read_whole(*residual));
    }
    for (const auto& [name, tensor] : moments) {
      Slab& moment = state.moments[name];
      if (owner) {
        moment = {context.layout.parameters[parameter].elements_of(
                      store.read_whole(*tensor).to(shard.dtype())),
                  Tier::kHost};
      } else {
        moment = offloader.allocate(offloader.tiers().state, shard.numel(), shard.dtype());
        reader.add(*tensor, /*transposed=*/false, parameter, moment);
      }
    }
  }
  reader.read_all();
  for (auto& [parameter, state] : states) rule.set_state(parameter, std::move(state));
}

Section::Restore prepare_states(const std::string& prefix, ShardedOptimizer& optimizer,
                                const TensorStore& store) {
  std::vector<StoredState> states;
  const ModelContext& context = optimizer.context();
  for (const int parameter : optimizer.parameters()) {
    states.push_back(stored_state(prefix, context.layout, parameter, store));
    const std::string residual =
        rank_name(context.runtime.rank(), residual_name(prefix, context, parameter));
    const Slab shard = context.layout.shard_of(parameter);
    if (store.find(residual) != nullptr)
      states.back().residual = &store.require(residual, {shard.numel()}, shard.dtype());
  }
  return [states, &optimizer, &store] { restore_states(optimizer, states, store); };
}

Section::Restore prepare_archives(const std::string& prefix, UpdateRule& rule,
                                  const TensorStore& store) {
  const auto archived = rule.archived();
  const auto is_stored = [&](const UpdateRule::Archived& each) {
    return store.find(prefix + each.name) != nullptr;
  };
  if (!archived || !std::ranges::all_of(*archived, is_stored)) {
    throw Error(
        absl::StrCat("'", store.path().string(),
                     "' has what an optimizer's own save wrote, which only its load can read: with "
                     "the same UpdateScope, and for kElementwise with the same shards. Resume with "
                     "those, or leave the optimizer out with LoadOptions::skip"));
  }
  return [prefix, own = *archived, &store] {
    for (const UpdateRule::Archived& each : own) {
      const std::string bytes = bytes_of(store.read_whole(store.require(prefix + each.name)));
      torch::serialize::InputArchive archive;
      archive.load_from(bytes.data(), bytes.size(), each.device);
      each.optimizer->load(archive);
    }
  };
}

Section::Restore prepare_optimizer(const std::string& prefix, ShardedOptimizer& optimizer,
                                   const OpenCheckpoint& open) {
  const TensorStore& store = open.store;
  auto options = stored_options(prefix, optimizer, store);
  if (open.keep_hyperparameters) options.clear();
  const std::int64_t step_count = read_count(store, prefix + "step_count");
  const std::string archives = prefix + kArchives;
  const auto first = store.tensors().lower_bound(archives);
  const bool is_archived = first != store.tensors().end() && first->first.starts_with(archives);
  const Section::Restore restore_state = is_archived
                                             ? prepare_archives(archives, optimizer.rule(), store)
                                             : prepare_states(prefix, optimizer, store);
  return [=, &optimizer] {
    optimizer.set_step_count(step_count);
    for (std::size_t i = 0; i < options.size(); ++i) {
      write_own_options(optimizer.groups()[i].options(), options[i].own);
      write_hyperparameters(optimizer.groups()[i].options(), options[i].values);
    }
    restore_state();
    optimizer.choose_how_replicas_sum();
  };
}

}  // namespace

Section optimizer_section(const std::string& name, ShardedOptimizer& optimizer) {
  optimizer.rule().require_savable();
  const std::string prefix = absl::StrCat("optimizer/", name, "/");
  return {
      [prefix, &optimizer](Contents& contents) { collect_optimizer(prefix, optimizer, contents); },
      [prefix, &optimizer](const OpenCheckpoint& open) {
        return prepare_optimizer(prefix, optimizer, open);
      }};
}

}  // namespace lockstep::internal
