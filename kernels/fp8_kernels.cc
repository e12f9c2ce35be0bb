#include "lockstep/kernels/fp8_kernels.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <limits>

#include "lockstep/kernels/fp8_loops.h"
#include "lockstep/kernels/tensor_arrays.h"
#include "lockstep/kernels/thread_pool.h"

namespace lockstep::internal::kernels {
namespace {

int64_t pieces(int64_t count, int64_t each) { return (count + each - 1) / each; }

template <typename Job, typename Call>
void run_on(c10::Device device, const Call& call, int64_t cpu_tasks) {
  if (cpu_tasks == 0) return;
  if (!device.is_cpu()) return grid::launch(device, Job(call));
  const InstructionSet set = best_instruction_set();
  run_on_thread_pool(cpu_tasks, [&](int64_t task) { run_task(set, call, task); });
}

Fp8CastCall::Result result_in(const Fp8Matrix& matrix, const at::Tensor& largest) {
  return {writing(matrix.values).as<uint8_t>(), reading(largest).as<float>(),
          writing(matrix.inverse_scales).as<float>()};
}

void run_cast(const at::Tensor& matrix, Fp8Format format, const Fp8CastCall::Result& plain,
              const Fp8CastCall::Result& transposed) {
  const Fp8CastCall call{.in = reading(matrix),
                         .rows = matrix.size(0),
                         .columns = matrix.size(1),
                         .padded_rows = pieces(matrix.size(0), kFp8Multiple) * kFp8Multiple,
                         .is_e5m2 = format.is_e5m2,
                         .is_per_row = format.is_per_row,
                         .plain = plain,
                         .transposed = transposed};
  run_on<grid::Fp8Cast>(matrix.device(), call, pieces(call.rows, kFp8TileSide));
}

}  // namespace

at::Tensor largest_magnitude(const at::Tensor& values) {
  if (values.numel() == 0) return values.new_zeros({}, at::kFloat);
  const int64_t runs = pieces(values.numel(), LargestCall::kRun);
  const at::Tensor found = values.new_empty({runs}, at::kFloat);
  run_on<grid::Largest>(values.device(),
                        LargestCall{reading(values), values.numel(), writing(found).as<float>()},
                        runs);
  return runs == 1 ? found[0] : largest_magnitude(found);
}

Fp8Casts cast_to_fp8(const at::Tensor& matrix, Fp8Format format, bool wants_plain,
                     bool wants_transposed) {
  const at::Tensor of_all = format.is_per_row ? at::Tensor() : largest_magnitude(matrix);
  const auto prepare = [&](Fp8Matrix& result, int64_t rows, int64_t columns, int64_t along) {
    const at::Tensor largest =
        format.is_per_row
            ? at::linalg_vector_norm(matrix, std::numeric_limits<double>::infinity(), along)
                  .to(at::kFloat)
            : of_all;
    result = {
        matrix.new_empty({rows, columns}, format.is_e5m2 ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn),
        format.is_per_row ? largest.new_empty({rows, 1}) : largest.new_empty({})};
    return largest;
  };
  Fp8Casts casts;
  const at::Tensor of_rows =
      wants_plain ? prepare(casts.plain, matrix.size(0), matrix.size(1), 1) : at::Tensor();
  const at::Tensor of_columns =
      wants_transposed ? prepare(casts.transposed, matrix.size(1),
                                 pieces(matrix.size(0), kFp8Multiple) * kFp8Multiple, 0)
                       : at::Tensor();
  run_cast(matrix, format, result_in(casts.plain, of_rows),
           result_in(casts.transposed, of_columns));
  return casts;
}

void encode_e4m3(const at::Tensor& codes, const at::Tensor& values, const at::Tensor& largest) {
  const Fp8Matrix result{codes, largest.new_empty({})};
  run_cast(values.view({values.numel() / kFp8TileSide, kFp8TileSide}), {},
           result_in(result, largest), {});
}

void decode_e4m3(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& largest) {
  const Fp8RestoreCall call{writing(values), reading(codes).as<uint8_t>(), values.numel(),
                            reading(largest).as<float>()};
  run_on<grid::Fp8Restore>(values.device(), call, pieces(call.count, LargestCall::kRun));
}

}  // namespace lockstep::internal::kernels
