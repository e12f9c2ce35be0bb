#include "lockstep/fsdp/optim/owner_rule.h"

#include <ATen/ops/empty_strided.h>
#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/fsdp/optim/stock_state.h"
#include "lockstep/fsdp/optim/wrapped.h"
#include "lockstep/fsdp/transfer/assemble.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

// Values, gradients, and an allowance for two moments.
constexpr std::int64_t kCopiesOnOwner = 4;

class OwnerRule final : public UpdateRule {
 public:
  OwnerRule(ModelState& model, WrappedType type, bool per_tensor)
      : model_(model),
        context_(model.context),
        type_(std::move(type)),
        per_tensor_(per_tensor),
        home_(context_.settings.tiers.state == Tier::kDevice ? context_.runtime.device()
                                                             : c10::kCPU) {}

  std::string describe() const override {
    return per_tensor_ ? "per tensor" : "on the whole model";
  }

  void add_groups(std::span<const NewGroup> groups) override {
    Members added = deal(groups);
    all_or_none(context_.runtime, [&] { allocate(added); });
    // A constructor may look at the values.
    if (!context_.awaits_load) fetch_values(added);
    if (members_.empty() && !context_.awaits_load) fetched_after_ = model_.shards.change_count();
    all_or_none(context_.runtime, [&] { build_optimizers(groups, added); });
    members_.merge(added);
    group_count_ += groups.size();
  }

  bool changes_all() const override { return true; }

  void update(const Step& step) override {
    std::vector<Fetch> gradients;
    for (const Group& group : step.groups) {
      for_each_finite(group.targets, [&](const Target& target, double scale) {
        gradients.push_back({target.parameter, target.sum, scale});
      });
    }
    if (is_skipped(step, gradients.size())) return;
    // This step is the last change. Any other, such as a load, has outdated the copies.
    const std::int64_t changes = model_.shards.change_count();
    if (std::exchange(fetched_after_, changes) != changes - 1) fetch_values(members_);
    fetch(members_, gradients, [&](const Fetch& gradient, const at::Tensor& whole) {
      members_.at(gradient.parameter).whole.mutable_grad() = whole.to(home_).mul_(gradient.scale);
    });
    step_own(step);
    send_values();
  }

  void require_savable() const override { internal::require_savable(type_); }

  std::optional<std::vector<Archived>> archived() override {
    if (!saves_itself(type_)) return std::nullopt;
    std::vector<Archived> own;
    for (const auto& [key, wrapped] : optimizers_) {
      own.push_back(
          {per_tensor_ ? "tensors/" + shapes(key).name : "model", &wrapped.optimizer(), home_});
    }
    return own;
  }

  std::optional<int> owner(int parameter) const override { return members_.at(parameter).owner; }

  State state(int parameter) override {
    const StockState stock = get_state(optimizer_of(parameter), members_.at(parameter).whole);
    State state{stock.step};
    for (const auto& [name, moment] : stock.moments)
      state.moments[name] = {shapes(parameter).elements_of(moment), Tier::kDevice};
    return state;
  }

  void set_state(int parameter, State state) override {
    StockState stock{state.step};
    for (const auto& [name, moment] : state.moments)
      stock.moments[name] = shapes(parameter).in_whole_shape(moment.memory().to(home_));
    put_state(optimizer_of(parameter), members_.at(parameter).whole, std::move(stock));
  }

 private:
  struct Member {
    std::size_t group;
    int owner = 0;
    at::Tensor whole{};  // Defined on the owner.
  };
  using Members = std::map<int, Member>;  // By parameter.

  // Something that is sharded like a parameter, on its way to the owner.
  struct Fetch {
    int parameter;
    Slab owned;
    double scale = 1;
  };

  const Parameter& shapes(int parameter) const { return context_.layout.parameters[parameter]; }
  at::ScalarType dtype_of(int parameter) const {
    return context_.layout.flat_of(parameter).master_dtype;
  }
  std::int64_t bytes_of(int parameter) const {
    return shapes(parameter).whole_size() *
           static_cast<std::int64_t>(c10::elementSize(dtype_of(parameter)));
  }
  torch::optim::Optimizer& optimizer_of(int parameter) const {
    return optimizers_.at(per_tensor_ ? parameter : 0).optimizer();
  }

