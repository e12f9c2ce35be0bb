#include "lockstep/fsdp/libtorch/links.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <memory>
#include <type_traits>
#include <utility>

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

class Link final : public autograd::Node {
 public:
  Link(autograd::edge_list inputs, Adjoint adjoint, std::uint64_t turn, bool is_released)
      : Node(turn, std::move(inputs)), adjoint_(std::move(adjoint)), is_released_(is_released) {}

  std::string name() const override { return "lockstep::Link"; }
  void release_variables() override {
    if (is_released_) adjoint_ = nullptr;
  }

 protected:
  // NOLINTNEXTLINE(cppcoreguidelines-rvalue-reference-param-not-moved)
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    TORCH_CHECK(adjoint_,
                "Trying to backward through the graph a second time, without retain_graph");
    autograd::variable_list results(num_outputs(),
                                    gradients[0].defined() ? adjoint_(gradients[0]) : at::Tensor());
    return results;
  }

 private:
  Adjoint adjoint_;
  bool is_released_;
};

// The kind of pointer depends on libtorch's version.
template <typename Pointer = decltype(autograd::Edge::function), typename Made = Link>
void make_link(const at::Tensor& result, autograd::edge_list inputs, Adjoint adjoint,
               std::uint64_t turn, bool is_released) {
  Pointer node;
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    node = std::make_shared<Made>(std::move(inputs), std::move(adjoint), turn, is_released);
  } else {
    node = c10::make_intrusive<Made>(std::move(inputs), std::move(adjoint), turn, is_released);
  }
  const std::uint32_t place = node->add_input_metadata(result);
  autograd::impl::set_gradient_edge(result, {std::move(node), place});
}

}  // namespace

void link(const at::Tensor& result, const at::Tensor& input, Adjoint adjoint) {
  make_link(result, {autograd::impl::gradient_edge(input)}, std::move(adjoint), take_turn(),
            /*is_released=*/false);
}

at::Tensor linked(const at::Tensor& values, const at::Tensor& input, Adjoint adjoint) {
  at::Tensor alias = values.tensor_data();
  if (is_recorded(input)) link(alias, input, std::move(adjoint));
  return alias;
}

std::uint64_t take_turn() { return at::sequence_number::get_and_increment(); }

at::Tensor with_late_input(const at::Tensor& result, const at::Tensor& input, Adjoint adjoint,
                           std::uint64_t turn) {
  at::Tensor alias = result.tensor_data();
  make_link(alias, {autograd::impl::gradient_edge(input)}, std::move(adjoint), turn,
            /*is_released=*/true);
  make_link(
      alias, {autograd::impl::gradient_edge(result), autograd::impl::gradient_edge(alias)},
      [](const at::Tensor& gradient) { return gradient; }, take_turn(), /*is_released=*/false);
  return alias;
}

const void* unwatched_node_of(const at::Tensor& tensor) {
  autograd::Node* node = tensor.grad_fn().get();
  return node == nullptr || !node->tensor_pre_hooks().empty() || tensor.retains_grad() ? nullptr
                                                                                       : node;
}

std::pair<const void*, std::uint32_t> origin_of(const at::Tensor& tensor) {
  if (!is_recorded(tensor)) return {};
  if (tensor.is_leaf()) return {tensor.unsafeGetTensorImpl(), 0};
  autograd::Edge edge = autograd::impl::gradient_edge(tensor);
  while (edge.function->name() == "ViewBackward0" && edge.function->tensor_pre_hooks().empty()) {
    edge = autograd::Edge(edge.function->next_edge(0));
  }
  return {edge.function.get(), edge.input_nr};
}

}  // namespace lockstep::internal
