#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <memory>

#include <map>
#include <optional>
#include <vector>
#include "lockstep/fsdp/fp8_options.h"
#include "lockstep/fsdp/libtorch/unobserved.h"

namespace lockstep::internal {

struct PagedModel;

// Views and autograd's saved tensors inherit the key. A cut tensor has it too, and no storage.
inline bool is_paged(const at::Tensor& tensor) {
  return tensor.key_set().has(kPagingKey) && tensor.has_storage();
}

// Turns on or off the error that a storage was given to throw when its pointer is asked for.
void set_throws_on_access(c10::StorageImpl& storage, bool throws);

// What a sharded parameter points at. It always has its full size, so views need no gather, but it
// has memory only while its unit is resident. Unless it is open, asking for its pointer throws.
class PagedStorage final : public c10::StorageImpl {
 public:
  // In place of a flat's index: the storage behind gradient placeholders, which never opens.
  static constexpr int kPlaceholders = -1;

  PagedStorage(std::weak_ptr<PagedModel> model, int flat, std::int64_t bytes, c10::Device device,
               std::optional<int> cut_parameter = std::nullopt);

  // Of a tensor that is_paged().
  static PagedStorage& of(const at::Tensor& tensor);

  // Throws if the user has let go of the ShardedModel.
  std::shared_ptr<PagedModel> model() const;
  int flat() const { return flat_; }
  // Set if this only stands for the whole of that parameter, of which the flat has a box. It then
  // never has memory.
  std::optional<int> cut_parameter() const { return cut_parameter_; }

  // Borrows the memory of `buffer`, or gives it up if that is undefined.
  void point_at(const at::Tensor& buffer);
  void set_open(bool open);

  at::Tensor make_tensor(at::ScalarType dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::int64_t offset);

  // From now on, tensors that begin in elements [begin, end) of this storage are *outdated*, and
  // those elements are reached through the one that is returned, which follows the flat's first.
  c10::intrusive_ptr<PagedStorage> hand_over(std::int64_t begin, std::int64_t end,
                                             PagedStorage& first);
  bool is_outdated(const at::Tensor& tensor) const;

  // Set if products with its tensors are in FP8.
  std::optional<Fp8Scaling> fp8;
  // The tensor that set_data was last given for the parameter that this storage was made for.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> donor;

 private:
  std::weak_ptr<PagedModel> model_;
  int flat_;
  std::optional<int> cut_parameter_;
  void* memory_ = nullptr;
  bool is_open_ = false;
  std::map<std::int64_t, std::int64_t> outdated_;                       // Ends, by beginning.
  std::map<std::int64_t, c10::intrusive_ptr<PagedStorage>> followers_;  // By beginning.
};

inline std::optional<Fp8Scaling> fp8_scaling_of(const at::Tensor& tensor) {
  return is_paged(tensor) ? PagedStorage::of(tensor).fp8 : std::nullopt;
}

}  // namespace lockstep::internal
