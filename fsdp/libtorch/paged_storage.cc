#include "lockstep/fsdp/libtorch/paged_storage.h"

#include <iterator>
#include <utility>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {

// libtorch 2.10 can set a storage's "throw on access" flag but has no way to clear it. An explicit
// instantiation may name a private member, which yields a pointer to it.
bool c10::StorageImpl::* throw_on_access_flag();
template <bool c10::StorageImpl::* kMember>
struct ExposeThrowOnAccessFlag {
  friend bool c10::StorageImpl::* throw_on_access_flag() { return kMember; }
};
template struct ExposeThrowOnAccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void set_throws_on_access(c10::StorageImpl& storage, bool throws) {
  storage.*throw_on_access_flag() = throws;
}

PagedStorage::PagedStorage(std::weak_ptr<PagedModel> model, int flat, std::int64_t bytes,
                           c10::Device device, std::optional<int> cut_parameter)
    : StorageImpl(use_byte_size_t(), bytes, at::DataPtr(nullptr, device), /*allocator=*/nullptr,
                  /*resizable=*/false),
      model_(std::move(model)),
      flat_(flat),
      cut_parameter_(cut_parameter) {
  release_data_and_set_meta_custom_data_ptr_error_msg_(
      cut_parameter ? "This parameter is cut over a team, so no rank has its memory. To read it, "
                      "use ShardedModel::full_parameter."
      : flat == kPlaceholders
          ? "This gradient is sharded by Lockstep, and grad() is only a placeholder. To read it, "
            "use ShardedModel::full_gradient."
          : "This parameter is sharded by Lockstep, so its memory can be used directly (data_ptr, "
            "accessor, torch::save) only inside a scope: `auto scope = sharded.unshard();`. To "
            "save the model, use lockstep::save_archive or a Checkpointer.");
}

PagedStorage& PagedStorage::of(const at::Tensor& tensor) {
  auto* storage = tensor.has_storage()
                      ? dynamic_cast<PagedStorage*>(tensor.storage().unsafeGetStorageImpl())
                      : nullptr;
  if (storage == nullptr) {
    throw Error("a tensor was built around a sharded parameter's memory; build it from a clone()");
  }
  return *storage;
}

std::shared_ptr<PagedModel> PagedStorage::model() const {
  if (std::shared_ptr<PagedModel> model = model_.lock()) return model;
  throw Error(
      "this module is sharded, but its ShardedModel has been destroyed. Keep what fully_shard "
      "returned for as long as the module is used");
}

void PagedStorage::point_at(const at::Tensor& buffer) {
  // Given a pointer while open, libtorch would stop checking accesses for good.
  const bool was_open = is_open_;
  set_open(false);
  memory_ = buffer.defined() ? buffer.data_ptr() : nullptr;
  set_data_ptr_noswap(at::DataPtr(memory_, device()));
  for (const auto& [begin, follower] : followers_)
    follower->set_data_ptr_noswap(at::DataPtr(memory_, device()));
  set_open(was_open);
}

void PagedStorage::set_open(bool open) {
  is_open_ = open;
  set_throws_on_access(*this, !open);
  for (const auto& [begin, follower] : followers_) set_throws_on_access(*follower, !open);
}

c10::intrusive_ptr<PagedStorage> PagedStorage::hand_over(std::int64_t begin, std::int64_t end,
                                                         PagedStorage& first) {
  outdated_[begin] = end;
  if (this != &first) set_throws_on_access(*this, true);
  auto next = c10::make_intrusive<PagedStorage>(model_, flat_, nbytes(), device());
  next->set_data_ptr_noswap(at::DataPtr(first.memory_, device()));
  next->fp8 = fp8;
  set_throws_on_access(*next, !first.is_open_);
  return first.followers_[begin] = next;
}

bool PagedStorage::is_outdated(const at::Tensor& tensor) const {
  const auto after = outdated_.upper_bound(tensor.storage_offset());
  return after != outdated_.begin() && tensor.storage_offset() < std::prev(after)->second;
}

at::Tensor PagedStorage::make_tensor(at::ScalarType dtype, at::IntArrayRef sizes,
                                     at::IntArrayRef strides, std::int64_t offset) {
  const c10::DispatchKeySet keys{c10::computeDispatchKey(dtype, at::kStrided, device()),
                                 kPagingKey};
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(this)), keys,
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace lockstep::internal
