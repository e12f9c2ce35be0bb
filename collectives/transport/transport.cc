#include "lockstep/collectives/transport/transport.h"

#include "lockstep/collectives/error.h"

namespace lockstep::internal {

void Transport::all_gather_from(Stream stream, const at::Tensor& whole, const at::Tensor& mine) {
  part(whole, rank()).copy_(mine);
  all_gather(stream, whole);
}

void Transport::sum_fragments(Stream /*stream*/, std::span<const Fragment> /*fragments*/,
                              const at::Tensor& /*into*/, bool /*adds*/) {
  throw Error("this transport needs its operands in one piece");
}

void combine(const at::Tensor& into, const at::Tensor& other, ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      into.add_(other);
      return;
    case ReduceOp::kProduct:
      into.mul_(other);
      return;
    case ReduceOp::kMin:
      into.copy_(into.minimum(other));
      return;
    case ReduceOp::kMax:
      into.copy_(into.maximum(other));
      return;
    case ReduceOp::kBitAnd:
      into.bitwise_and_(other);
      return;
    case ReduceOp::kBitOr:
      into.bitwise_or_(other);
      return;
    case ReduceOp::kBitXor:
      into.bitwise_xor_(other);
      return;
    case ReduceOp::kMean:
      break;
  }
  throw Error("a transport cannot average");
}

}  // namespace lockstep::internal
