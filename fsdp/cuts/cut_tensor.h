// A tensor that has a whole shape, and holds this rank's part. Operators on it come to the
// fallback, above autograd, which therefore records what happens to the parts.

#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <memory>
#include <optional>

#include "lockstep/fsdp/cuts/cut.h"
#include "lockstep/fsdp/cuts/team_axis.h"
#include "lockstep/fsdp/libtorch/unobserved.h"

namespace lockstep::internal {

struct Aliases;
struct Mirror;

class CutTensor final : public c10::TensorImpl {
 public:
  // `size` is that of the whole dimension.
  CutTensor(at::Tensor values, AxisRef team_axis, std::optional<Cut> how, std::int64_t size);

  // Null for any other tensor.
  static CutTensor* of(const at::Tensor& tensor) {
    return tensor.key_set().has(kPagingKey) && !tensor.has_storage()
               ? static_cast<CutTensor*>(tensor.unsafeGetTensorImpl())
               : nullptr;
  }
  // Null unless it is cut along this axis. Throws if that is of other ranks.
  static CutTensor* on(const TeamAxis& team_axis, const at::Tensor& tensor);

  // Takes another's place, as after an operator such as unsqueeze_.
  void become(const CutTensor& other);
  // Whether some member has a single index of the cut dimension. A part's strides then do not tell
  // what the whole's would be.
  bool is_thin() const { return cut && size(cut->dimension) < 2 * std::int64_t{axis->members()}; }

  // Its aliases refer to it weakly, which puts off the destructor.
  void release_resources() override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allows_changes) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allows_changes) const override;

  at::Tensor part;
  AxisRef axis;
  // Without one, it is a view that needed its whole base: `part` is all of it, and lies in
  // `mirror`.
  std::optional<Cut> cut;
  std::shared_ptr<Aliases> aliases;  // Null until it has a view, or is one.
  std::shared_ptr<Mirror> mirror;
  // Where its tokens are, if it is a matrix whose rows were several dimensions.
  std::optional<Cut> tokens;
  // While the tensor's gradient goes to this node, `part` has the same history.
  const void* node = nullptr;
};

// These two are differentiable, and each other's adjoints.
at::Tensor wrap(const at::Tensor& part, const AxisRef& axis, const std::optional<Cut>& cut,
                std::int64_t size);
at::Tensor part_of(const at::Tensor& tensor);

// After its part has got another history, as by a write, gives the tensor that too.
void follow_part(const at::Tensor& tensor);

}  // namespace lockstep::internal
