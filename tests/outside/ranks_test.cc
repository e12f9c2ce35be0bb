#include <torch/nn/modules/linear.h>

#include "lockstep/lockstep.h"
#include "lockstep/testing.h"

#if __has_include(<gloo/declarations.h>)
#error "Lockstep's stand-ins for Gloo's headers have reached a user"
#endif

// Bazel links a test dynamically, so this also shows that the pager is still registered.
TEST(Outside, GradientsAreAveraged) {
  lockstep::testing::run_on_ranks([](const lockstep::World& world) {
    torch::nn::Linear model(1, 3);
    const auto sharded = lockstep::fully_shard(*model, world);
    model(torch::full({1}, 10.0 + world.rank())).sum().backward();
    EXPECT_TRUE(sharded.full_gradient(model->weight).equal(torch::full({3, 1}, 10.5)));
  });
}
