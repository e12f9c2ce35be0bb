#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <memory>

#include "lockstep/fsdp/libtorch/unobserved.h"

namespace lockstep::internal {

struct PagedModel;

// Views and autograd's saved tensors inherit the key.
inline bool is_paged(const at::Tensor& tensor) { return tensor.key_set().has(kPagingKey); }

// Turns on or off the error that a storage was given to throw when its pointer is asked for.
void set_throws_on_access(c10::StorageImpl& storage, bool throws);

// What a sharded parameter points at. It always has its full size, so views need no gather, but it
// has memory only while its unit is resident. Unless it is open, asking for its pointer throws.
class PagedStorage final : public c10::StorageImpl {
 public:
  // In place of a flat's index: the storage behind gradient placeholders, which never opens.
  static constexpr int kPlaceholders = -1;

  PagedStorage(std::weak_ptr<PagedModel> model, int flat, std::int64_t bytes, c10::Device device);

  // Of a tensor that is_paged().
  static PagedStorage& of(const at::Tensor& tensor);

  // Throws if the user has let go of the ShardedModel.
  std::shared_ptr<PagedModel> model() const;
  int flat() const { return flat_; }

  // Borrows the memory of `buffer`, or gives it up if that is undefined. The storage must be
  // closed.
  void point_at(const at::Tensor& buffer);
  void set_open(bool open) { set_throws_on_access(*this, !open); }

  at::Tensor make_tensor(at::ScalarType dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::int64_t offset);

 private:
  std::weak_ptr<PagedModel> model_;
  int flat_;
};

}  // namespace lockstep::internal
