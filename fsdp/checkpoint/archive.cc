#include "lockstep/fsdp/checkpoint/archive.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <torch/nn/module.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/control/progress.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/saving/paced_write.h"
#include "lockstep/fsdp/transfer/assemble.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, at::Tensor>;

constexpr std::string_view kZipMagic = "PK\3\4";
constexpr int kMaxDepth = 256;

void collect(const std::string& name, const c10::IValue& value, int depth, Tensors& tensors) {
  TORCH_CHECK(depth < kMaxDepth, "its modules are nested over ", kMaxDepth, " deep");
  if (value.isTensor() && value.toTensor().defined()) tensors[name] = value.toTensor().detach();
  if (!value.isObject()) return;
  const c10::ivalue::Object& object = value.toObjectRef();
  for (std::size_t slot = 0; slot < object.slots().size(); ++slot) {
    collect(join_path(name, object.type()->getAttributeName(slot)), object.getSlot(slot), depth + 1,
            tensors);
  }
}

Tensors read_archive(const fs::path& path) {
  Tensors tensors;
  try {
    torch::serialize::InputArchive archive;
    archive.load_from(path.string(), at::kCPU);
    for (const std::string& key : archive.keys()) {
      c10::IValue value;
      archive.read(key, value);
      collect(key, value, 0, tensors);
    }
  } catch (const c10::Error& error) {
    fail_damaged(path, absl::StrCat("it is not what libtorch's torch::save writes for a module. If "
                                    "Python saved it, convert it to safetensors. libtorch says: ",
                                    error.what_without_backtrace()));
  }
  // That is how a tensor registered as undefined, such as a missing bias, comes back.
  std::erase_if(tensors, [](const auto& item) { return !item.second.has_storage(); });
  return tensors;
}

// What to store in place of a module's own tensors.
using Masters = std::map<const c10::TensorImpl*, at::Tensor>;

// As Module::save does.
void fill(torch::serialize::OutputArchive& archive, const torch::nn::Module& module,
          const Masters& masters) {
  const auto stored = [&](const at::Tensor& own) {
    const auto master = masters.find(own.unsafeGetTensorImpl());
    return master == masters.end() ? own : master->second;
  };
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    archive.write(item.key(), stored(item.value()));
  }
  for (const auto& item : module.named_buffers(/*recurse=*/false)) {
    archive.write(item.key(), stored(item.value()), /*is_buffer=*/true);
  }
  for (const auto& child : module.named_children()) {
    if (!child.value()->is_serializable()) continue;
    torch::serialize::OutputArchive nested(archive.compilation_unit());
    fill(nested, *child.value(), masters);
    archive.write(child.key(), nested);
  }
}

// torch::load into the plain module would pass over the adapters.
void merge_adapters(const Layout& layout, Masters& masters) {
  const auto values = [&](int index) -> at::Tensor& {
    return masters.at(layout.parameters[index].tensor.unsafeGetTensorImpl());
  };
  for (const int index : all_indices(layout.parameter_count())) {
    const std::optional<Adapter>& adapter = layout.parameters[index].adapter;
    if (!adapter) continue;
    const at::Tensor b = values(adapter->b).detach();
    values(index) = values(index).add(adapter->update(values(adapter->a), b)).detach();
    values(adapter->b) = b.mul(0).requires_grad_();
  }
}

void refuse_to_replace_finite(const fs::path& path, const Layout& layout, const Masters& masters) {
  if (std::error_code error; !fs::exists(path, error)) return;
  std::optional<Tensors> earlier;
  for (const Parameter& parameter : layout.parameters) {
    if (is_finite(masters.at(parameter.tensor.unsafeGetTensorImpl()))) continue;
    if (!earlier) earlier = read_archive(path);
    if (earlier->contains(parameter.name) && !is_finite(earlier->at(parameter.name))) continue;
    throw Error(absl::StrCat("cannot save to '", path.string(), "': '", parameter.name,
                             "' is not finite, and would replace weights that are"));
  }
}

