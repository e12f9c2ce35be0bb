#include <torch/nn/module.h>
#include <torch/serialize.h>

#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/offload/io/file.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Tensors = std::map<std::string, at::Tensor>;

class Weights : public ScratchTest {
 protected:
  // Collective.
  fs::path store(const World& world, const Tensors& tensors) const {
    std::vector<internal::TensorInfo> infos;
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      infos.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
      data += internal::bytes_of(tensor.contiguous());
    }
    world.barrier();
    if (world.rank() == 0) {
      write_bytes(folder_ / "model.safetensors", internal::safetensors_header(infos) + data);
    }
    world.barrier();
    return folder_ / "model.safetensors";
  }
};

// Gives the reference other values, which every floating-point dtype can hold, and returns them.
Tensors change(const TestModel& plain) {
  const c10::AutoGradMode no_grad(false);
  Tensors tensors;
  std::uint64_t seed = 0;
  for (const auto& named : {plain.module->named_parameters(), plain.module->named_buffers()}) {
    for (const auto& item : named) {
      if (!item.value().defined()) continue;
      item.value().copy_(random_values(item.value().sizes(), ++seed).mul(8).round().abs().div(8));
    }
    for (const auto& item : named) {
      if (item.value().defined()) tensors[item.key()] = item.value().detach().cpu().clone();
    }
  }
  return tensors;
}

void expect_same(const TestModel& actual, const TestModel& expected) {
  expect_same_weights(actual, expected, 0);
  for (std::size_t i = 0; i < actual.buffers().size(); ++i) {
    EXPECT_TRUE(is_close(actual.buffers()[i], expected.buffers()[i]));
  }
}

TEST_F(Weights, LoadFromEveryFloatingDtype) {
  on_ranks(3, [&](const World& world) {
    for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
      for (const auto factory : {make_convolutional, make_odd_shapes}) {
        const Twins twins = make_twins(world, factory);
        Tensors tensors = change(twins.plain);
        for (auto& [name, tensor] : tensors) {
          if (tensor.is_floating_point()) tensor = tensor.to(dtype);
        }
        store(world, tensors);
        const WeightReport report = load_weights(twins.sharded, folder_);
        EXPECT_THAT(report.missing, IsEmpty());
        expect_same(twins.model, twins.plain);
      }
    }
  });
}

TEST_F(Weights, EachRankReadsLittleMoreThanItsShare) {
  once_on_ranks(4, [&](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(2, 256); });
    const fs::path file = store(world, change(twins.plain));
    std::size_t total = 0;
    internal::set_io_fault([&](internal::IoCall, const fs::path&, std::size_t& bytes) {
      total += bytes;
      return 0;
    });
    load_weights(twins.sharded, file);
    EXPECT_NEAR(total, fs::file_size(file) / 4.0, 2000);
    expect_same(twins.model, twins.plain);
  });
}

TEST_F(Weights, AreRenamedTransposedSkippedAndListed) {
  once_on_ranks(2, [&](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(2, 40); });
    Tensors tensors;
    for (const auto& [name, tensor] : change(twins.plain)) tensors["net." + name] = tensor.t();
    tensors["net.extra"] = tensors["mask"] = tensors["net.1.bias"];
    const auto bias = tensors.extract("net.1.bias");
    WeightOptions options;
    options.rename([](const std::string& name) {
      return name == "mask" ? std::nullopt : std::optional(name.substr(4));
    });
    options.transpose([](const std::string& name) { return name.ends_with("weight"); });
    const fs::path file = store(world, tensors);
    EXPECT_THAT(
        [&] { load_weights(twins.sharded, file, options); },
        throws("model.safetensors' does not match the model. Missing: 1.bias. Unexpected: extra."));
    const WeightReport report = load_weights(twins.sharded, file, options.strict(false));
    EXPECT_THAT(report.missing, ElementsAre("1.bias"));
    EXPECT_THAT(report.unexpected, ElementsAre("extra"));
    load_weights(twins.sharded, store(world, {{"net.1.bias", bias.mapped()}}), options);
    expect_same(twins.model, twins.plain);
  });
}

