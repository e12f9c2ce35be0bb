#include "lockstep/fsdp/libtorch/checksum.h"

#include <ATen/ops/empty.h>

#include "absl/crc/crc32c.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"

namespace lockstep::internal {

std::uint32_t checksum_of(const at::Tensor& tensor) {
  const bool is_plain = tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() &&
                        !tensor.is_neg() && !is_paged(tensor);
  const at::Tensor values =
      is_plain ? tensor : at::empty(tensor.sizes(), at::dtype(tensor.dtype())).copy_(tensor);
  const absl::crc32c_t of_shape =
      absl::ComputeCrc32c(encode(tensor.sizes().vec(), tensor.scalar_type()));
  return static_cast<std::uint32_t>(absl::ExtendCrc32c(
      of_shape, {static_cast<const char*>(values.const_data_ptr()), values.nbytes()}));
}

}  // namespace lockstep::internal
