// Random chains of operators, once on whole tensors and once on cut ones.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/utils.h>
#include <algorithm>
#include <numeric>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/dice.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

namespace autograd = torch::autograd;

struct Cube : autograd::Function<Cube> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    return x.pow(3) / 8;
  }
  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    return {gradients[0] * context->get_saved_variables()[0].square() * 3 / 8};
  }
};

// Its draws depend on its seed and on shapes alone.
class Chain {
 public:
  Chain(std::uint64_t seed, const TestModel& model, const Batch& batch, const at::Tensor& leaf)
      : dice_(seed), model_(model), device_(leaf.device()) {
    tensors.push_back(batch.cut(leaf) * 1);
    tensors.push_back(layer("wide", tensors[0]) * 1);
    for (int i = 0; i < 8; ++i) {
      const at::Tensor x =
          tensors[tensors.size() - 1 - dice_.below(std::min<unsigned>(3, tensors.size()))];
      if (x.dim() == 0 || x.dim() > 5 || x.numel() > 4000) continue;
      const int kind = dice_.below(5);
      const int which = dice_.below(kind == 0 ? 4 : kind < 3 ? 12 : 22);
      const std::int64_t dimension = dice_.below(x.dim());
      text += c10::str(kind == 0  ? " write"
                       : kind < 3 ? " view"
                                  : " compute",
                       which, x.sizes(), dimension);
      if (kind == 0) {
        write(which, x, dimension);
      } else {
        tensors.push_back(kind < 3 ? view(which, x, dimension) : compute(which, x, dimension));
      }
    }
  }

  at::Tensor loss() {
    at::Tensor sum = tensors[0].sum();
    for (const at::Tensor& each : tensors) sum = sum + (each * like(each.sizes())).sum();
    return sum;
  }

  std::vector<at::Tensor> tensors;
  std::string text;

 private:
  at::Tensor like(at::IntArrayRef sizes) { return random_values(sizes, dice_.seed()).to(device_); }
  at::Tensor layer(const std::string& name, const at::Tensor& x) const {
    return at::linear(x, model_.parameter(name + ".weight"), model_.parameter(name + ".bias"));
  }
  // An earlier tensor of that shape.
  at::Tensor partner(const at::Tensor& x) {
    std::vector<at::Tensor> alike = tensors;
    std::erase_if(alike, [&](const at::Tensor& each) { return each.sizes() != x.sizes(); });
    return alike[dice_.below(alike.size())];
  }

  at::Tensor view(int which, const at::Tensor& x, std::int64_t dimension) {
    const std::int64_t size = x.size(dimension);
    const std::int64_t other = dice_.below(x.dim());
    switch (which) {
      case 0:
        return x.transpose(dimension, other);
      case 1:
        return x.movedim(dimension, other);
      case 2:
        return x.unsqueeze(dimension);
      case 3:
        return x.flatten(std::min(dimension, other), std::max(dimension, other));
      case 4:
        return x.unflatten(dimension, {std::gcd<std::int64_t>(size, 2 + dice_.below(3)), -1});
      case 5:
        return x.select(dimension, dice_.below(size));
      case 6:
        return x.slice(dimension, dice_.below(size), size, 1 + dice_.below(2));
      case 7:
        return x.chunk(2 + dice_.below(2), dimension).back();
      case 8:
        return x.reshape({size, -1});
      case 9:
        return x.contiguous();
      case 10:
        return x.unsqueeze(dimension).expand_as(
            like(x.unsqueeze(dimension).repeat_interleave(2, dimension).sizes()));
      default:
        return x.detach();
    }
  }

