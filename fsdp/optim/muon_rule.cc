// The momentum is sharded like the parameter, so it is offloaded and saved like any other. Only the
// update goes to the rank that orthogonalises it, and comes back, both ways in bf16.
#include "lockstep/fsdp/optim/muon_rule.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <vector>

#include "lockstep/fsdp/optim/on_device.h"
#include "lockstep/fsdp/optim/rule_options.h"
#include "lockstep/fsdp/transfer/assemble.h"

namespace lockstep::internal {
namespace {

const MuonOptions& as_muon(const torch::optim::OptimizerOptions& options) {
  return dynamic_cast<const MuonOptions&>(options);
}

// beta * sum + alpha * left × right, in bf16. Most CPUs multiply floats many times faster, and a
// product in bf16 also adds in float.
at::Tensor add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                       double beta, double alpha) {
  const at::ScalarType dtype = sum.is_cpu() ? at::kFloat : at::kBFloat16;
  return at::baddbmm(sum.to(dtype), left.to(dtype), right.to(dtype), beta, alpha).to(at::kBFloat16);
}

// Newton and Schulz's iteration, on [matrices, rows, columns].
at::Tensor orthogonalised(const at::Tensor& matrices, const MuonOptions& options) {
  const bool is_tall = matrices.size(1) > matrices.size(2);
  const auto [a, b, c] = options.ns_coefficients();
  at::Tensor x = is_tall ? matrices.mT() : matrices;
  x = x.div(at::linalg_vector_norm(x, 2, {1, 2}, /*keepdim=*/true).clamp_min_(options.eps()));
  const at::Tensor nothing = x.new_zeros({});
  for (std::int64_t step = 0; step < options.ns_steps(); ++step) {
    const at::Tensor gram = add_product(nothing, x, x.mT(), 0, 1);
    x = add_product(x, add_product(gram, gram, gram, b, c), x, a, 1);
  }
  return is_tall ? x.mT() : x;
}

class MuonRule final : public UpdateRule {
 public:
  explicit MuonRule(ModelContext& context) : context_(context) {}

  std::string describe() const override { return "Muon"; }

  void check_options(const torch::optim::OptimizerOptions& options) const override {
    const MuonOptions& muon = as_muon(options);
    for (const auto& [name, value] : {std::pair("learning rate", muon.lr()),
                                      {"weight decay", muon.weight_decay()},
                                      {"momentum", muon.momentum()},
                                      {"eps", muon.eps()}}) {
      if (!std::isfinite(value) || value < 0)
        throw Error(c10::str("Muon needs a finite ", name, " of 0 or more, not ", value));
    }
    if (muon.ns_steps() < 0 || muon.ns_steps() > 99)
      throw Error(c10::str("Muon needs ns_steps from 0 to 99, not ", muon.ns_steps()));
  }

  void check_parameters(const NewGroup& group) const override {
    for (const int index : group.parameters) {
      const Parameter& parameter = context_.layout.parameters[index];
      const std::size_t dimensions = parameter.whole_shape.size();
      if (dimensions == 2 || (dimensions == 3 && parameter.is_row_major())) continue;
      throw Error(c10::str("Muon takes matrices and contiguous stacks of them, and '",
                           parameter.name, "' has the shape ",
                           at::IntArrayRef(parameter.whole_shape),
                           ". Put it in a group with AdamWOptions"));
    }
  }

  void add_groups(std::span<const NewGroup> /*groups*/) override {}
  int moment_count(std::size_t /*group*/,
                   const torch::optim::OptimizerOptions& /*options*/) override {
    return 1;
  }

  void update(const Step& step) override {
    const Axis& pipeline = context_.settings.pipeline;
    std::vector<std::vector<Work>> by_stage(pipeline.size());
    for (const Group& group : step.groups) {
      check_options(*group.options);
      for_each_finite(group.targets, [&](const Target& target, double scale) {
        divide({&target, &as_muon(*group.options), scale},
               by_stage[context_.layout.unit_of(target.parameter).stages.front()]);
      });
    }
    // In a wave, each rank has one piece of work. The dearest go together, so that few ranks wait.
    std::vector<std::vector<Work>> waves;
    for (int stage = 0; stage < pipeline.size(); ++stage) {
      std::ranges::stable_sort(by_stage[stage], std::greater(), &Work::cost);
      std::vector<int> idle;
      std::size_t wave = 0;
      for (Work& work : by_stage[stage]) {
        if (idle.empty()) {
          idle = ranks_of(stage);
          waves.resize(std::max(waves.size(), ++wave));
        }
        work.owner =
            std::ranges::max(idle, {}, [&](int rank) { return part_of(work, rank).size(); });
        std::erase(idle, work.owner);
        waves[wave - 1].push_back(work);
      }
    }
    for (const std::vector<Work>& wave : waves) spread(wave, compute(wave));
  }

  State state(int parameter) override {
    const auto found = momenta_.find(parameter);
    return found == momenta_.end() ? State() : State{.moments = {{kMomentum, found->second}}};
  }

  void set_state(int parameter, State state) override {
    momenta_.erase(parameter);
    if (state.moments.contains(kMomentum)) momenta_[parameter] = state.moments.at(kMomentum);
  }

 private:
  static constexpr char kMomentum[] = "momentum_buffer";

  // A matrix, or some of a stack's.
  struct Work {
    const Target* target;
    const MuonOptions* options;
    double scale;  // Of the gradient's sum.
    Range range{};
    double cost = 0;
    int owner = 0;
  };

