#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace transformer {

/// The dense bf16 and fp16 FLOP/s in the data sheet of the GPU that CUDA gives this name.
std::optional<double> peak_flops(std::string_view device_name);

/// Of forward and backward, as in PaLM's appendix B. Recomputation does not count.
double flops_per_token(std::int64_t parameters, std::int64_t layers, std::int64_t width,
                       std::int64_t seq_len);

}  // namespace transformer
