#include "lockstep/fsdp/optim/own_options.h"

#include <torch/serialize/archive.h>
#include <cstdint>
#include <sstream>
#include <utility>

#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/optim/stock_state.h"

namespace lockstep::internal {
namespace {

bool has_own_serialize(const OptionsType& type) {
  const std::type_info* saver = type.saver.type;
  return saver == nullptr ||
         (*saver != typeid(torch::optim::OptimizerOptions) && !is_stock(*saver));
}

}  // namespace

std::string read_own_options(const torch::optim::OptimizerOptions& options,
                             const OptionsType& type) {
  if (!has_own_serialize(type)) return "";
  torch::serialize::OutputArchive archive;
  options.serialize(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

void write_own_options(torch::optim::OptimizerOptions& options, const std::string& bytes) {
  if (bytes.empty()) return;
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size());
  options.serialize(archive);
}

std::string memory_of(const torch::optim::OptimizerOptions& options, const OptionsType& type) {
  const void* object = dynamic_cast<const void*>(&options);
  return encode(reinterpret_cast<std::uintptr_t>(object)) +
         std::string(static_cast<const char*>(object),
                     typeid(options) == *type.type ? type.bytes : 0);
}

std::string opaque_memory_of(torch::optim::OptimizerOptions& options, const OptionsType& type) {
  if (is_stock(*type.type) || has_own_serialize(type)) return "";
  const double lr = options.get_lr();
  options.set_lr(0);
  std::string memory = memory_of(options, type);
  options.set_lr(lr);
  return memory;
}

}  // namespace lockstep::internal
