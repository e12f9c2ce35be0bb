#include "lockstep/fsdp/cuts/cut_tensor.h"

#include <c10/util/DimVector.h>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/cuts/moves.h"
#include "lockstep/fsdp/libtorch/links.h"

namespace lockstep::internal {
namespace {

// They decide, as the whole tensor's would, whether contiguous() and reshape() copy.
c10::DimVector whole_strides(const at::Tensor& part, std::int64_t dimension, std::int64_t size) {
  c10::DimVector strides(part.strides());
  const std::int64_t own = std::max<std::int64_t>(part.size(dimension), 1);
  const std::int64_t span = own * strides[dimension];
  for (std::int64_t i = 0; span > 0 && i < part.dim(); ++i) {
    if (i == dimension) continue;
    if (strides[i] >= span) {
      strides[i] = (strides[i] + own - 1) / own * size;
    } else if (own == 1) {  // Its stride may then be anything.
      strides[dimension] = std::max(strides[dimension], strides[i] * part.size(i));
    }
  }
  return strides;
}

}  // namespace

CutTensor::CutTensor(at::Tensor values, AxisRef team_axis, std::optional<Cut> how,
                     std::int64_t size)
    : TensorImpl(
          c10::DispatchKeySet({kPagingKey, c10::computeDispatchKey(values.scalar_type(),
                                                                   at::kStrided, values.device())}),
          values.dtype(), values.device()),
      part(std::move(values)),
      axis(std::move(team_axis)),
      cut(how) {
  release_storage_and_set_meta_custom_data_ptr_error_msg_(
      "This tensor is cut over a team. To read its memory, use lockstep::whole.");
  c10::DimVector sizes(part.sizes());
  if (cut) sizes[cut->dimension] = size;
  if (part.is_contiguous()) {
    set_sizes_contiguous(sizes);
  } else {
    set_sizes_and_strides(
        sizes, cut ? whole_strides(part, cut->dimension, size) : c10::DimVector(part.strides()));
  }
  if (!is_inference() && !part.is_inference())
    set_version_counter(part.unsafeGetTensorImpl()->version_counter());
}

CutTensor* CutTensor::on(const TeamAxis& team_axis, const at::Tensor& tensor) {
  CutTensor* found = of(tensor);
  if (found == nullptr || found->axis.get() == &team_axis) return found;
  if (found->axis->kind() != team_axis.kind()) return nullptr;
  if (found->axis->ranks() == team_axis.ranks()) return found;
  throw Error(
      "an operator was given tensors that are cut over different teams. Use one mesh for both "
      "models, or pass one tensor through lockstep::whole");
}

void CutTensor::become(const CutTensor& other) {
  set_sizes_and_strides(other.sizes(), other.strides());
  part = other.part;
  cut = other.cut;
  mirror = other.mirror;
  tokens = other.tokens;
}

void CutTensor::release_resources() {
  TensorImpl::release_resources();
  part.reset();
  mirror.reset();
  aliases.reset();
}

c10::intrusive_ptr<c10::TensorImpl> CutTensor::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allows_changes) const {
  auto copy = c10::make_intrusive<CutTensor>(
      at::Tensor(part.unsafeGetTensorImpl()->shallow_copy_and_detach(version, allows_changes)),
      axis, cut, cut ? size(cut->dimension) : 0);
  copy->aliases = aliases;
  copy->mirror = mirror;
  copy->tokens = tokens;
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> CutTensor::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool allows_changes) const {
  const c10::VariableVersion taken = std::move(version);
  return shallow_copy_and_detach(taken, allows_changes);
}

at::Tensor wrap(const at::Tensor& part, const AxisRef& axis, const std::optional<Cut>& cut,
                std::int64_t size) {
  at::Tensor tensor = at::detail::make_tensor<CutTensor>(part, axis, cut, size);
  follow_part(tensor);
  return tensor;
}

// Operators go straight to the part. The tensor's own node is for whatever does not dispatch: an
// autograd::Function, or a call of backward.
void follow_part(const at::Tensor& tensor) {
  CutTensor& own = *CutTensor::of(tensor);
  if (!is_recorded(own.part)) return;
  link(tensor, own.part, [axis = own.axis, cut = own.cut](const at::Tensor& gradient) {
    return cut ? part_under(gradient, axis, *cut) : whole_along(gradient, *axis);
  });
  own.node = tensor.grad_fn().get();
}

at::Tensor part_of(const at::Tensor& tensor) {
  CutTensor& own = *CutTensor::of(tensor);
  if (!is_recorded(tensor)) return own.part;
  const void* node = unwatched_node_of(tensor);
  if (node != nullptr && node == own.node) return own.part;
  at::Tensor part = linked(
      own.part, tensor,
      [axis = own.axis, cut = own.cut, size = own.cut ? tensor.size(own.cut->dimension) : 0](
          const at::Tensor& gradient) { return cut ? wrap(gradient, axis, cut, size) : gradient; });
  // A leaf would then keep itself alive.
  if (node != nullptr) {
    own.part = part;
    own.node = node;
  }
  return part;
}

}  // namespace lockstep::internal
