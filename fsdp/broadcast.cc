#include "lockstep/fsdp/broadcast.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <algorithm>
#include <sstream>
#include <string>

#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/libtorch/module_tree.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/optim/hyperparameters.h"
#include "lockstep/fsdp/optim/optimizer.h"

namespace lockstep {
namespace {

std::string broadcast_bytes(std::string bytes, const World& world, int root, CallSite site) {
  const at::Tensor size = at::empty({}, at::kLong).fill_(static_cast<std::int64_t>(bytes.size()));
  world.broadcast(size, root, site);
  bytes.resize(size.item<std::int64_t>());
  world.broadcast(at::from_blob(bytes.data(), {size.item<std::int64_t>()}, at::kByte), root, site);
  return bytes;
}

std::string archive_of(const torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  return std::move(stream).str();
}

}  // namespace

void broadcast_parameters(const torch::nn::Module& module, const World& world, int root,
                          CallSite site) {
  for (const auto& tensors : {internal::parameters_of(module), internal::buffers_of(module)}) {
    for (const internal::NamedTensor& named : tensors) {
      if (!internal::is_paged(named.tensor)) world.broadcast(named.tensor, root, site);
    }
  }
}

void broadcast_optimizer_state(torch::optim::Optimizer& optimizer, const World& world, int root,
                               CallSite site) {
  const bool is_sharded = dynamic_cast<const Optimizer*>(&optimizer) != nullptr;
  std::vector<std::vector<double>> options;
  std::optional<c10::Device> device;
  for (auto& group : optimizer.param_groups()) {
    options.push_back(internal::read_hyperparameters(group.options()));
    if (!group.params().empty()) device = group.params().front().device();
  }
  const bool may_be_root = root == world.rank() || root == kFirstActiveRank;
  const std::string state = !is_sharded && may_be_root ? archive_of(optimizer) : "";
  const std::string bytes = broadcast_bytes(internal::encode(options) + state, world, root, site);
  const std::vector<std::vector<double>> mine = options;
  internal::WireReader(bytes).read(options);
  const auto count = [](const std::vector<double>& values) { return values.size(); };
  if (!std::ranges::equal(options, mine, {}, count, count)) {
    throw Error(
        "broadcast_optimizer_state needs the same kind of optimizer and groups on every rank");
  }
  if (!is_sharded) {
    const std::size_t header = internal::encode(options).size();
    torch::serialize::InputArchive archive;
    archive.load_from(bytes.data() + header, bytes.size() - header, device);
    optimizer.state().clear();
    optimizer.load(archive);
  }
  for (std::size_t i = 0; i < options.size(); ++i) {
    internal::write_hyperparameters(optimizer.param_groups()[i].options(), options[i]);
  }
}

}  // namespace lockstep
