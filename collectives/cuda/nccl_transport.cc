#include "lockstep/collectives/cuda/nccl_transport.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "lockstep/collectives/cuda/watchdog.h"

namespace lockstep::internal {
namespace {

// The most that a reduction by gathering holds at once.
constexpr std::int64_t kScratchBytes = 16 << 20;

at::Tensor view_as(const at::Tensor& tensor, at::ScalarType dtype) {
  // A single element is contiguous whatever its stride, but view() insists on 1.
  return tensor.as_strided({tensor.numel()}, {1}).view(dtype);
}

struct NativeReduction {
  at::ScalarType dtype;
  ReduceOp op;
};

// How NCCL itself can do a reduction, with the same result as combine().
std::optional<NativeReduction> as_native(at::ScalarType dtype, ReduceOp op) {
  const bool arithmetic = op == ReduceOp::kSum || op == ReduceOp::kProduct;
  switch (dtype) {
    case at::kBool:
      if (op == ReduceOp::kSum || op == ReduceOp::kMax || op == ReduceOp::kBitOr) {
        return {{at::kByte, ReduceOp::kMax}};
      }
      if (op == ReduceOp::kProduct || op == ReduceOp::kMin || op == ReduceOp::kBitAnd) {
        return {{at::kByte, ReduceOp::kMin}};
      }
      break;
    case at::kByte:
    case at::kChar:
    case at::kInt:
    case at::kLong:
      if (arithmetic || op == ReduceOp::kMin || op == ReduceOp::kMax) return {{dtype, op}};
      break;
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
    case at::kDouble:
      // NCCL's minimum and maximum drop NaNs, which would hide a diverged rank.
      if (arithmetic) return {{dtype, op}};
      break;
    case at::kComplexFloat:
    case at::kComplexDouble:
      if (op == ReduceOp::kSum) return {{c10::toRealValueType(dtype), op}};
      break;
    default:
      break;
  }
  return std::nullopt;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(std::shared_ptr<Communicator> communicator, int rank, int size,
                std::chrono::milliseconds timeout, Monitor& monitor)
      : Transport(rank, size), watchdog_(std::move(communicator), timeout, monitor) {}

  void all_gather(Stream /*stream*/, const at::Tensor& whole) override {
    if (whole.numel() == 0) return;
    const at::Tensor bytes = view_as(whole, at::kByte);
    watchdog_.run("all-gather", bytes,
                  [&](Communicator& nccl) { nccl.all_gather(bytes, part(bytes, rank())); });
  }

  void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) override {
    if (whole.numel() == 0) return;
    const auto native = as_native(whole.scalar_type(), op);
    if (!native) return reduce_by_gathering(stream, whole, op);
    const at::Tensor values = view_as(whole, native->dtype);
    watchdog_.run("reduce-scatter", values, [&](Communicator& nccl) {
      nccl.reduce_scatter(part(values, rank()), values, native->op);
    });
  }

  void all_reduce(Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    if (tensor.numel() == 0) return;
    const auto native = as_native(tensor.scalar_type(), op);
    if (!native) return reduce_by_gathering(stream, tensor, op);
    const at::Tensor values = view_as(tensor, native->dtype);
    watchdog_.run("all-reduce", values,
                  [&](Communicator& nccl) { nccl.all_reduce(values, native->op); });
  }

  void broadcast(Stream /*stream*/, const at::Tensor& tensor, int root) override {
    if (tensor.numel() == 0) return;
    const at::Tensor bytes = view_as(tensor, at::kByte);
    watchdog_.run("broadcast", bytes, [&](Communicator& nccl) { nccl.broadcast(bytes, root); });
  }

  void all_to_all(Stream /*stream*/, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    watchdog_.run("all-to-all", std::ranges::max(incoming, {}, &at::Tensor::numel),
                  [&](Communicator& nccl) { nccl.all_to_all(incoming, outgoing); });
  }

  bool pairs_take_memory() const override { return true; }
  bool runs_on_device() const override { return true; }

  void abort() override { watchdog_.abort(); }

 private:
  // Every rank combines all ranks' values in the same order. The scratch tensor belongs to the
  // current stream, which alone uses it.
  void reduce_by_gathering(Stream stream, const at::Tensor& tensor, ReduceOp op) {
    const std::int64_t most = kScratchBytes / size() / tensor.element_size();
    for (const at::Tensor& piece : tensor.split(std::max<std::int64_t>(1, most))) {
      const at::Tensor rows = at::empty({size(), piece.numel()}, piece.options());
      rows[rank()].copy_(piece);
      all_gather(stream, rows.view({-1}));
      for (int left = size(); left > 1; left -= left / 2) {
        combine(rows.slice(0, 0, left / 2), rows.slice(0, left - left / 2, left), op);
      }
      piece.copy_(rows[0]);
    }
  }

  Watchdog watchdog_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(std::shared_ptr<Communicator> communicator, int rank,
                                               int size, std::chrono::milliseconds timeout,
                                               Monitor& monitor) {
  return std::make_unique<NcclTransport>(std::move(communicator), rank, size, timeout, monitor);
}

}  // namespace lockstep::internal