  at::Tensor compute(int which, const at::Tensor& x, std::int64_t dimension) {
    const std::int64_t size = x.size(dimension);
    const auto indices = [&](at::IntArrayRef sizes) {
      return like(sizes).abs().mul(100).to(at::kLong).remainder(size);
    };
    switch (which) {
      case 0:
        return x + partner(x);
      case 1:
        return x.sin() * partner(x).cos();
      case 2:
        return 1 - x;
      case 3:
        return x * like(x.sizes().slice(dimension));
      case 4:
        return at::where(x.gt(0.1), x, partner(x));
      case 5:
        return x.softmax(dimension) * 1;
      case 6:
        return x.sum(dimension, dice_.one_in(2));
      case 7:
        return x.mean(dimension, dice_.one_in(2));
      case 8:
        return x.logsumexp(dimension, true) + x;
      case 9:
        return at::cat({x, partner(x)}, dimension);
      case 10:
        return at::stack({x, partner(x)}, dimension);
      case 11:
        return x.cumsum(dimension).roll(1, dimension);
      case 12:
        return x.index_select(dimension, indices({3}));
      case 13:
        return x.gather(dimension, indices(x.sizes()));
      case 14:
        return at::layer_norm(x, x.size(-1), like(x.size(-1)), {}, 0.1);
      case 15:
        return x.matmul(like({x.size(-1), 8}));
      case 16:
        return x.dim() < 2 ? x.dot(x)
                           : (dice_.one_in(2) ? x.matmul(partner(x).mT())
                                              : at::einsum("...ik,...jk->...ij", {x, partner(x)})) /
                                 8;
      case 17:
        return Cube::apply(x.sin());
      case 18:
        return x.dim() < 2 ? x.clone()
                           : at::cross_entropy_loss(x.movedim(dimension, 1),
                                                    indices(x.select(dimension, 0).sizes()), {},
                                                    dice_.below(3), /*ignore_index=*/0,
                                                    /*label_smoothing=*/0.1 * dice_.below(2))
                                 .nan_to_num();
      case 19:
        return at::mse_loss(x, partner(x), dice_.below(3));
      default:
        return x.size(-1) == 8    ? layer("wide", x)
               : x.size(-1) == 12 ? layer("second", x)
                                  : x.flip(dimension);
    }
  }

  void write(int which, const at::Tensor& x, std::int64_t dimension) {
    const at::Tensor other = partner(x).clone();
    switch (which) {
      case 0:
        x.mul_(0.5);
        break;
      case 1:
        x.add_(other);
        break;
      case 2:
        x.select(dimension, dice_.below(x.size(dimension))).fill_(3);
        break;
      default:
        x.narrow(dimension, 0, 1).copy_(other.narrow(dimension, x.size(dimension) - 1, 1));
    }
  }

  Dice dice_;
  const TestModel& model_;
  c10::Device device_;
};

