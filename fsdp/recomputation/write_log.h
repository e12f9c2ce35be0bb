// Recomputation runs a function twice, but what it writes in place, such as BatchNorm's statistics,
// must change once. A log of those writes lets the second run start where the first one did, and
// leave no trace.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

class WriteLog {
 public:
  // While one exists, the fallback sees all of this thread's operators, and logs their writes to
  // tensors that are older than it. They nest.
  class Scope {
   public:
    explicit Scope(WriteLog& log);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    friend class WriteLog;

    WriteLog& log_;
    Scope* outer_;
    absl::flat_hash_set<const c10::StorageImpl*> made_;
    c10::impl::IncludeDispatchKeyGuard every_operator_;
  };

  // For the fallback. `run` runs the operator, and returns its results.
  static void observe(const OperatorTraits& traits, std::span<const c10::IValue> arguments,
                      absl::FunctionRef<std::span<const c10::IValue>()> run);
  // Whether this thread is in the scope of a log that rewind() made.
  static bool is_repeating();

  // Whether it has a write to this tensor's storage.
  bool touches(const at::Tensor& tensor) const;

  // Puts back what was there before the writes. Returns the log of doing that, and of the repeat.
  WriteLog rewind() const;
  void undo() const;
  // Drops the writes that `repeat` did not make again, such as those that fill a cache on first
  // use. Returns whether there were any.
  bool forget_skipped_by(const WriteLog& repeat);

 private:
  struct Entry {
    at::Tensor target;
    at::Tensor before;
    bool is_written = true;  // If not, it has only been rewound.
  };

  void add(const at::Tensor& target);

  std::vector<Entry> entries_;
  bool is_of_repeat_ = false;
};

}  // namespace lockstep::internal