  const Parameter& shapes(const Work& work) const {
    return context_.layout.parameters[work.target->parameter];
  }
  std::pair<std::int64_t, std::int64_t> sides_of(const Work& work) const {
    const std::vector<std::int64_t>& shape = shapes(work).whole_shape;
    return {shape[shape.size() - 2], shape.back()};
  }
  Part part_of(const Work& work, int rank) const {
    return context_.layout.part_of(work.target->parameter, rank).overlap({{}, work.range});
  }
  // This rank's elements of the work, in something that is sharded like its parameter.
  OnDevice own(const Work& work, const Slab& slab) const {
    const int rank = context_.runtime.rank();
    const Part mine = part_of(work, rank);
    return {context_,
            slab.narrow(context_.layout.part_of(work.target->parameter, rank).count_before(mine),
                        mine.size())};
  }

  std::vector<int> ranks_of(int stage) const {
    std::vector<int> ranks = all_indices(context_.runtime.size());
    std::erase_if(ranks,
                  [&](int rank) { return context_.settings.pipeline.coordinate(rank) != stage; });
    return ranks;
  }

  void divide(Work work, std::vector<Work>& list) {
    const Slab& param = work.target->param;
    Slab& momentum = momenta_[work.target->parameter];
    if (!momentum.defined())
      momentum =
          context_.offloader->zeros(context_.settings.tiers.state, param.numel(), param.dtype());
    if (shapes(work).whole_size() == 0) return;
    const auto [rows, columns] = sides_of(work);
    const std::int64_t matrices = shapes(work).whole_size() / (rows * columns);
    const std::int64_t pieces = std::min<std::int64_t>(
        matrices, context_.runtime.size() / context_.settings.pipeline.size());
    for (std::int64_t piece = 0; piece < pieces; ++piece) {
      work.range = {matrices * piece / pieces * rows * columns,
                    matrices * (piece + 1) / pieces * rows * columns};
      const auto shorter = static_cast<double>(std::min(rows, columns));
      work.cost = static_cast<double>(work.range.size()) * shorter *
                  (2 + (shorter / static_cast<double>(std::max(rows, columns))));
      list.push_back(work);
    }
  }

  // Moves this rank's momentum on, and returns its elements of what is to be orthogonalised.
  at::Tensor advance(const Work& work) const {
    const OnDevice momentum = own(work, momenta_.at(work.target->parameter));
    const at::Tensor gradient = own(work, work.target->sum)->mul_(work.scale);
    momentum->lerp_(gradient, 1 - work.options->momentum());
    momentum.store();
    return (work.options->nesterov() ? gradient.lerp_(*momentum, work.options->momentum())
                                     : *momentum)
        .to(at::kBFloat16);
  }

  // Collective. Returns the update that this rank is the owner of, if any.
  at::Tensor compute(const std::vector<Work>& wave) const {
    std::vector<Transfer> transfers;
    std::vector<const Work*> fetched;
    for (const Work& work : wave) {
      at::Tensor mine = advance(work);
      const auto owner = std::ranges::find(context_.copy_ranks, work.owner);
      if (owner == context_.copy_ranks.end()) continue;
      Transfer& transfer = transfers.emplace_back(
          from_shards(context_, work.target->parameter, work.target->sum, work.range,
                      static_cast<int>(owner - context_.copy_ranks.begin())));
      transfer.dtype = at::kBFloat16;
      transfer.give = [mine = std::move(mine)] { return mine; };
      fetched.push_back(&work);
    }
    const Work* work = nullptr;
    at::Tensor elements;
    redistribute(context_.runtime, context_.copy_group, transfers,
                 [&](std::size_t i, const at::Tensor& values) {
                   if (fetched[i]->owner == context_.runtime.rank())
                     std::tie(work, elements) = std::pair(fetched[i], values);
                 });
    if (work == nullptr) return {};
    const Parameter& parameter = shapes(*work);
    if (!parameter.is_row_major())
      return parameter.elements_of(
          orthogonalised(parameter.in_whole_shape(elements).unsqueeze(0), *work->options)[0]);
    const auto [rows, columns] = sides_of(*work);
    return orthogonalised(elements.view({-1, rows, columns}), *work->options).flatten();
  }

  // Collective. Gives each owner's update to all who have a part of it.
  void spread(const std::vector<Work>& wave, const at::Tensor& update) const {
    std::vector<Transfer> transfers;
    for (const Work& work : wave) {
      transfers.push_back({{{work.owner, {{}, work.range}}},
                           [this, &work](int rank) { return part_of(work, rank); },
                           at::kBFloat16,
                           [&update] { return update; }});
      if (work.owner == context_.runtime.rank()) count_traffic(work);
    }
    redistribute(context_.runtime, context_.runtime.transport(), transfers,
                 [&](std::size_t i, const at::Tensor& mine) {
                   const MuonOptions& options = *wave[i].options;
                   const auto [rows, columns] = sides_of(wave[i]);
                   const double factor =
                       options.adjust_lr_fn() == MuonScaling::kMatchRmsAdamW
                           ? 0.2 * std::sqrt(static_cast<double>(std::max(rows, columns)))
                           : std::sqrt(std::max(
                                 1.0, static_cast<double>(rows) / static_cast<double>(columns)));
                   const OnDevice param = own(wave[i], wave[i].target->param);
                   param->mul_(1 - (options.lr() * options.weight_decay()))
                       .add_(mine, -options.lr() * factor);
                   param.store();
                 });
  }

  void count_traffic(const Work& work) const {
    for (int rank = 0; rank < context_.runtime.size(); ++rank) {
      if (std::ranges::count(context_.copy_ranks, rank) == 0)
        context_.counters.replica_traffic_bytes += 2 * part_of(work, rank).size();
    }
  }

  ModelContext& context_;
  std::map<int, Slab> momenta_;  // By parameter.
};

}  // namespace

std::unique_ptr<UpdateRule> make_muon_rule(ModelState& model) {
  return std::make_unique<MuonRule>(model.context);
}

}  // namespace lockstep::internal