void replace_file(torch::serialize::OutputArchive& archive, const fs::path& name) {
  struct stat earlier{};
  const bool exists = stat(name.c_str(), &earlier) == 0;
  // A symbolic link stays, and its target is replaced.
  const fs::path path = exists ? fs::canonical(name) : name;
  const fs::path unfinished = fs::path(path) += ".lockstep-draft";
  const absl::Cleanup tidy = [&] {
    std::error_code ignored;
    fs::remove(unfinished, ignored);
  };
  const File file(unfinished, O_WRONLY | O_CREAT | O_TRUNC,
                  exists ? S_IRUSR | S_IWUSR : DEFFILEMODE);
  if (exists) {
    // The group's rights are for that group alone.
    const bool keeps_group = fchown(file.descriptor(), -1, earlier.st_gid) == 0;
    fchmod(file.descriptor(), earlier.st_mode & (keeps_group ? ACCESSPERMS : S_IRWXU | S_IRWXO));
  }
  // libtorch's writer ends the process if a write fails while it is closing.
  std::exception_ptr failure;
  std::int64_t offset = 0;
  archive.save_to([&](const void* data, std::size_t size) {
    try {
      if (!failure && data != nullptr) {
        write_paced(file, {static_cast<const char*>(data), size}, offset);
      }
    } catch (const Error&) {
      failure = std::current_exception();
    }
    offset += static_cast<std::int64_t>(size);
    return size;
  });
  if (failure) std::rethrow_exception(failure);
  file.sync();
  rename_path(unfinished, path);
  sync_folder(path.parent_path());
}

}  // namespace

bool is_archive(const fs::path& path) {
  // Eight bytes that start so would be a safetensors header beyond the limit.
  const File file = File::open_to_read(path);
  return file.size() >= std::ssize(kZipMagic) && file.read(0, kZipMagic.size()) == kZipMagic;
}

TensorStore open_archive(Runtime& runtime, const fs::path& path) {
  Tensors values;
  all_or_none(runtime, [&] {
    if (runtime.rank() == 0) values = read_archive(path);
  });
  std::vector<std::string> lines;
  for (auto& [name, tensor] : values) {
    tensor = tensor.contiguous();
    lines.push_back(encode(name, tensor.scalar_type(), tensor.sizes().vec()));
  }
  std::vector<StoredTensor> listed;
  for (const std::string& line : decode<std::vector<std::string>>(
           runtime.channel().any(runtime.rank() == 0 ? encode(lines) : "", "an archive"))) {
    StoredTensor& tensor = listed.emplace_back();
    WireReader(line).read(tensor.name, tensor.dtype, tensor.shape);
    tensor.file = path;
  }
  TensorStore store(path, std::move(listed), std::move(values));
  store.leave_to_rank_zero();
  return store;
}

void write_archive(const torch::nn::Module& module, ModelState& model, const fs::path& path) {
  Runtime& runtime = model.context.runtime;
  const Layout& layout = model.context.layout;
  all_or_none(runtime, [&] {
    model.context.require_values();
    model.module.require_same_tensors();
    for (const auto& item : module.named_parameters()) {
      if (is_paged(item.value())) layout.index_of(item.value(), "save_archive");
    }
  });
  Masters masters;
  for (int i = 0; i < layout.parameter_count(); ++i) {
    const Parameter& parameter = layout.parameters[i];
    const at::Tensor values = assemble(model.context, i, layout.shard_of(i));
    report_progress();
    if (runtime.rank() != 0) continue;
    masters[parameter.tensor.unsafeGetTensorImpl()] =
        values.cpu().detach().requires_grad_(parameter.tensor.requires_grad());
  }
  if (runtime.rank() == 0) merge_adapters(layout, masters);
  // On the CPU like the masters, or every rank that loads the file would put them on rank 0's GPU.
  const std::vector<NamedTensor> local = model.local_tensors.list();
  const std::vector<LocalTensors::Choice> choices = model.local_tensors.choose(0);
  for (std::size_t i = 0; i < local.size(); ++i) {
    masters[local[i].tensor.unsafeGetTensorImpl()] =
        choices[i].chosen.tensor.cpu().detach().requires_grad_(local[i].tensor.requires_grad());
  }
  all_or_none(runtime, [&] {
    if (runtime.rank() != 0) return;
    refuse_to_replace_finite(path, layout, masters);
    torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
    fill(archive, module, masters);
    replace_file(archive, path);
  });
}

}  // namespace lockstep::internal
