// CUDA's flash attention on sequences of varying length, with its demands, by the textbook.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <limits>
#include <string_view>
#include <vector>

#include "lockstep/tests/stand_in/gpu.h"
#include "lockstep/tests/stand_in/tensors.h"

namespace lockstep::stand_in {
namespace {

constexpr std::string_view kUser = "flash attention";

// One launch. Its arguments are found by name, as releases of libtorch add to them.
class Flash {
 public:
  Flash(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : schema_(op.schema()),
        arguments_(torch::jit::pop(stack, schema_.arguments().size())),
        guard_(given("query").toTensor().device()) {
    gpu_->launch();
    for (const char* name : {"query", "key", "value"}) {
      const at::Tensor& tensor = given(name).toTensor();
      TORCH_CHECK(at::isReducedFloatingType(tensor.scalar_type()) && tensor.dim() == 3 &&
                      tensor.stride(2) == 1 && tensor.size(2) % 8 == 0 && tensor.size(2) <= 256,
                  "flash attention cannot take this ", name);
    }
    const at::Tensor& starts = given("cum_seq_q").toTensor();
    TORCH_CHECK(starts.is_cuda() && starts.dtype() == at::kInt,
                "cu_seqlens_q must be int32, on CUDA");
    TORCH_CHECK(given("is_causal").toBool(), "the stand-in GPU lacks this kind of flash attention");
  }

  const c10::IValue& given(const char* name) const {
    return arguments_[schema_.argumentIndexWithName(name).value()];
  }
  double scale() const { return given("scale").toDouble(); }

  // [query heads, tokens, size], in double.
  at::Tensor read(const char* name) const {
    const at::Tensor heads =
        use(given(name).toTensor(), /*writes=*/false, kUser).to(at::kDouble).transpose(0, 1);
    return heads.repeat_interleave(given("query").toTensor().size(1) / heads.size(0), 0);
  }
  at::Tensor write_like(const char* name, const at::Tensor& heads) const {
    const at::Tensor& like = given(name).toTensor();
    return result_on_device(
        heads.unflatten(0, {like.size(1), -1}).sum(1).transpose(0, 1).to(like.dtype()).contiguous(),
        kUser);
  }

  at::Tensor weights() const {
    const at::Tensor starts =
        use(given("cum_seq_q").toTensor(), /*writes=*/false, kUser).to(at::kLong);
    TORCH_CHECK(starts.diff().max().item<std::int64_t>() <= given("max_q").toInt(),
                "a sequence is longer than max_q");
    const at::Tensor tokens = at::arange(starts[-1].item(), at::kLong);
    const at::Tensor sequence = at::bucketize(tokens, starts, /*out_int32=*/false, /*right=*/true);
    const at::Tensor behind = tokens.unsqueeze(1).sub(tokens);
    at::Tensor is_hidden = sequence.unsqueeze(1).ne(sequence).logical_or(behind.lt(0));
    if (const c10::IValue& left = given("window_size_left"); !left.isNone())
      is_hidden.logical_or_(behind.gt(left.toInt()));
    return read("query")
        .bmm(read("key").mT())
        .mul(scale())
        .masked_fill(is_hidden, -std::numeric_limits<double>::infinity())
        .softmax(-1);
  }

  at::Tensor dropped(const at::Tensor& weights, const at::Tensor& seed) const {
    const double kept = 1 - given("dropout_p").toDouble();
    return at::empty_like(weights)
        .bernoulli_(kept, at::detail::createCPUGenerator(seed.item<std::int64_t>()))
        .mul(weights)
        .div(kept);
  }

 private:
  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> arguments_;
  c10::DeviceGuard guard_;
  Gpu::Handle gpu_ = Gpu::get();
};

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Flash flash(op, *stack);
  at::Tensor seed = at::empty({}, at::kLong).zero_();
  if (flash.given("dropout_p").toDouble() > 0) seed.random_(device_generator());
  const auto unused = [] { return result_on_device(at::empty({0}), kUser); };
  torch::jit::push(
      *stack,
      flash.write_like("query", flash.dropped(flash.weights(), seed).bmm(flash.read("value"))),
      unused(), result_on_device(seed, kUser), unused(), unused());
}

void backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Flash flash(op, *stack);
  const at::Tensor seed = use(flash.given("rng_state").toTensor(), /*writes=*/false, kUser);
  const at::Tensor weights = flash.weights();
  const at::Tensor to_out = flash.read("grad_out");
  const at::Tensor to_weights = flash.dropped(to_out.bmm(flash.read("value").mT()), seed);
  const at::Tensor to_scores = to_weights.sub(to_weights.mul(weights).sum(-1, /*keepdim=*/true))
                                   .mul(weights)
                                   .mul(flash.scale());
  torch::jit::push(*stack, flash.write_like("query", to_scores.bmm(flash.read("key"))),
                   flash.write_like("key", to_scores.mT().bmm(flash.read("query"))),
                   flash.write_like("value", flash.dropped(weights, seed).mT().bmm(to_out)));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<&forward>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<&backward>());
}

}  // namespace lockstep::stand_in
