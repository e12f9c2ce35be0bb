#include "lockstep/fsdp/libtorch/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>
#include <atomic>
#include <utility>

#include "absl/base/no_destructor.h"
#include "lockstep/collectives/control/mutex.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

thread_local const SavedTensorHooks::Pack* innermost = nullptr;
std::atomic<autograd::Engine*> usual_engine = nullptr;

class Hooks final : public autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = (*innermost)(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorHooks::Unpack unpack_;
};

// libtorch asks its default engine for hooks, and only Python's has any. So a thread that wants
// them is shown this one, which leaves every backward to the usual engine.
class HookedEngine final : public autograd::Engine {
 public:
  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return std::make_unique<Hooks>();
  }

  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    return usual_engine.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                        outputs);
  }

  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return usual_engine.load()->make_anomaly_metadata();
  }
};

autograd::Engine& choose_engine() {
  static absl::NoDestructor<HookedEngine> hooked;
  return innermost != nullptr ? *hooked : *usual_engine;
}

}  // namespace

SavedTensorHooks::SavedTensorHooks(Pack pack)
    : pack_(std::move(pack)), outer_(std::exchange(innermost, &pack_)) {
  // Each time, since Python installs its own engine whenever it is started.
  static absl::NoDestructor<Mutex> installing;
  const MutexLock lock(*installing);
  autograd::Engine& current = autograd::Engine::get_default_engine();
  if (&current == &choose_engine()) return;
  usual_engine = &current;
  autograd::set_default_engine_stub(choose_engine);
}

SavedTensorHooks::~SavedTensorHooks() { innermost = outer_; }

SavedTensorHooks::Suspension::Suspension() : outer_(std::exchange(innermost, nullptr)) {}

SavedTensorHooks::Suspension::~Suspension() { innermost = outer_; }

SavedTensor::SavedTensor(const at::Tensor& tensor)
    : get_([saved = std::make_shared<autograd::SavedVariable>(tensor, /*is_output=*/false)] {
        return saved->unpack();
      }) {}

bool graph_is_retained() { return autograd::get_current_graph_task_keep_graph(); }

}  // namespace lockstep::internal
