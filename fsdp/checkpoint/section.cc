#include "lockstep/fsdp/checkpoint/section.h"

#include <ATen/Context.h>
#include <ATen/ops/scalar_tensor.h>

#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "lockstep/fsdp/checkpoint/model_load.h"
#include "lockstep/fsdp/optim/hyperparameters.h"
#include "lockstep/fsdp/optim/sharded_optimizer.h"

namespace lockstep::internal {
namespace {

// Holds the name of the model whose tensors are the weights.
constexpr char kFirstModel[] = "checkpoint/first_model";

void refuse_reserved_names(Engine& engine) {
  const auto check = [](const std::string& name) {
    if (!is_reserved(name)) return;
    throw Error(absl::StrCat("a checkpoint cannot hold a tensor named '", name,
                             "', as it uses the part up to the slash itself"));
  };
  for (const Parameter& parameter : engine.layout().parameters) check(parameter.name);
  for (const NamedTensor& local : engine.local_tensors().list()) check(local.name);
}

std::string model_prefix(const std::string& name, bool is_first) {
  return is_first ? "" : absl::StrCat("model/", name, "/");
}

void collect_model(const std::string& name, Engine& engine, bool is_first, Contents& contents) {
  const std::string prefix = model_prefix(name, is_first);
  const Layout& layout = engine.layout();
  for (int i = 0; i < layout.parameter_count(); ++i) {
    contents.sharded.push_back(
        {prefix + layout.parameters[i].name, is_first, &engine, i, layout.shard_of(i)});
  }
  if (is_first) contents.shared.push_back({kFirstModel, tensor_of_bytes(name)});
}

void agree_on_local_tensors(const std::string& prefix, Engine& engine, int source,
                            Contents& contents) {
  for (const auto& [chosen, own] : engine.local_tensors().choose(source)) {
    contents.shared.push_back({prefix + chosen.name, chosen.tensor, /*is_weight=*/prefix.empty()});
    if (own.defined()) contents.per_rank.push_back({prefix + chosen.name, own});
  }
}

Section::Restore prepare_model(const std::string& name, Engine& engine,
                               const OpenCheckpoint& open) {
  const TensorStore& store = open.store;
  const StoredTensor* first = store.find(kFirstModel);
  const std::string first_name = first == nullptr ? "" : bytes_of(store.read_whole(*first));
  const std::string prefix = model_prefix(name, name == first_name);
  const auto own_name = [&](std::string_view stored) -> std::optional<std::string> {
    if (!absl::ConsumePrefix(&stored, prefix)) return std::nullopt;
    if (prefix.empty() && is_reserved(stored)) return std::nullopt;
    return std::string(stored);
  };
  if (std::ranges::none_of(store.tensors(),
                           [&](const auto& item) { return own_name(item.first).has_value(); })) {
    throw Error(absl::StrCat("'", store.path().string(), "' holds no model named '", name, "'"));
  }
  const ModelLoad loading(engine, store, WeightOptions().rename(own_name));

  std::vector<std::pair<at::Tensor, const StoredTensor*>> own;
  for (const NamedTensor& local : engine.local_tensors().list()) {
    const StoredTensor* mine = store.find(rank_name(engine.runtime().rank(), prefix + local.name));
    // With fewer ranks, the one whose version stands for all may be gone.
    if (mine == nullptr || engine.runtime().size() < open.ranks) continue;
    require_fit(*mine, local.tensor.sizes(), local.tensor.scalar_type());
    own.emplace_back(local.tensor, mine);
  }
  return [loading, own, &store, &engine] {
    loading.apply();
    for (const auto& [tensor, stored] : own) {
      tensor.copy_(store.read_whole(*stored));
      engine.local_tensors().note_loaded(tensor, /*stands_for_all=*/false);
    }
  };
}

std::string state_prefix(const std::string& prefix, const Parameter& parameter) {
  return absl::StrCat(prefix, "state/", parameter.name, "/");
}

// A group's parameters, sorted, a line each.
std::string members_of(const ShardedOptimizer& optimizer, std::size_t group) {
  const Layout& layout = optimizer.engine().layout();
  std::set<std::string> names;
  for (const at::Tensor& tensor : optimizer.groups()[group].params()) {
    names.insert(layout.parameters[layout.index_of(tensor, "the optimizer")].name);
  }
  return absl::StrJoin(names, "\n");
}

void collect_optimizer(const std::string& prefix, ShardedOptimizer& optimizer, Contents& contents) {
  ShardedOptimizer::Groups& groups = optimizer.groups();
  contents.shared.push_back(
      {prefix + "kind", tensor_of_bytes(optimizer_kind(groups[0].options()))});
  contents.shared.push_back(
      {prefix + "step_count", at::scalar_tensor(optimizer.step_count(), at::kLong)});
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::string group = absl::StrCat(prefix, "groups/", i, "/");
    contents.shared.push_back({group + "parameters", tensor_of_bytes(members_of(optimizer, i))});
    const std::vector<std::string> names = hyperparameter_names(groups[i].options());
    const std::vector<double> values = read_hyperparameters(groups[i].options());
    for (std::size_t j = 0; j < names.size(); ++j) {
      contents.shared.push_back({group + names[j], at::scalar_tensor(values[j], at::kDouble)});
    }
  }
  Engine& engine = optimizer.engine();
  for (const int parameter : optimizer.parameters()) {
    const std::string own = state_prefix(prefix, engine.layout().parameters[parameter]);
    const UpdateRule::State state = optimizer.state(parameter);
    if (state.step)
      contents.shared.push_back({own + "step", at::scalar_tensor(*state.step, at::kLong)});
    for (const auto& [moment, owned] : state.moments) {
      contents.sharded.push_back({own + moment, false, &engine, parameter, owned});
    }
  }
}

std::vector<std::vector<double>> stored_options(const std::string& prefix,
                                                const ShardedOptimizer& optimizer,
                                                const TensorStore& store) {
  ShardedOptimizer::Groups& groups = optimizer.groups();
  const std::string stored_kind = bytes_of(store.read_whole(store.require(prefix + "kind")));
  std::size_t count = 0;
  while (store.find(absl::StrCat(prefix, "groups/", count, "/lr")) != nullptr) ++count;
  const std::string kind = optimizer_kind(groups[0].options());
  if (stored_kind != kind || count != groups.size()) {
    throw Error(absl::StrCat("'", store.path().string(), "' holds the state of ", stored_kind,
                             " with ", count, " groups, which does not fit ", kind, " with ",
                             groups.size()));
  }
  std::vector<std::vector<double>> options;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string group = absl::StrCat(prefix, "groups/", i, "/");
    if (bytes_of(store.read_whole(store.require(group + "parameters"))) !=
        members_of(optimizer, i)) {
      throw Error(absl::StrCat("'", store.path().string(), "' has other parameters in group ", i,
                               " of its optimizer"));
    }
    std::vector<double>& values = options.emplace_back(read_hyperparameters(groups[i].options()));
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
      state.moments[field] =
          &store.require(item->first, layout.parameters[parameter].tensor.sizes(),
                         layout.flat_of(parameter).master_dtype);
    }
  }
  return state;
}

