#include "lockstep/kernels/cpu_kernels.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "lockstep/kernels/cpu_loops.h"
#include "lockstep/kernels/thread_pool.h"

namespace lockstep::internal::kernels::cpu {
namespace {

// A task's size. It is fixed, so that sums do not depend on the number of threads, and small enough
// that updated parameters are still in cache when their low-precision copy is made.
constexpr int64_t kChunkElements = int64_t{1} << 15;

// Calls visit(begin, count) for each chunk of the tensor.
template <typename Visit>
void for_each_chunk(const at::Tensor& tensor, const Visit& visit) {
  const int64_t size = tensor.numel();
  for (int64_t begin = 0; begin < size; begin += kChunkElements) {
    visit(begin, std::min(kChunkElements, size - begin));
  }
}

template <typename Chunk, typename Process>
void process_in_parallel(std::vector<Chunk>& chunks, const Process& process) {
  run_on_thread_pool(std::ssize(chunks), [&](int64_t index) { process(chunks[index]); });
}

Output output_at(const at::Tensor& tensor, int64_t begin) {
  void* data = tensor.mutable_data_ptr();
  if (tensor.scalar_type() == at::kDouble) return static_cast<double*>(data) + begin;
  if (tensor.scalar_type() == at::kFloat) return static_cast<float*>(data) + begin;
  if (tensor.scalar_type() == at::kHalf) return static_cast<Half*>(data) + begin;
  return static_cast<BFloat16*>(data) + begin;
}

Input input_at(const at::Tensor& tensor, int64_t begin) {
  const void* data = tensor.const_data_ptr();
  if (tensor.scalar_type() == at::kDouble) return static_cast<const double*>(data) + begin;
  if (tensor.scalar_type() == at::kFloat) return static_cast<const float*>(data) + begin;
  if (tensor.scalar_type() == at::kHalf) return static_cast<const Half*>(data) + begin;
  return static_cast<const BFloat16*>(data) + begin;
}

template <typename T>
AdamWArrays<T> arrays_at(const AdamWSlice& slice, int64_t begin) {
  const at::Tensor& max = slice.max_exp_avg_sq;
  return {.param = slice.param.mutable_data_ptr<T>() + begin,
          .grad = slice.grad.const_data_ptr<T>() + begin,
          .exp_avg = slice.exp_avg.mutable_data_ptr<T>() + begin,
          .exp_avg_sq = slice.exp_avg_sq.mutable_data_ptr<T>() + begin,
          .max_exp_avg_sq = max.defined() ? max.mutable_data_ptr<T>() + begin : nullptr};
}

// Updates those of the slices that hold T, all in one parallel region.
template <typename T>
void adamw_on(std::span<const AdamWSlice> slices, const AdamWSettings& settings, double factor) {
  struct Chunk {
    AdamWArrays<T> arrays;
    AdamWUpdate<T> update;
    std::optional<Output> low_precision;
    int64_t count;
  };
  std::vector<Chunk> chunks;
  for (const AdamWSlice& slice : slices) {
    if (slice.param.scalar_type() != c10::CppTypeToScalarType<T>::value) continue;
    const int64_t step = ++*slice.step.mutable_data_ptr<int64_t>();
    const AdamWUpdate<T> update(settings, step, slice.grad_scale * factor);
    for_each_chunk(slice.param, [&](int64_t begin, int64_t count) {
      std::optional<Output> low_precision;
      if (slice.low_precision.defined()) low_precision = output_at(slice.low_precision, begin);
      chunks.push_back({arrays_at<T>(slice, begin), update, low_precision, count});
    });
  }
  const CpuLoops loops;
  process_in_parallel(chunks, [&](const Chunk& chunk) {
    loops.adamw(chunk.arrays, chunk.update, chunk.count);
    if (chunk.low_precision) loops.cast(*chunk.low_precision, chunk.arrays.param, 1, chunk.count);
  });
}

}  // namespace

void adamw(std::span<const AdamWSlice> slices, const AdamWSettings& settings,
           const at::Tensor& factor) {
  const double value = factor.defined() ? *factor.const_data_ptr<double>() : 1;
  if (!std::isfinite(value)) return;
  adamw_on<float>(slices, settings, value);
  adamw_on<double>(slices, settings, value);
}

void assign(std::span<const Assignment> assignments) {
  struct Chunk {
    const Assignment* assignment;
    Output out;
    Input in;
    int64_t count;
  };
  std::vector<Chunk> chunks;
  for (const Assignment& each : assignments) {
    if (!each.in.defined()) {
      if (!each.adds) each.out.zero_();
      continue;
    }
    for_each_chunk(each.out, [&](int64_t begin, int64_t count) {
      chunks.push_back({&each, output_at(each.out, begin), input_at(each.in, begin), count});
    });
  }
  const CpuLoops loops;
  process_in_parallel(chunks, [&](const Chunk& chunk) {
    const auto loop = chunk.assignment->adds ? &CpuLoops::accumulate : &CpuLoops::cast;
    (loops.*loop)(chunk.out, chunk.in, chunk.assignment->scale, chunk.count);
  });
}

at::Tensor squared_norm(std::span<const ScaledTensor> tensors) {
  struct Chunk {
    Input values;
    double scale;
    int64_t count;
    double sum = 0;
  };
  std::vector<Chunk> chunks;
  for (const ScaledTensor& tensor : tensors) {
    for_each_chunk(tensor.values, [&](int64_t begin, int64_t count) {
      chunks.push_back({input_at(tensor.values, begin), tensor.scale, count});
    });
  }
  const CpuLoops loops;
  process_in_parallel(chunks, [&](Chunk& chunk) {
    chunk.sum = loops.squared_norm(chunk.values, chunk.scale, chunk.count);
  });
  at::Tensor total = at::detail::empty_cpu({}, at::kDouble);
  *total.mutable_data_ptr<double>() =
      std::accumulate(chunks.begin(), chunks.end(), 0.0,
                      [](double sum, const Chunk& chunk) { return sum + chunk.sum; });
  return total;
}

at::Tensor any_non_finite(std::span<const at::Tensor> tensors) {
  struct Chunk {
    Input values;
    int64_t count;
    bool found = false;
  };
  std::vector<Chunk> chunks;
  for (const at::Tensor& tensor : tensors) {
    for_each_chunk(tensor, [&](int64_t begin, int64_t count) {
      chunks.push_back({input_at(tensor, begin), count});
    });
  }
  const CpuLoops loops;
  process_in_parallel(
      chunks, [&](Chunk& chunk) { chunk.found = loops.any_non_finite(chunk.values, chunk.count); });
  at::Tensor found = at::detail::empty_cpu({}, at::kBool);
  *found.mutable_data_ptr<bool>() = std::ranges::any_of(chunks, &Chunk::found);
  return found;
}

}  // namespace lockstep::internal::kernels::cpu
