// As much of sparse tensors as an embedding's sparse gradient needs.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace lockstep::stand_in {
namespace {

// The CPU's kernels that only put indices and values together, or take them apart, suit any device.
void rearrange(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

at::Tensor& add_rows(at::Tensor& dense, const at::Tensor& sparse, const at::Scalar& factor) {
  TORCH_CHECK(!dense.is_sparse() && sparse.sparse_dim() == 1,
              "the stand-in GPU adds only sparse rows, and only to a dense tensor");
  return dense.index_add_(0, sparse._indices()[0], sparse._values().to(dense.dtype()), factor);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  for (const char* name :
       {"_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values", "_nnz", "sparse_dim",
        "dense_dim", "is_coalesced", "_coalesced_", "clone"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&rearrange>());
  }
  library.impl("add_.Tensor", TORCH_FN(add_rows));
}

}  // namespace lockstep::stand_in