void restore_state(ShardedOptimizer& optimizer, const StoredState& stored,
                   const TensorStore& store) {
  const Layout& layout = optimizer.engine().layout();
  const Flat& flat = layout.flat_of(stored.parameter);
  const Parameter& parameter = layout.parameters[stored.parameter];
  Offloader& offloader = *optimizer.engine().context().offloader;
  optimizer.set_state(stored.parameter, {});  // Its memory is free before more is taken.
  UpdateRule::State state{stored.step};
  for (const auto& [name, tensor] : stored.moments) {
    const Slab owned = offloader.allocate(
        offloader.tiers().state, parameter.range.within(flat.owned).size(), flat.master_dtype);
    store.read_owned(*tensor, /*transposed=*/false, parameter, flat.owned, owned, offloader);
    state.moments[name] = owned;
  }
  optimizer.set_state(stored.parameter, std::move(state));
}

Section::Restore prepare_optimizer(const std::string& prefix, ShardedOptimizer& optimizer,
                                   const OpenCheckpoint& open) {
  const TensorStore& store = open.store;
  auto options = stored_options(prefix, optimizer, store);
  if (open.keep_hyperparameters) options.clear();
  const std::int64_t step_count = read_count(store, prefix + "step_count");
  std::vector<StoredState> states;
  for (const int parameter : optimizer.parameters()) {
    states.push_back(stored_state(prefix, optimizer.engine().layout(), parameter, store));
  }
  return [=, &optimizer, &store] {
    optimizer.set_step_count(step_count);
    for (std::size_t i = 0; i < options.size(); ++i) {
      write_hyperparameters(optimizer.groups()[i].options(), options[i]);
    }
    for (const StoredState& state : states) restore_state(optimizer, state, store);
  };
}

std::map<std::string, at::Generator> generators_of(c10::Device device) {
  std::map<std::string, at::Generator> generators;
  for (const c10::Device each : {c10::Device(c10::kCPU), device}) {
    generators.emplace("random/" + c10::DeviceTypeName(each.type(), /*lower_case=*/true),
                       at::globalContext().defaultGenerator(each));
  }
  return generators;
}

}  // namespace

Section model_section(const std::string& name, const std::shared_ptr<Engine>& engine,
                      bool is_first) {
  if (is_first) refuse_reserved_names(*engine);
  return {.collect = [=](Contents& contents) { collect_model(name, *engine, is_first, contents); },
          .prepare = [=](const OpenCheckpoint& open) { return prepare_model(name, *engine, open); },
          .agree =
              [=](Contents& contents, const RankSet& active) {
                agree_on_local_tensors(model_prefix(name, is_first), *engine, active.list().front(),
                                       contents);
              }};
}

Section optimizer_section(const std::string& name, ShardedOptimizer& optimizer) {
  const std::string prefix = absl::StrCat("optimizer/", name, "/");
  return {
      [prefix, &optimizer](Contents& contents) { collect_optimizer(prefix, optimizer, contents); },
      [prefix, &optimizer](const OpenCheckpoint& open) {
        return prepare_optimizer(prefix, optimizer, open);
      }};
}

Section random_section(int rank, c10::Device device) {
  const auto collect = [device](Contents& contents) {
    for (auto& [name, generator] : generators_of(device)) {
      const std::scoped_lock lock(generator.mutex());
      contents.per_rank.push_back({name, generator.get_state()});
    }
  };
  // A rank or a device that the checkpoint does not know keeps its own state.
  const auto prepare = [rank, device](const OpenCheckpoint& open) -> Section::Restore {
    std::vector<std::pair<at::Generator, at::Tensor>> states;
    for (const auto& [name, generator] : generators_of(device)) {
      const StoredTensor* stored = open.store.find(rank_name(rank, name));
      if (stored == nullptr) continue;
      states.emplace_back(generator, open.store.read_whole(*stored));
      generator.clone().set_state(states.back().second);  // Throws if it is none.
    }
    return [states]() mutable {
      for (auto& [generator, state] : states) {
        const std::scoped_lock lock(generator.mutex());
        generator.set_state(state);
      }
    };
  };
  return {collect, prepare};
}

}  // namespace lockstep::internal