TEST_F(Weights, ThatAreTiedNeedAnyOneNameAndOneValue) {
  once_on_ranks(2, [&](const World& world) {
    const Twins twins = make_twins(world, make_tied);
    Tensors tensors = change(twins.plain);
    const auto named = twins.plain.module->named_parameters();
    std::string first;
    for (const auto& a : named) {
      for (const auto& b : named) {
        if (first.empty() && a.key() != b.key() && a.value().is_same(b.value())) first = a.key();
      }
    }
    load_weights(twins.sharded, store(world, tensors));
    tensors.at(first).add_(1);
    EXPECT_THAT([&] { load_weights(twins.sharded, store(world, tensors)); },
                throws("different values"));
    tensors.erase(first);
    load_weights(twins.sharded, store(world, tensors));
    expect_same(twins.model, twins.plain);
  });
}

TEST_F(Weights, ThatDoNotFitChangeNothing) {
  once_on_ranks(2, [&](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(2, 8); });
    Tensors tensors = change(make_mlp(2, 8));
    const auto load = [&] { load_weights(twins.sharded, folder_); };
    EXPECT_THAT(load, throws("has neither model.safetensors nor"));
    tensors["1.weight"] = tensors["1.weight"].to(at::kChar);
    store(world, tensors);
    EXPECT_THAT(load, throws("holds '1.weight' as Char"));
    tensors["1.weight"] = random_values({4, 16}, 1);
    store(world, tensors);
    EXPECT_THAT(load, throws("holds '1.weight' with shape [4, 16], where [8, 8] is needed"));
    expect_same(twins.model, twins.plain);
  });
}

TEST_F(Weights, OfACheckpointAreChecked) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun run(world);
    run.checkpointer.save(folder_ / "saved");
    run.train_to(1);
    load_weights(run.twins.sharded, folder_ / "saved");
    expect_same(run.twins.model, run.twins.plain);
    const fs::path file = folder_ / "saved/model-00002-of-00002.safetensors";
    if (world.rank() == 0) {
      std::string bytes = read_bytes(file);
      bytes.back() ^= 1;
      write_bytes(file, bytes);
    }
    EXPECT_THAT([&] { load_weights(run.twins.sharded, folder_ / "saved"); }, throws(file));
  });
}

TEST_F(Weights, PassThroughLibtorchsArchivesBothWays) {
  on_ranks(3, [&](const World& world) {
    for (const auto factory : {make_convolutional, make_tied, make_gpt, make_transformer_encoder}) {
      // The archive must hold the masters, and not these.
      const Twins twins = make_twins(world, factory, [](ShardOptions& options) {
        options.mixed_precision(MixedPrecisionPolicy().param_dtype(at::kBFloat16));
      });
      change(twins.plain);
      for (const at::Tensor& parameter : twins.plain.parameters()) parameter.detach().add_(1e-7);
      if (world.rank() == 0) torch::save(twins.plain.module, folder_ / "in.pt");
      load_weights(twins.sharded, folder_ / "in.pt");
      save_archive(*twins.model.module, twins.sharded, folder_ / "out.pt");
      TestModel loaded = factory();
      torch::load(loaded.module, folder_ / "out.pt");
      expect_same(loaded, twins.plain);
    }
  });
}

TEST_F(Weights, InArchivesFailOnEveryRankAndKeepTheOldFile) {
  once_on_ranks(2, [&](const World& world) {
    const Twins twins = make_twins(world, make_gpt);
    const fs::path file = folder_ / "model.pt";
    save_archive(*twins.model.module, twins.sharded, file);
    const std::string good = read_bytes(file);
    internal::set_io_fault([](internal::IoCall call, const fs::path&, std::size_t&) {
      return call == internal::IoCall::kWrite ? ENOSPC : 0;
    });
    EXPECT_THAT([&] { save_archive(*twins.model.module, twins.sharded, file); },
                throws("No space"));
    EXPECT_THAT(names_in(folder_), ElementsAre("model.pt"));
    EXPECT_TRUE(read_bytes(file) == good);
    world.barrier();
    if (world.rank() == 0) fs::resize_file(file, good.size() / 2);
    EXPECT_THAT([&] { load_weights(twins.sharded, file); }, throws("model.pt' is damaged"));
  });
}

}  // namespace
}  // namespace lockstep::testing
