// Horovod's start-up helpers, for models and optimizers that Lockstep does not shard. Sharded ones
// are the same on all ranks by construction, and may be passed too.
#pragma once

#include "lockstep/collectives/world.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn
namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace lockstep {

/// Collective. Gives every active rank the buffers and unsharded parameters of `root`.
void broadcast_parameters(const torch::nn::Module& module, const World& world, int root = 0,
                          CallSite site = CallSite::current());

/// Collective. Gives every active rank the options of `root`'s groups and, for a stock optimizer,
/// its state.
void broadcast_optimizer_state(torch::optim::Optimizer& optimizer, const World& world, int root = 0,
                               CallSite site = CallSite::current());

}  // namespace lockstep
