// Scratch tensors here die before their kernels have run. That is safe, as libtorch's allocator
// gives their memory only to later work on the same stream.
#include "lockstep/kernels/grid_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <vector>

namespace lockstep::internal::kernels::grid {
namespace {

Array array_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.scalar_type() == at::kDouble) return {tensor.data_ptr(), Dtype::kDouble};
  if (tensor.scalar_type() == at::kFloat) return {tensor.data_ptr(), Dtype::kFloat};
  return {tensor.data_ptr(), tensor.scalar_type() == at::kHalf ? Dtype::kHalf : Dtype::kBFloat16};
}

Address address_of(const at::Tensor& tensor) {
  return tensor.defined() ? Address{tensor.const_data_ptr(), tensor.itemsize()} : Address{};
}

template <typename Slice>
void add_to(std::vector<Batch<Slice>>& batches, const Slice& slice) {
  if (batches.empty() || batches.back().size() == Batch<Slice>::kCapacity) batches.emplace_back();
  batches.back().add(slice);
}

template <typename T>
AdamWArguments<T>::Slice describe(const AdamWSlice& slice) {
  const at::Tensor& max = slice.max_exp_avg_sq;
  return {.param = slice.param.mutable_data_ptr<T>(),
          .grad = slice.grad.const_data_ptr<T>(),
          .exp_avg = slice.exp_avg.mutable_data_ptr<T>(),
          .exp_avg_sq = slice.exp_avg_sq.mutable_data_ptr<T>(),
          .max_exp_avg_sq = max.defined() ? max.mutable_data_ptr<T>() : nullptr,
          .low_precision = array_of(slice.low_precision),
          .step = slice.step.mutable_data_ptr<int64_t>(),
          .grad_scale = slice.grad_scale,
          .tiling =
              Tiling(slice.param.numel(), {address_of(slice.param), address_of(slice.grad),
                                           address_of(slice.exp_avg), address_of(slice.exp_avg_sq),
                                           address_of(max), address_of(slice.low_precision)})};
}

// Updates those of the slices that hold T.
template <typename T>
void adamw_on(const Launcher& launch, std::span<const AdamWSlice> slices,
              const AdamWSettings& settings, const double* factor) {
  std::vector<Batch<typename AdamWArguments<T>::Slice>> batches;
  for (const AdamWSlice& slice : slices) {
    if (slice.param.scalar_type() == c10::CppTypeToScalarType<T>::value) {
      add_to(batches, describe<T>(slice));
    }
  }
  for (const auto& batch : batches) {
    const at::Tensor updates = at::empty({batch.size() * int64_t{sizeof(AdamWUpdate<T>)}},
                                         slices.front().param.options().dtype(at::kByte));
    const AdamWArguments<T> arguments{batch, factor,
                                      static_cast<AdamWUpdate<T>*>(updates.data_ptr())};
    launch(CountSteps<T>{
        arguments,
        {settings.lr, settings.beta1, settings.beta2, settings.eps, settings.weight_decay}});
    launch(AdamW<T>{arguments});
  }
}

void scale_into(const Launcher& launch, const at::Tensor& out, const at::Tensor& in, double scale,
                bool accumulate) {
  if (out.numel() == 0) return;
  launch(Scale{array_of(out), array_of(in), scale, accumulate,
               Tiling(out.numel(), {address_of(out), address_of(in)})});
}

void add_scan(std::vector<Batch<Scan::Slice>>& batches, const at::Tensor& values, double scale) {
  if (values.numel() == 0) return;
  add_to(batches, {array_of(values), scale, Tiling(values.numel(), {address_of(values)})});
}

}  // namespace

void adamw(const Launcher& launch, std::span<const AdamWSlice> slices,
           const AdamWSettings& settings, const at::Tensor& factor) {
  const double* value = factor.defined() ? factor.const_data_ptr<double>() : nullptr;
  adamw_on<float>(launch, slices, settings, value);
  adamw_on<double>(launch, slices, settings, value);
}

void cast(const Launcher& launch, const at::Tensor& out, const at::Tensor& in, double scale) {
  scale_into(launch, out, in, scale, /*accumulate=*/false);
}

void accumulate(const Launcher& launch, const at::Tensor& out, const at::Tensor& in, double scale) {
  scale_into(launch, out, in, scale, /*accumulate=*/true);
}

at::Tensor squared_norm(const Launcher& launch, std::span<const ScaledTensor> tensors,
                        c10::Device device) {
  std::vector<Batch<Scan::Slice>> batches;
  for (const ScaledTensor& tensor : tensors) add_scan(batches, tensor.values, tensor.scale);
  int64_t blocks = 0;
  for (const auto& batch : batches) blocks += batch.blocks();

  const auto doubles = at::TensorOptions(device).dtype(at::kDouble);
  const at::Tensor sums = at::empty({blocks}, doubles);
  auto* next = sums.mutable_data_ptr<double>();
  for (const auto& batch : batches) {
    launch(SumSquares{{batch}, next});
    next += batch.blocks();
  }
  at::Tensor total = at::empty({}, doubles);
  launch(SumAll{sums.const_data_ptr<double>(), blocks, total.mutable_data_ptr<double>()});
  return total;
}

at::Tensor any_non_finite(const Launcher& launch, std::span<const at::Tensor> tensors,
                          c10::Device device) {
  std::vector<Batch<Scan::Slice>> batches;
  for (const at::Tensor& tensor : tensors) add_scan(batches, tensor, 1);
  at::Tensor found = at::zeros({}, at::TensorOptions(device).dtype(at::kBool));
  for (const auto& batch : batches) launch(FindNonFinite{{batch}, found.mutable_data_ptr<bool>()});
  return found;
}

}  // namespace lockstep::internal::kernels::grid
