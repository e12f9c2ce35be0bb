// Scratch tensors here die before their kernels have run. That is safe, as libtorch's allocator
// gives their memory only to later work on the same stream.
#include "lockstep/kernels/grid_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <vector>

#include "lockstep/kernels/tensor_arrays.h"

namespace lockstep::internal::kernels::grid {
namespace {

template <typename Slice>
void add_to(std::vector<Batch<Slice>>& batches, const Slice& slice) {
  if (batches.empty() || batches.back().size() == Batch<Slice>::kCapacity) batches.emplace_back();
  batches.back().add(slice);
}

template <typename T>
AdamWArguments<T>::Slice describe(const AdamWSlice& slice) {
  const Array param = writing(slice.param);
  const ConstArray grad = reading(slice.grad);
  const Array exp_avg = writing(slice.exp_avg);
  const Array exp_avg_sq = writing(slice.exp_avg_sq);
  const Array max = writing(slice.max_exp_avg_sq);
  const Array low_precision = writing(slice.low_precision);
  return {.param = param.as<T>(),
          .grad = grad.as<T>(),
          .exp_avg = exp_avg.as<T>(),
          .exp_avg_sq = exp_avg_sq.as<T>(),
          .max_exp_avg_sq = max.as<T>(),
          .low_precision = low_precision,
          .step = writing(slice.step).as<int64_t>(),
          .grad_scale = slice.grad_scale,
          .tiling = Tiling(slice.param.numel(),
                           {address_of(param), address_of(grad), address_of(exp_avg),
                            address_of(exp_avg_sq), address_of(max), address_of(low_precision)})};
}

// Updates those of the slices that hold T.
template <typename T>
void adamw_on(std::span<const AdamWSlice> slices, const AdamWSettings& settings,
              const double* factor) {
  std::vector<Batch<typename AdamWArguments<T>::Slice>> batches;
  for (const AdamWSlice& slice : slices) {
    if (slice.param.scalar_type() == c10::CppTypeToScalarType<T>::value) {
      add_to(batches, describe<T>(slice));
    }
  }
  for (const auto& batch : batches) {
    const at::Tensor updates = at::empty({batch.size() * int64_t{sizeof(AdamWUpdate<T>)}},
                                         slices.front().param.options().dtype(at::kByte));
    const AdamWArguments<T> arguments{batch, factor, writing(updates).as<AdamWUpdate<T>>()};
    launch(updates.device(), CountSteps<T>{arguments,
                                           {settings.lr, settings.beta1, settings.beta2,
                                            settings.eps, settings.weight_decay}});
    launch(updates.device(), AdamW<T>{arguments});
  }
}

void add_scan(std::vector<Batch<Scan::Slice>>& batches, const at::Tensor& tensor, double scale) {
  if (tensor.numel() == 0) return;
  const ConstArray values = reading(tensor);
  add_to(batches, {values, scale, Tiling(tensor.numel(), {address_of(values)})});
}

}  // namespace

void adamw(std::span<const AdamWSlice> slices, const AdamWSettings& settings,
           const at::Tensor& factor) {
  const double* value = reading(factor).as<double>();
  adamw_on<float>(slices, settings, value);
  adamw_on<double>(slices, settings, value);
}

void assign(std::span<const Assignment> assignments) {
  std::vector<Batch<Assign::Slice>> batches;
  for (const Assignment& each : assignments) {
    if (each.out.numel() == 0) continue;
    const ConstArray in = reading(each.in);
    const Array out = writing(each.out);
    add_to(batches, {out, in, each.scale, each.adds,
                     Tiling(each.out.numel(), {address_of(out), address_of(in)})});
  }
  for (const auto& batch : batches) launch(assignments.front().out.device(), Assign{batch});
}

at::Tensor squared_norm(std::span<const ScaledTensor> tensors, c10::Device device) {
  std::vector<Batch<Scan::Slice>> batches;
  for (const ScaledTensor& tensor : tensors) add_scan(batches, tensor.values, tensor.scale);
  int64_t blocks = 0;
  for (const auto& batch : batches) blocks += batch.blocks();

  const auto doubles = at::TensorOptions(device).dtype(at::kDouble);
  const at::Tensor sums = at::empty({blocks}, doubles);
  auto* next = writing(sums).as<double>();
  for (const auto& batch : batches) {
    launch(device, SumSquares{{batch}, next});
    next += batch.blocks();
  }
  at::Tensor total = at::empty({}, doubles);
  launch(device, SumAll{reading(sums).as<double>(), blocks, writing(total).as<double>()});
  return total;
}

at::Tensor any_non_finite(std::span<const at::Tensor> tensors, c10::Device device) {
  std::vector<Batch<Scan::Slice>> batches;
  for (const at::Tensor& tensor : tensors) add_scan(batches, tensor, 1);
  at::Tensor found = at::zeros({}, at::TensorOptions(device).dtype(at::kBool));
  for (const auto& batch : batches)
    launch(device, FindNonFinite{{batch}, writing(found).as<bool>()});
  return found;
}

}  // namespace lockstep::internal::kernels::grid