template <typename Body>
bool is_allowed(const Body& body) {
  try {
    body();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

// Returns whether libtorch allows all of it, as it does not with many a write.
bool compare(const Twins& twins, std::uint64_t seed) {
  const auto& [plain, model, sharded] = twins;
  Dice dice(seed);
  const at::Tensor values =
      random_values({1 + dice.below(6), 2 + dice.below(6), 8}, seed).to(sharded.world().device());
  const at::Tensor whole_leaf = values.clone().requires_grad_();
  std::optional<Chain> expected;
  at::Tensor loss;
  if (!is_allowed([&] { loss = expected.emplace(seed, plain, Batch(), whole_leaf).loss(); }))
    return false;
  SCOPED_TRACE(c10::str("seed ", seed, ":", expected->text));

  const at::Tensor leaf = values.clone().requires_grad_();
  const std::int64_t dimension = dice.below(3);
  Chain chain(seed, model,
              {.cut = [&](const at::Tensor& x) { return twins.sharded.cut_tokens(x, dimension); }},
              leaf);
  const at::Tensor cut_loss = chain.loss();
  for (std::size_t i = 0; i < chain.tensors.size(); ++i)
    EXPECT_TRUE(is_close(whole(chain.tensors[i]), expected->tensors[i], 1e-9)) << i;

  plain.zero_grad();
  model.zero_grad();
  if (!is_allowed([&] { loss.backward(); })) return false;
  cut_loss.backward();
  EXPECT_TRUE(is_close(leaf.grad(), whole_leaf.grad(), 1e-9));
  for (const char* name : {"wide.weight", "wide.bias", "second.weight", "second.bias"}) {
    if (const at::Tensor gradient = plain.parameter(name).grad(); gradient.defined()) {
      EXPECT_TRUE(is_close(sharded.full_gradient(model.parameter(name)), gradient, 1e-9)) << name;
    }
  }
  return true;
}

class Chains : public ::testing::TestWithParam<std::pair<int, int>> {};
INSTANTIATE_TEST_SUITE_P(ContextByTensor, Chains,
                         ::testing::Values(std::pair(2, 1), std::pair(3, 1), std::pair(1, 2),
                                           std::pair(1, 3), std::pair(2, 2)));

TEST_P(Chains, EqualTheWholeOnes) {
  const auto [context, tensor] = GetParam();
  const int runs = runs_or(60);
  const auto body = [&](const World& world) {
    for (const bool sequence_parallel : {true, false}) {
      const Twins twins = make_twins(
          world, [&] { return make_cut({sequence_parallel ? 1 : 2, sequence_parallel}); },
          [&](ShardOptions& options) {
            options.mesh(Mesh(world, {{"context", context}, {"tensor", tensor}}));
          });
      int compared = 0;
      for (int run = sequence_parallel ? 0 : 1; run < runs; run += 2) {
        const std::uint64_t seed = (100 * run) + (10 * context) + tensor;
        const auto chain = [&] { compared += compare(twins, seed) ? 1 : 0; };
        ASSERT_TRUE(succeeds(chain)) << "seed " << seed;
      }
      EXPECT_GT(compared, runs / 5);
    }
  };
  expect_success(launch_world({context * tensor, std::chrono::seconds(120 + runs)}, body));
}

// libtorch keeps a copy of such an input for backward, though a rank's part of it needs none.
TEST_P(Chains, ATransposedInputMayBeOverwrittenAfterItsLayer) {
  const auto [context, tensor] = GetParam();
  const auto body = [&](const World& world) {
    const Twins twins = make_twins(
        world, [] { return make_cut({1, /*sequence_parallel=*/false}); },
        [&](ShardOptions& options) {
          options.mesh(Mesh(world, {{"context", context}, {"tensor", tensor}}));
        });
    const at::Tensor values =
        random_values({5, std::max(context, 2), 8}, 1).to(world.device()).requires_grad_();
    const auto run = [](const TestModel& model, const at::Tensor& input) {
      const at::Tensor transposed = (input * 2).transpose(0, 1);
      const at::Tensor output = at::linear(transposed, model.parameter("wide.weight"));
      transposed.zero_();
      output.square().sum().backward();
    };
    run(twins.plain, values);
    run(twins.model, twins.sharded.cut_tokens(values, 1));
    EXPECT_TRUE(is_close(twins.sharded.full_gradient(twins.model.parameter("wide.weight")),
                         twins.plain.parameter("wide.weight").grad(), 1e-9));
  };
  expect_success(launch_world({context * tensor}, body));
}

TEST(Reshape, CopiesWhateverItWouldCopyWithoutACut) {
  const auto body = [](const World& world) {
    const Twins twins = make_twins(
        world, [] { return make_cut({1, /*sequence_parallel=*/false}); },
        [&](ShardOptions& options) { options.mesh(Mesh(world, {{"context", 2}})); });
    const at::Tensor values = random_values({2, 2, 4, 8}, 1).to(world.device());
    const at::Tensor strided = (twins.sharded.cut_tokens(values, 2) * 2).select(1, 0);
    // A rank's part has two rows before and after, so it could be viewed in its new shape.
    strided.reshape({4, 16}).zero_();
    EXPECT_TRUE(is_close(whole(strided), values.select(1, 0) * 2, 0));

    // This gathers, and its result is still transposed in memory.
    const at::Tensor flipped = strided.transpose(1, 2).flip(2);
    flipped.flatten().zero_();
    EXPECT_TRUE(is_close(whole(flipped), values.select(1, 0).transpose(1, 2).flip(2) * 2, 0));
  };
  expect_success(launch_world({2}, body));
}

}  // namespace
}  // namespace lockstep::testing
