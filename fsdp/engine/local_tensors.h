// A model's buffers and ignored parameters. Each rank has its own, so where one version must stand
// for all, as in a file, it is that of a rank that has changed it, and that trained last.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/layout/unit_plan.h"

namespace lockstep::internal {

class LocalTensors {
 public:
  LocalTensors(Runtime& runtime, const UnitPlan& plan);

  // As the module has them now. One with several names is listed once.
  std::vector<NamedTensor> list() const;

  void note_backward() { last_trained_ = steps_ + 1; }
  void note_step() { ++steps_; }
  // One of them has been loaded, with a version for all ranks or for this one alone.
  void note_loaded(const at::Tensor& tensor, bool stands_for_all);

  struct Choice {
    NamedTensor chosen;
    at::Tensor own{};         // Defined if this rank's differs.
    bool is_changed = false;  // By this rank, since it was unified or loaded.
  };
  // Collective. Changes nothing. Among ranks with an equal claim, `preferred` is chosen.
  std::vector<Choice> choose(int preferred) const;

  // Collective. Gives every rank rank 0's buffers, on the world's device.
  void start();
  // Collective. Gives every rank the chosen buffers.
  void unify_buffers(int preferred);

 private:
  struct Entry {
    NamedTensor named;
    bool is_buffer;
    std::uint32_t checksum = 0;  // When it was last unified or loaded.
    bool was_chosen = true;      // Whether that version stood for all.
  };

  // Collective.
  at::Tensor version_of(int root, const at::Tensor& mine) const;

  Runtime& runtime_;
  std::vector<Entry> entries_;
  std::int64_t steps_ = 0;
  std::int64_t last_trained_ = 0;  // The step of this rank's last backward, from 1.
};

}  // namespace lockstep::internal
