#include "lockstep/fsdp/recomputation/write_log.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

thread_local WriteLog::Scope* innermost = nullptr;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

std::vector<std::size_t> written_by(const OperatorTraits& traits,
                                    std::span<const c10::IValue> arguments) {
  if (traits.kind == OperatorTraits::Kind::kReshapes ||
      traits.kind == OperatorTraits::Kind::kNeedsNoBytes) {
    return {};
  }
  std::vector<std::size_t> written = traits.written;
  if (traits.training_flag && arguments[*traits.training_flag].toBool()) {
    written.insert(written.end(), traits.statistics.begin(), traits.statistics.end());
  }
  return written;
}

}  // namespace

WriteLog::Scope::Scope(WriteLog& log)
    : log_(log), outer_(std::exchange(innermost, this)), every_operator_(kPagingKey) {}

WriteLog::Scope::~Scope() { innermost = outer_; }

void WriteLog::observe(const OperatorTraits& traits, std::span<const c10::IValue> arguments,
                       absl::FunctionRef<std::span<const c10::IValue>()> run) {
  for (const std::size_t i : written_by(traits, arguments)) {
    for_each_tensor(arguments[i], [](const at::Tensor& tensor) {
      if (!tensor.has_storage() || is_paged(tensor)) return;
      for (Scope* scope = innermost; scope != nullptr; scope = scope->outer_) {
        if (!scope->made_.contains(storage_of(tensor))) scope->log_.add(tensor);
      }
    });
  }
  absl::InlinedVector<const c10::StorageImpl*, 8> given;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& each) { given.push_back(storage_of(each)); });
  }
  for (const c10::IValue& result : run()) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      if (std::ranges::count(given, storage_of(tensor)) > 0) return;
      for (Scope* scope = innermost; scope != nullptr; scope = scope->outer_) {
        scope->made_.insert(storage_of(tensor));
      }
    });
  }
}

bool WriteLog::is_repeating() {
  for (const Scope* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->log_.is_of_repeat_) return true;
  }
  return false;
}

bool WriteLog::touches(const at::Tensor& tensor) const {
  return std::ranges::any_of(
      entries_, [&](const Entry& entry) { return storage_of(entry.target) == storage_of(tensor); });
}

WriteLog WriteLog::rewind() const {
  WriteLog repeat;
  repeat.is_of_repeat_ = true;
  for (const Entry& entry : entries_) {
    repeat.entries_.push_back({entry.target, entry.target.clone(), /*is_written=*/false});
  }
  undo();
  return repeat;
}

void WriteLog::undo() const {
  for (const Entry& entry : std::views::reverse(entries_)) entry.target.copy_(entry.before);
}

bool WriteLog::forget_skipped_by(const WriteLog& repeat) {
  std::vector<Entry> repeated;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (repeat.entries_[i].is_written) repeated.push_back(entries_[i]);
  }
  return std::exchange(entries_, repeated).size() > repeated.size();
}

void WriteLog::add(const at::Tensor& target) {
  const auto is_same_memory = [&](const Entry& entry) {
    return entry.target.is_alias_of(target) && entry.target.dtype() == target.dtype() &&
           entry.target.storage_offset() == target.storage_offset() &&
           entry.target.sizes() == target.sizes() && entry.target.strides() == target.strides();
  };
  if (const auto known = std::ranges::find_if(entries_, is_same_memory); known != entries_.end()) {
    known->is_written = true;
    return;
  }
  // What from_blob has wrapped may be gone by then, whoever holds the tensor.
  const bool owns_memory = target.storage().data_ptr().get_context() != nullptr;
  if (!owns_memory || at::has_internal_overlap(target) == at::MemOverlap::Yes) return;
  // With a version of its own, so that autograd does not take the undoing for a change.
  const at::Tensor memory = target.variable_data();
  entries_.push_back({memory, memory.clone()});
}

}  // namespace lockstep::internal
