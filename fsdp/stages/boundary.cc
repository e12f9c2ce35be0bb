#include "lockstep/fsdp/stages/boundary.h"

#include <ATen/ops/empty.h>
#include <string>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/cuts/moves.h"
#include "lockstep/fsdp/dispatch/cut_parameters.h"
#include "lockstep/fsdp/libtorch/links.h"

namespace lockstep::internal {
namespace {

struct Wrapping {
  std::int64_t is_context;
  Cut cut;
  std::int64_t size;
};

// Lists the innermost first.
at::Tensor unwrapped(const at::Tensor& tensor, std::vector<Wrapping>& wrappings) {
  if (!tensor.defined()) return tensor;
  if (stands_for_whole(tensor)) return unwrapped(as_cut_tensor(tensor), wrappings);
  const CutTensor* own = CutTensor::of(tensor);
  if (own == nullptr) return tensor;
  at::Tensor part = unwrapped(part_of(tensor), wrappings);
  if (own->cut)
    wrappings.push_back({own->axis->kind() == TeamAxis::Kind::kContext ? 1 : 0, *own->cut,
                         tensor.size(own->cut->dimension)});
  return part;
}

// It is sent while the layers go on, and they may write to what they have returned.
at::Tensor own_copy(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested())
    throw Error("a sparse, nested or quantized tensor cannot go from one stage to the next");
  return tensor.detach().clone(at::MemoryFormat::Contiguous);
}

}  // namespace

Departure::Departure(const std::vector<at::Tensor>& results, c10::Device device)
    : gradients_(std::make_shared<std::vector<at::Tensor>>()),
      root_(at::empty({}, device).zero_()) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::vector<Wrapping> wrappings;
    const at::Tensor part = unwrapped(results[i], wrappings);
    const bool has_gradient = part.defined() && is_recorded(part);
    message_.note += encode(has_gradient, wrappings);
    message_.tensors.push_back(own_copy(part));
    if (!has_gradient) continue;
    const at::Tensor term =
        linked(root_, part, [gradients = gradients_, i](const at::Tensor& /*one*/) {
          return std::move(gradients->at(i));
        });
    root_ = root_.requires_grad() ? root_.add(term) : term;
  }
}

at::Tensor Departure::root_for(std::vector<at::Tensor> gradients) const {
  *gradients_ = std::move(gradients);
  return root_;
}

Landing::Landing(const Neighbours::Message& message, const PagedModel& model) {
  WireReader reader(message.note);
  for (at::Tensor tensor : message.tensors) {
    at::Tensor& leaf = leaves_.emplace_back();
    if (reader.next<bool>()) {
      leaf = tensor.requires_grad_();
      tensor = linked(leaf, leaf, std::identity());
    }
    for (const auto& [is_context, cut, size] : reader.next<std::vector<Wrapping>>())
      tensor = wrap(tensor, is_context != 0 ? model.context_axis : model.tensor_axis, cut, size);
    tensors_.push_back(tensor);
  }
}

Neighbours::Message Landing::gradients() const {
  return {.tensors = c10::fmap(leaves_, [](const at::Tensor& leaf) {
            return leaf.defined() && leaf.grad().defined()
                       ? make_whole(leaf.grad()).to_dense().contiguous()
                       : at::Tensor();
          })};
}

}  // namespace lockstep::internal
