#include "lockstep/fsdp/deferred/recorder.h"

#include <c10/core/impl/COW.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include <ATen/core/stack.h>
#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/fsdp/deferred/lineage.h"
#include "lockstep/fsdp/deferred/skipping.h"
#include "lockstep/fsdp/libtorch/operator_traits.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

// A tensor that takes more operators than this, such as one filled row by row, stays in memory.
constexpr int kMostCostly = 64;

using StorageRef = c10::weak_intrusive_ptr<c10::StorageImpl>;

// All deferred storages. One that is not here is an ordinary one.
class Registry {
 public:
  static Registry& instance() {
    static absl::NoDestructor<Registry> registry;
    return *registry;
  }

  std::optional<Lineage> find(const c10::Storage& storage) {
    const MutexLock lock(mutex_);
    const auto found = lineages_.find(storage.getWeakStorageImpl());
    return found == lineages_.end() ? std::nullopt : std::optional(found->second);
  }
  void set(const c10::Storage& storage, Lineage lineage) {
    const MutexLock lock(mutex_);
    lineages_.insert_or_assign(storage.getWeakStorageImpl(), std::move(lineage));
  }
  void erase(const c10::Storage& storage) {
    const MutexLock lock(mutex_);
    lineages_.erase(storage.getWeakStorageImpl());
  }
  void erase_expired() {
    const MutexLock lock(mutex_);
    std::erase_if(lineages_, [](const auto& entry) { return entry.first.expired(); });
  }

 private:
  Mutex mutex_;
  std::map<StorageRef, Lineage> lineages_ ABSL_GUARDED_BY(mutex_);
};

c10::StorageImpl& impl(const c10::Storage& storage) { return *storage.unsafeGetStorageImpl(); }

bool contains(const std::vector<c10::Storage>& storages, const c10::Storage& storage) {
  return std::ranges::any_of(storages, [&](const auto& s) { return &impl(s) == &impl(storage); });
}

void load(const c10::Storage& storage, const Lineage& lineage) {
  if (impl(storage)._mutable_data_ptr_no_checks().get() != nullptr) return;
  const c10::Storage made = replay(lineage, storage.nbytes());
  impl(storage).set_data_ptr_noswap(std::move(made.mutable_data_ptr()));
  set_throws_on_access(impl(storage), false);
}

void make_ordinary(const c10::Storage& storage) {
  if (const std::optional<Lineage> lineage = Registry::instance().find(storage)) {
    load(storage, *lineage);
    Registry::instance().erase(storage);
  }
}

void drop(const c10::Storage& storage) {
  storage.mutable_data();  // Ends copy-on-write.
  impl(storage).set_data_ptr_noswap(at::DataPtr(nullptr, c10::kCPU));
  impl(storage).release_data_and_set_meta_custom_data_ptr_error_msg_(
      "This tensor has no values yet, because of lockstep::deferred_init. Parameters get theirs in "
      "fully_shard. Inside the constructor, take a raw pointer straight after making the tensor; "
      "under deferred_load, before it is filled at random.");
}

bool is_plain_cpu(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_quantized() &&
         !tensor.is_conj() && !tensor.is_neg();
}

bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

class Recording {
 public:
  explicit Recording(bool is_for_load) : is_for_load_(is_for_load) {}

  void record(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
              absl::FunctionRef<void()> run) {
    release_those_with_pointers_out();
    const auto arguments = std::span(stack).last(op.schema().arguments().size());
    std::vector<c10::Storage> inputs;
    std::vector<c10::Storage> written;
    const std::shared_ptr<const LineageStep> step = prepare(op, arguments, inputs, written);
    const bool overwrites =
        step && !written.empty() && !step->inputs[step->written_input].lineage.step;
    if (is_for_load_ && step && skip(step, stack, !written.empty())) return;

    std::vector<c10::Storage> touched;
    for (const c10::Storage& storage : inputs) {
      const std::optional<Lineage> lineage = Registry::instance().find(storage);
      if (!lineage || contains(touched, storage)) continue;
      load(storage, overwrites && contains(written, storage) ? Lineage() : *lineage);
      touched.push_back(storage);
    }
    // If the operator throws or cannot be recorded, what it wrote stays in memory.
    for (const c10::Storage& storage : written) Registry::instance().erase(storage);
    run();

    if (step && !written.empty()) Registry::instance().set(written.front(), {step});
    const auto results = std::span(stack).last(op.schema().returns().size());
    for (std::size_t i = 0; step && written.empty() && i < results.size(); ++i) {
      if (!results[i].isTensor() || !is_plain_cpu(results[i].toTensor())) continue;
      const c10::Storage& storage = results[i].toTensor().storage();
      if (storage.nbytes() < kSmallestDeferred || contains(inputs, storage)) continue;
      Registry::instance().set(storage, {step, i});
      made_.push_back(storage.getWeakStorageImpl());
      touched.push_back(storage);
    }
    if (!touched.empty()) keep_only(std::move(touched));
  }

