// Checks each call's arguments, before anything is written, and hands it to the device's kernels.
#include "lockstep/kernels/kernels.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "lockstep/kernels/cpu_kernels.h"
#include "lockstep/kernels/grid_kernels.h"

namespace lockstep::internal::kernels {
namespace {

constexpr std::array kFullPrecision = {at::kFloat, at::kDouble};
constexpr std::array kLowPrecision = {at::kBFloat16, at::kHalf};
constexpr std::array kAnyPrecision = {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf};

void check_supported(c10::Device device) {
  TORCH_CHECK(device.is_cpu() || device.is_cuda(), "Lockstep has no kernels for ", device);
}

c10::Device device_of(std::string_view name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), name, " is undefined");
  check_supported(tensor.device());
  return tensor.device();
}

void check(std::string_view name, const at::Tensor& tensor, c10::Device device,
           c10::ArrayRef<at::ScalarType> dtypes, int64_t elements) {
  TORCH_CHECK(tensor.defined(), name, " is undefined");
  TORCH_CHECK(tensor.device() == device, name, " is on ", tensor.device(), ", not on ", device);
  TORCH_CHECK(std::ranges::find(dtypes, tensor.scalar_type()) != dtypes.end(), name, " has dtype ",
              tensor.scalar_type(), ", not one of ", dtypes);
  TORCH_CHECK(tensor.numel() == elements, name, " has ", tensor.numel(), " elements, not ",
              elements);
  TORCH_CHECK(tensor.is_contiguous(), name, " is not contiguous");
}

void check_slice(const AdamWSlice& slice, c10::Device device) {
  const int64_t elements = slice.param.numel();
  check("param", slice.param, device, kFullPrecision, elements);
  const at::ScalarType dtype = slice.param.scalar_type();
  check("grad", slice.grad, device, dtype, elements);
  check("exp_avg", slice.exp_avg, device, dtype, elements);
  check("exp_avg_sq", slice.exp_avg_sq, device, dtype, elements);
  if (slice.max_exp_avg_sq.defined()) {
    check("max_exp_avg_sq", slice.max_exp_avg_sq, device, dtype, elements);
  }
  if (slice.low_precision.defined()) {
    check("low_precision", slice.low_precision, device, kLowPrecision, elements);
  }
  check("step", slice.step, device, at::kLong, 1);
}

void check_assignment(const Assignment& assignment, c10::Device device) {
  const at::Tensor& out = assignment.out;
  check("out", out, device, kAnyPrecision, out.numel());
  if (!assignment.in.defined()) return;
  check("in", assignment.in, device, kAnyPrecision, out.numel());
  at::assert_no_partial_overlap(out, assignment.in);
}

void assign_one(const Assignment& assignment) {
  TORCH_CHECK(assignment.in.defined(), "in is undefined");
  assign({&assignment, 1});
}

}  // namespace

void adamw(std::span<const AdamWSlice> slices, const AdamWSettings& settings,
           const at::Tensor& factor) {
  if (slices.empty()) return;
  const c10::Device device = device_of("param", slices.front().param);
  for (const AdamWSlice& slice : slices) check_slice(slice, device);
  if (factor.defined()) check("factor", factor, device, at::kDouble, 1);
  if (device.is_cpu()) return cpu::adamw(slices, settings, factor);
  grid::adamw(slices, settings, factor);
}

void assign(std::span<const Assignment> assignments) {
  if (assignments.empty()) return;
  const c10::Device device = device_of("out", assignments.front().out);
  for (const Assignment& assignment : assignments) check_assignment(assignment, device);
  if (device.is_cpu()) return cpu::assign(assignments);
  grid::assign(assignments);
}

void cast(const at::Tensor& out, const at::Tensor& in, double scale) {
  assign_one({out, in, scale, /*adds=*/false});
}

void accumulate(const at::Tensor& out, const at::Tensor& in, double scale) {
  assign_one({out, in, scale, /*adds=*/true});
}

at::Tensor squared_norm(std::span<const ScaledTensor> tensors, c10::Device device) {
  check_supported(device);
  for (const ScaledTensor& tensor : tensors) {
    check("values", tensor.values, device, kFullPrecision, tensor.values.numel());
  }
  if (device.is_cpu()) return cpu::squared_norm(tensors);
  return grid::squared_norm(tensors, device);
}

at::Tensor any_non_finite(std::span<const at::Tensor> tensors, c10::Device device) {
  check_supported(device);
  for (const at::Tensor& tensor : tensors) {
    check("values", tensor, device, kAnyPrecision, tensor.numel());
  }
  if (device.is_cpu()) return cpu::any_non_finite(tensors);
  return grid::any_non_finite(tensors, device);
}

}  // namespace lockstep::internal::kernels
