#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace lockstep::internal {

// The dispatch key through which Lockstep sees operators. It lies above Autograd, and libtorch
// itself has no use for it. A thread that includes it shows all of its operators.
inline constexpr c10::DispatchKey kPagingKey = c10::DispatchKey::DeferredInit;

// Suspends that, so that Lockstep's own work is not taken for the user's.
class Unobserved {
 public:
  Unobserved() { c10::impl::tls_set_dispatch_key_included(kPagingKey, false); }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved() { c10::impl::tls_set_dispatch_key_included(kPagingKey, was_observed_); }

  bool was_observed() const { return was_observed_; }

 private:
  bool was_observed_ = c10::impl::tls_is_dispatch_key_included(kPagingKey);
};

}  // namespace lockstep::internal
