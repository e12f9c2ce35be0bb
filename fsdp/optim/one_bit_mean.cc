#include "lockstep/fsdp/optim/one_bit_mean.h"

#include <ATen/ops/add.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <algorithm>
#include <vector>

namespace lockstep::internal {
namespace {

// So many elements share a magnitude, in bf16.
constexpr std::int64_t kBlock = 128;
constexpr std::int64_t kSignBytes = kBlock / 8;

// From [..., blocks, kBlock] to bytes: the signs, and then the magnitude. `sizes` says how many of
// each block's elements are no padding. The padding is zeros.
at::Tensor compress(const at::Tensor& blocks, const at::Tensor& sizes) {
  const at::Tensor magnitudes =
      blocks.abs().sum(-1, /*keepdim=*/true).div_(sizes).to(at::kBFloat16);
  // The product moves eight bools' lowest bits to its highest byte.
  const at::Tensor signs =
      blocks.ge(0).view(at::kLong).mul_(0x0102040810204080).bitwise_right_shift_(56).to(at::kByte);
  return at::cat({signs, magnitudes.view(at::kByte)}, -1);
}

// The reverse. `signs_by_byte` is [256, 8], of 1 and -1.
at::Tensor expand(const at::Tensor& bytes, const at::Tensor& signs_by_byte) {
  const at::Tensor magnitudes =
      bytes.slice(-1, kSignBytes).clone(at::MemoryFormat::Contiguous).view(at::kBFloat16);
  const at::Tensor signs =
      signs_by_byte.index_select(0, bytes.slice(-1, 0, kSignBytes).to(at::kInt).flatten());
  return signs.view({bytes.size(0), bytes.size(1), kBlock})
      .mul_(magnitudes.to(signs.scalar_type()));
}

// One operand, in a row of blocks for each replica.
class Chunks {
 public:
  Chunks(const OneBitOperand& operand, int replicas, int own, const at::Tensor& signs_by_byte)
      : operand_(operand),
        replicas_(replicas),
        own_(own),
        signs_by_byte_(signs_by_byte.to(operand.values.scalar_type())) {
    const std::int64_t count = operand.values.numel();
    const std::int64_t blocks = (count + (replicas * kBlock) - 1) / (replicas * kBlock);
    left_ = operand.values.new_empty({replicas, blocks, kBlock});
    at::Tensor real = left_.view(-1).slice(0, 0, count);
    at::add_out(real, operand.values, operand.residual);
    zero_padding();
    sizes_ = at::arange(count, count - left_.numel(), -kBlock, left_.options().dtype(at::kLong))
                 .clamp_(1, kBlock)
                 .view({replicas, blocks, 1});
  }

  std::int64_t blocks() const { return left_.size(1); }

  // A row for each replica. This one's is of no use, as its own values need no compression.
  at::Tensor to_replicas() const {
    at::Tensor bytes = compress(left_, sizes_);
    bytes[own_].zero_();
    left_.sub_(expand(bytes, signs_by_byte_));
    return bytes;
  }

  // From what each replica has sent, to one row for all.
  at::Tensor average(const at::Tensor& bytes) const {
    const at::Tensor mean = left_.slice(0, own_, own_ + 1);
    mean.add_(expand(bytes, signs_by_byte_).sum(0)).div_(replicas_);
    zero_padding();
    at::Tensor result = compress(mean, sizes_.slice(0, own_, own_ + 1));
    // The next mean will divide it again.
    mean.sub_(expand(result, signs_by_byte_)).mul_(replicas_);
    return result;
  }

  void finish(const at::Tensor& bytes) const {
    const std::int64_t count = operand_.values.numel();
    operand_.values.copy_(expand(bytes, signs_by_byte_).view(-1).slice(0, 0, count));
    operand_.residual.copy_(left_.view(-1).slice(0, 0, count));
  }

 private:
  void zero_padding() const { left_.view(-1).slice(0, operand_.values.numel()).zero_(); }

  OneBitOperand operand_;
  int replicas_;
  int own_;
  at::Tensor signs_by_byte_;
  at::Tensor left_;  // What has yet to reach the mean.
  at::Tensor sizes_;
};

}  // namespace

void one_bit_mean(ModelContext& context, std::span<const OneBitOperand> operands) {
  if (operands.empty()) return;
  Runtime& runtime = context.runtime;
  Transport& group = context.replica_group;
  const at::TensorOptions integers = at::dtype(at::kInt).device(runtime.device());
  const at::Tensor signs_by_byte = at::arange(256, integers)
                                       .unsqueeze(1)
                                       .bitwise_right_shift(at::arange(8, integers))
                                       .bitwise_and_(1)
                                       .mul_(2)
                                       .sub_(1);
  std::vector<Chunks> all;
  for (const OneBitOperand& operand : operands)
    all.emplace_back(operand, group.size(), group.rank(), signs_by_byte);
  const std::vector<std::int64_t> blocks =
      c10::fmap(all, [](const Chunks& each) { return each.blocks(); });

  const at::Tensor sent =
      at::cat(c10::fmap(all, [](const Chunks& each) { return each.to_replicas(); }), 1);
  const at::Tensor rows = at::empty_like(sent);
  runtime.communicate(
      "signs", {sent, rows},
      [&group, incoming = rows.flatten(1).unbind(), outgoing = sent.flatten(1).unbind()](
          Stream stream) { group.all_to_all(stream, incoming, outgoing); });
  const std::vector<at::Tensor> by_operand = rows.split_with_sizes(blocks, 1);
  for (std::size_t i = 0; i < all.size(); ++i)
    by_operand[i].slice(0, group.rank(), group.rank() + 1).copy_(all[i].average(by_operand[i]));
  runtime.communicate("signs", rows, [&group, whole = rows.view(-1)](Stream stream) {
    group.all_gather(stream, whole);
  });
  for (std::size_t i = 0; i < all.size(); ++i) all[i].finish(by_operand[i]);
  context.count_replica_traffic(rows.numel());
}

}  // namespace lockstep::internal
