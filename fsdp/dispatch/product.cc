#include "lockstep/fsdp/dispatch/product.h"

#include <array>
#include <utility>

namespace lockstep::internal {

std::optional<Viewed> viewed_parameter(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_paged(tensor)) return std::nullopt;
  const PagedStorage& storage = PagedStorage::of(tensor);
  if (storage.flat() == PagedStorage::kPlaceholders) return std::nullopt;
  std::shared_ptr<PagedModel> model = storage.model();
  if (tensor.scalar_type() != model->layout.flats[storage.flat()].compute_dtype)
    return std::nullopt;
  const int index = storage.cut_parameter()
                        ? *storage.cut_parameter()
                        : model->layout.parameter_at(storage.flat(), tensor.storage_offset());
  return Viewed{std::move(model), index};
}

std::optional<std::array<Range, 2>> block_of(const Parameter& parameter, const at::Tensor& view,
                                             bool is_transposed) {
  const at::Tensor& matrix = parameter.tensor;
  if (view.numel() == 0 || !matrix.is_contiguous()) return std::nullopt;
  const std::int64_t offset = view.storage_offset() - matrix.storage_offset();
  const std::array first{offset / matrix.size(1), offset % matrix.size(1)};
  std::array<Range, 2> block;
  for (const int dimension : {0, 1}) {
    const int own = is_transposed ? 1 - dimension : dimension;
    block[dimension] = {first[dimension], first[dimension] + view.size(own)};
    const bool steps_alike = view.size(own) == 1 || view.stride(own) == matrix.stride(dimension);
    if (!steps_alike || block[dimension].end > matrix.size(dimension)) return std::nullopt;
  }
  return block;
}

std::optional<Product> find_product(const OperatorTraits& traits,
                                    std::span<const c10::IValue> arguments) {
  using Form = OperatorTraits::Product;
  if (traits.product == Form::kNone) return std::nullopt;
  const std::size_t input = traits.product == Form::kAddmm ? 1 : 0;
  const at::Tensor& view = arguments[input + 1].toTensor();
  std::optional<Viewed> matrix = viewed_parameter(view);
  if (!matrix || view.dim() != 2 || matrix->parameter().tensor.dim() != 2) return std::nullopt;
  const int summed_in_view = traits.product == Form::kLinear ? 1 : 0;
  for (const int summed : {1, 0}) {
    const auto block =
        block_of(matrix->parameter(), view, /*is_transposed=*/summed != summed_in_view);
    if (!block) continue;
    return Product{input,
                   input + 1,
                   *std::move(matrix),
                   summed,
                   (*block)[summed],
                   (*block)[1 - summed],
                   traits.product == Form::kAddmm ? arguments.back().toScalar().toDouble() : 1};
  }
  return std::nullopt;
}

}  // namespace lockstep::internal