  void finish(const std::vector<at::Tensor>& deferred) {
    release_those_with_pointers_out();
    std::set<const c10::StorageImpl*> stays;
    for (const at::Tensor& tensor : deferred) {
      if (tensor.has_storage()) stays.insert(&impl(tensor.storage()));
    }
    // Nothing would ever give buffers and unregistered tensors their values.
    for (const StorageRef& made : made_) {
      const c10::Storage storage(made.lock());
      if (storage && !stays.contains(&impl(storage))) make_ordinary(storage);
    }
    keep_only({});
  }

 private:
  // Records the operator without running it, if that can be done.
  bool skip(const std::shared_ptr<const LineageStep>& step, std::vector<c10::IValue>& stack,
            bool writes) {
    const at::Tensor result =
        skip_operator(*step, std::span(stack).last(step->arguments.size()), writes);
    if (!result.defined()) return false;
    Registry::instance().set(result.storage(), writes ? Lineage{step} : Lineage{step, 0});
    if (!writes) {
      made_.push_back(result.storage().getWeakStorageImpl());
      in_memory_.push_back(result.storage());
    }
    keep_only({});
    torch::jit::drop(stack, step->arguments.size());
    stack.emplace_back(result);
    return true;
  }

  // Lists the operator's storages. Returns null if it cannot be replayed, or not cheaply.
  std::shared_ptr<const LineageStep> prepare(const c10::OperatorHandle& op,
                                             std::span<const c10::IValue> arguments,
                                             std::vector<c10::Storage>& storages,
                                             std::vector<c10::Storage>& written) const {
    const OperatorTraits& traits = traits_of(op);
    // These two leave the storage itself changed, not just its contents.
    const bool changes_storage = traits.kind == OperatorTraits::Kind::kReshapes ||
                                 traits.kind == OperatorTraits::Kind::kLazyClone;
    bool replayable = !changes_storage && !traits.training_flag;
    std::vector<LineageInput> inputs;
    std::size_t written_input = 0;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const bool writes = changes_storage || std::ranges::count(traits.written, i) > 0 ||
                          std::ranges::count(traits.statistics, i) > 0;
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        replayable &= is_plain_cpu(tensor) && !is_paged(tensor);
        if (!tensor.has_storage()) return;
        storages.push_back(tensor.storage());
        if (writes) {
          written.push_back(tensor.storage());
          written_input = inputs.size();
        }
        if (std::optional<Lineage> lineage = Registry::instance().find(tensor.storage())) {
          if (writes && traits.overwrites && fills_its_storage(tensor)) lineage = Lineage();
          inputs.push_back(LineageInput::by_lineage(tensor, *lineage));
          return;
        }
        replayable &= !writes && tensor.nbytes() < kSmallestDeferred;
        if (replayable) inputs.push_back(LineageInput::by_value(tensor));
      });
    }
    if (!replayable || written.size() > 1) return nullptr;
    auto step = std::make_shared<LineageStep>(op, c10::ArrayRef(arguments.data(), arguments.size()),
                                              std::move(inputs), written_input);
    step->is_for_load = is_for_load_;
    return step->cost <= kMostCostly ? step : nullptr;
  }

  // The storages in memory are marked copy-on-write, which ends when anyone takes a pointer to
  // write through. No lineage would know of that write, so the storage becomes an ordinary one.
  void release_those_with_pointers_out() {
    for (const c10::Storage& storage : in_memory_) {
      if (!c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) Registry::instance().erase(storage);
    }
  }

  void keep_only(std::vector<c10::Storage> latest) {
    for (const c10::Storage& storage : in_memory_) {
      if (!contains(latest, storage) && Registry::instance().find(storage)) drop(storage);
    }
    in_memory_ = std::move(latest);
    for (const c10::Storage& storage : in_memory_) {
      if (Registry::instance().find(storage)) c10::impl::cow::lazy_clone_storage(impl(storage));
    }
  }

  bool is_for_load_;
  std::vector<c10::Storage> in_memory_;
  std::vector<StorageRef> made_;
};

thread_local Recording* current_recording = nullptr;

}  // namespace

void record_construction(const std::function<std::vector<at::Tensor>()>& construct,
                         bool is_for_load) {
  if (is_recording()) {
    construct();
    return;
  }
  Registry::instance().erase_expired();
  Recording recording(is_for_load);
  std::vector<at::Tensor> deferred;
  {
    current_recording = &recording;
    const absl::Cleanup stop = [] { current_recording = nullptr; };
    const c10::impl::IncludeDispatchKeyGuard every_operator(kPagingKey);
    deferred = construct();
  }
  recording.finish(deferred);
}

bool is_recording() { return current_recording != nullptr; }

void record_operator(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                     absl::FunctionRef<void()> run) {
  const c10::impl::ExcludeDispatchKeyGuard inner_operators_are_not_recorded(kPagingKey);
  current_recording->record(op, stack, run);
}

std::optional<LineageInput> lineage_of(const at::Tensor& tensor) {
  const std::optional<Lineage> lineage = Registry::instance().find(tensor.storage());
  return lineage ? std::optional(LineageInput::by_lineage(tensor, *lineage)) : std::nullopt;
}

void materialize(const at::Tensor& tensor) {
  if (tensor.has_storage()) make_ordinary(tensor.storage());
}

}  // namespace lockstep::internal