  // Per tensor, the largest goes to the rank that has least so far.
  Members deal(std::span<const NewGroup> groups) const {
    Members added;
    std::vector<int> parameters;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      for (const int parameter : groups[i].parameters)
        added.emplace(parameters.emplace_back(parameter), Member{group_count_ + i});
    }
    if (!per_tensor_) return added;
    std::vector<std::int64_t> loads(context_.runtime.size());
    for (const auto& [parameter, member] : members_) loads[member.owner] += bytes_of(parameter);
    std::ranges::stable_sort(parameters, std::greater(),
                             std::bind_front(&OwnerRule::bytes_of, this));
    for (const int parameter : parameters) {
      // On its own stage, as the links between stages are slow.
      std::vector<int> ranks = all_indices(context_.runtime.size());
      std::erase_if(ranks, [&](int rank) {
        return context_.settings.pipeline.coordinate(rank) !=
               context_.layout.unit_of(parameter).stages.front();
      });
      const int lightest = std::ranges::min(ranks, {}, [&](int rank) { return loads[rank]; });
      loads[lightest] += bytes_of(parameter);
      added.at(parameter).owner = lightest;
    }
    return added;
  }

  void allocate(Members& added) const {
    const int rank = context_.runtime.rank();
    std::int64_t needed = 0;
    for (const auto& [parameter, member] : added) {
      if (member.owner == rank)
        needed +=
            bytes_of(parameter) * (shapes(parameter).tensor.requires_grad() ? kCopiesOnOwner : 1);
    }
    // The other ranks on this host need about as much.
    const int sharers = per_tensor_ ? std::max(1, context_.runtime.placement().local_size) : 1;
    if (!has_room(needed, home_, sharers)) {
      throw Error(absl::StrCat(
          name_of(type_), " must see whole parameters, for which rank ", rank, " needs about ",
          needed >> 20, " MiB on ", home_.str(), " and has no room. ",
          per_tensor_ ? "Use more ranks"
                      : "If it treats each tensor on its own, wrap it with UpdateScope::kPerTensor",
          "; if it treats each element on its own, with UpdateScope::kElementwise",
          home_.is_cpu() ? "" : ". Under a CPUOffloadPolicy, they are in host memory"));
    }
    for (auto& [parameter, member] : added) {
      if (member.owner != rank) continue;
      member.whole =
          at::empty_strided(shapes(parameter).whole_shape, shapes(parameter).whole_strides,
                            at::dtype(dtype_of(parameter)).device(home_))
              .zero_();
      member.whole.set_requires_grad(shapes(parameter).tensor.requires_grad());
    }
  }

  void build_optimizers(std::span<const NewGroup> groups, const Members& added) {
    std::vector<WrappedType::Group> whole_model;
    for (const auto& [options, parameters] : groups) {
      std::vector<at::Tensor> members;
      for (const int parameter : parameters) {
        const at::Tensor& whole = members.emplace_back(added.at(parameter).whole);
        if (!per_tensor_ || !whole.defined()) continue;
        optimizers_.insert_or_assign(parameter, Wrapped(type_, {{{whole}, options->clone()}}));
      }
      whole_model.emplace_back(std::move(members), options->clone());
    }
    if (per_tensor_ || context_.runtime.rank() != 0) return;
    if (optimizers_.try_emplace(0, type_, whole_model).second) return;
    for (const WrappedType::Group& group : whole_model) optimizers_.at(0).add_group(group);
  }

  // Collective. Each owner receives from the ranks with which it has one copy of the model.
  void fetch(const Members& members, std::span<const Fetch> wanted,
             absl::FunctionRef<void(const Fetch&, const at::Tensor&)> receive) const {
    std::vector<const Fetch*> here;
    std::vector<Transfer> transfers;
    for (const Fetch& each : wanted) {
      const auto owner = std::ranges::find(context_.copy_ranks, members.at(each.parameter).owner);
      if (owner == context_.copy_ranks.end()) continue;
      here.push_back(&each);
      transfers.push_back(from_shards(context_, each.parameter, each.owned,
                                      {0, shapes(each.parameter).whole_size()},
                                      static_cast<int>(owner - context_.copy_ranks.begin())));
    }
    redistribute(context_.runtime, context_.copy_group, transfers,
                 [&](std::size_t i, const at::Tensor& elements) {
                   const int parameter = here[i]->parameter;
                   if (members.at(parameter).whole.defined())
                     receive(*here[i], shapes(parameter).in_whole_shape(elements));
                 });
  }

  void fetch_values(const Members& members) const {
    std::vector<Fetch> values;
    for (const auto& [parameter, member] : members)
      values.push_back({parameter, context_.layout.shard_of(parameter)});
    fetch(members, values, [&](const Fetch& each, const at::Tensor& whole) {
      members.at(each.parameter).whole.copy_(whole);
    });
  }

  void step_own(const Step& step) const {
    for (const auto& [parameter, member] : members_) {
      if (!member.whole.defined()) continue;
      // A rank that has joined does not see a parameter being unfrozen.
      member.whole.set_requires_grad(member.whole.grad().defined() ||
                                     shapes(parameter).tensor.requires_grad());
    }
    for (const auto& [key, wrapped] : optimizers_) {
      const std::size_t first = per_tensor_ ? members_.at(key).group : 0;
      for (std::size_t i = 0; i < (per_tensor_ ? 1 : group_count_); ++i)
        wrapped.set_options(i, *step.groups[first + i].options);
      wrapped.step(step.had_closure);
    }
  }

  void send_values() const {
    const Layout& layout = context_.layout;
    std::vector<int> parameters;
    std::vector<Transfer> transfers;
    for (const auto& entry : members_) {
      const int parameter = parameters.emplace_back(entry.first);
      transfers.push_back(
          {.sources = {{entry.second.owner, {{}, {0, shapes(parameter).whole_size()}}}},
           .wanted_by = std::bind_front(&Layout::part_of, &layout, parameter),
           .dtype = dtype_of(parameter),
           .give = [&entry, this] {
             return shapes(entry.first).elements_of(entry.second.whole.detach());
           }});
    }
    redistribute(context_.runtime, context_.runtime.transport(), transfers,
                 [&](std::size_t i, const at::Tensor& mine) {
                   if (mine.numel() > 0)
                     context_.offloader->store(Stream::kCompute, layout.shard_of(parameters[i]),
                                               mine);
                 });
  }

  ModelState& model_;
  ModelContext& context_;
  WrappedType type_;
  bool per_tensor_;
  c10::Device home_;
  Members members_;
  std::size_t group_count_ = 0;
  std::map<int, Wrapped> optimizers_;          // This rank's: by parameter, or else one under 0.
  std::optional<std::int64_t> fetched_after_;  // This many changes of the shards.
};

}  // namespace

std::unique_ptr<UpdateRule> make_owner_rule(ModelState& model, const WrappedType& type,
                                            bool per_tensor) {
  return std::make_unique<OwnerRule>(model, type, per_tensor);
}

}  // namespace lockstep::internal
