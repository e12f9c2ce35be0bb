#include "lockstep/fsdp/optim/wrapped.h"

#include <c10/util/Type.h>
#include <utility>

#include <torch/optim/adagrad.h>
#include <algorithm>
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/optim/own_options.h"
#include "lockstep/fsdp/optim/stock_state.h"

namespace lockstep::internal {

std::string name_of(const WrappedType& type) { return c10::demangle(type.type->name()); }

bool saves_itself(const WrappedType& type) {
  const std::type_info* saver = type.saver.type;
  return saver == nullptr || (*saver != typeid(torch::optim::Optimizer) && !is_stock(*saver));
}

void require_savable(const WrappedType& type) {
  if (saves_itself(type) || !type.saver.misses_members) return;
  throw Error(absl::StrCat(name_of(type),
                           " has members of its own, which a checkpoint would lack. Override its "
                           "save and load, with empty ones if it keeps nothing from step to step"));
}

void Wrapped::add_group(const WrappedType::Group& group) const {
  type_->add_group(*optimizer_, group);
  // Adagrad makes state only in its constructor.
  if (*type_->type != typeid(torch::optim::Adagrad)) return;
  for (const at::Tensor& parameter : group.params()) put_state(*optimizer_, parameter, {});
}

void Wrapped::set_options(std::size_t group, const torch::optim::OptimizerOptions& options) const {
  optimizer_->param_groups().at(group).set_options(options.clone());
}

void Wrapped::step(bool had_closure) const {
  const std::vector<std::string> options = options_memory();
  bool called = false;
  std::vector<at::Tensor> before;
  if (had_closure && !is_stock(*type_->type)) {
    for (const at::Tensor& parameter : parameters()) before.push_back(parameter.clone());
  }
  // The closure has run already, on the ranks that have data.
  const auto closure = [&] {
    const auto is_unchanged = [](const at::Tensor& a, const at::Tensor& b) {
      return a.allclose(b, /*rtol=*/0, /*atol=*/0, /*equal_nan=*/true);
    };
    if (!std::exchange(called, true) &&
        (before.empty() || std::ranges::equal(before, parameters(), is_unchanged)))
      return at::Tensor();
    throw Error(absl::StrCat(name_of(*type_),
                             " evaluates its closure again, or at other weights, which a sharded "
                             "step cannot. Make those evaluations in the training loop"));
  };
  optimizer_->step(had_closure ? closure : torch::optim::Optimizer::LossClosure());
  optimizer_->zero_grad();
  if (options_memory() == options) return;
  throw Error(absl::StrCat(name_of(*type_),
                           " changes its groups' options in step(), which the other ranks cannot "
                           "follow. Keep such values in members, or use Optimizer::set_schedule"));
}

std::vector<std::string> Wrapped::options_memory() const {
  std::vector<std::string> all;
  for (const WrappedType::Group& group : optimizer_->param_groups())
    all.push_back(memory_of(group.options(), type_->options));
  return all;
}

std::vector<at::Tensor> Wrapped::parameters() const {
  std::vector<at::Tensor> all;
  for (const WrappedType::Group& group : optimizer_->param_groups())
    all.insert(all.end(), group.params().begin(), group.params().end());
  return all;
}

}  // namespace lockstep::internal
