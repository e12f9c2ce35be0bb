#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace c10 {
class OperatorHandle;
}  // namespace c10

namespace lockstep::internal {

// What the fallback must know about an operator, read from its schema.
struct OperatorTraits {
  enum class Kind : std::uint8_t {
    kOrdinary,
    kNeedsNoBytes,  // A view, or a change of metadata. If it does copy, the copy comes back here.
    kReshapes,      // In place.
    kEmbedding,
    kSetData,  // Tensor::set_data is no operator, but asks this one first.
    kSet,      // As torch::load uses.
    kForeach,
    kZero,
    kLazyClone,
    kRenormalise,
    kRecordStream,
    kRecurrent,
    kAskCudnn,  // flatten_parameters() does, before it has cuDNN pack the weights.
    kPackForCudnn,
  };

  // The ways in which models multiply by a weight. `mm` is a kMatmul.
  enum class Product : std::uint8_t { kNone, kMatmul, kAddmm, kLinear };

  Kind kind = Kind::kOrdinary;
  Product product = Product::kNone;
  bool normalises = false;
  bool reads_dtypes = false;           // A tensor argument stands only for its dtype.
  bool overwrites = false;             // What it writes does not depend on what was there.
  std::vector<std::size_t> written{};  // Arguments.
  // The normalisations' schemas do not admit that they write their statistics, if this argument is
  // true.
  std::optional<std::size_t> training_flag{};
  std::vector<std::size_t> statistics{};
};

const OperatorTraits& traits_of(const c10::OperatorHandle& op);

}  // namespace lockstep::internal
