#include "lockstep/fsdp/paging/fp8_gather.h"

#include <ATen/ops/stack.h>
#include <limits>

#include "lockstep/kernels/fp8_kernels.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {

Fp8Gather::Fp8Gather(const Layout& layout, const Flat& flat, c10::Device device)
    : weights_(c10::fmap(flat.parameters,
                         [&](int parameter) { return layout.parameters[parameter].range; })),
      largest_(allocate(std::ssize(weights_), at::kFloat, device)) {}

void Fp8Gather::run(Transport& group, const at::Tensor& whole, const at::Tensor& mine,
                    bool measures) const {
  const Range own{mine.numel() * group.rank(), mine.numel() * (group.rank() + 1)};
  const Range all{0, whole.numel()};
  if (measures) {
    largest_.copy_(at::stack(c10::fmap(weights_, [&](const Range& weight) {
      return kernels::largest_magnitude(weight.view(mine, own));
    })));
    // NCCL's maximum would drop a NaN.
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    group.all_reduce(Stream::kGather, largest_.nan_to_num_(kInfinity, kInfinity), ReduceOp::kMax);
  }
  // It belongs to this stream, which alone uses it.
  const at::Tensor codes = whole.new_empty({whole.numel()}, at::kByte);
  for (std::int64_t i = 0; i < std::ssize(weights_); ++i)
    kernels::encode_e4m3(weights_[i].within(own).view(codes, all), weights_[i].view(mine, own),
                         largest_[i]);
  group.all_gather(Stream::kGather, codes);
  for (std::int64_t i = 0; i < std::ssize(weights_); ++i)
    kernels::decode_e4m3(weights_[i].view(whole, all), weights_[i].view(codes, all), largest_[i]);
}

}  // namespace lockstep::internal
