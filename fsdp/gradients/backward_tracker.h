#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <functional>
#include "lockstep/fsdp/gradients/ledger.h"
#include "lockstep/fsdp/gradients/reducer.h"
#include "lockstep/fsdp/gradients/staging.h"
#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/paging/pager.h"

namespace lockstep::internal {

// Throws if a parameter cannot take a gradient for want of one.
void require_float_master(const Layout& layout, int parameter);

// Follows autograd through a backward, and reduces each flat as soon as the last gradient that this
// backward will give it has arrived.
class BackwardTracker {
 public:
  // `on_backward` is called once for each backward that gives the model a gradient.
  BackwardTracker(ModelContext& context, Pager& pager, Staging& staging, Reducer& reducer,
                  Ledger& ledger, std::function<void()> on_backward)
      : context_(context),
        pager_(pager),
        staging_(staging),
        reducer_(reducer),
        ledger_(ledger),
        on_backward_(std::move(on_backward)) {}

  // Diverts the parameters' gradients here, for as long as `alive` has not expired.
  void tap_parameters(std::weak_ptr<void> alive);

  // Call it before an operator that autograd records: gradients then arrive on the caller's stream.
  void follow_caller();

  // Call it before touching the model from inside a graph task. The first task to do so is the
  // outermost: a nested one, as in a hand-written checkpoint, runs the model forward beforehand.
  void watch(int task);

  // Takes a part of a parameter's gradient ahead of the rest.
  void receive_part(int parameter, const at::Tensor& gradient);

  // Whether a flat that a backward has finished is reduced at once.
  bool reduces_at_once() const;
  Reducer::Reach reach() const { return reach_; }
  // For a backward whose gradients other ranks compute.
  void count_this_backward();

  void set_requires_sync(bool sync) { requires_sync_ = sync; }
  void set_reach(Reducer::Reach reach) { reach_ = reach; }

 private:
  void receive(int parameter, const at::Tensor& gradient);
  bool is_last_for_flat(int task, int flat);
  void pass_on(int flat);
  void finish(int task);

  ModelContext& context_;
  Pager& pager_;
  Staging& staging_;
  Reducer& reducer_;
  Ledger& ledger_;
  std::function<void()> on_backward_;
  std::weak_ptr<void> alive_;
  std::vector<std::unique_ptr<GradientTap>> taps_;  // By parameter; null for integers.
  std::optional<c10::Stream> stream_;               // The taps'.
  bool requires_sync_ = true;
  Reducer::Reach reach_ = Reducer::Reach::kEveryRank;

  // Of the backward in progress. The token expires with its task, even if that throws.
  std::weak_ptr<void> token_;
  bool counted_ = false;
  std::map<std::pair<int, int>, int> awaited_;  // Gradients still to come, by task and flat.
};

}  // namespace lockstep::internal
