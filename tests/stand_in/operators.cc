// libtorch's operators on the stand-in: each is one launch of the CPU's kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "lockstep/tests/stand_in/gpu.h"
#include "lockstep/tests/stand_in/tensors.h"

namespace lockstep::stand_in {
namespace {

constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

// The host needs their result, or its size.
constexpr std::array kSynchronising = {"aten::_local_scalar_dense",
                                       "aten::equal",
                                       "aten::nonzero",
                                       "aten::masked_select",
                                       "aten::bincount",
                                       "aten::_unique",
                                       "aten::_unique2",
                                       "aten::unique_consecutive"};

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator(), kCudaKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kCudaKeys,
                                           c10::dtype_or_default(dtype));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's own signature.
const at::Tensor& resize_tensor(const at::Tensor& tensor, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (tensor.sizes() != sizes) impl.set_sizes_contiguous(sizes);
  if (format) impl.empty_tensor_restride(*format);
  const std::size_t size = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const c10::Storage& storage = tensor.storage();
  if (tensor.numel() == 0 || size <= storage.nbytes()) return tensor;
  const c10::DeviceGuard guard(tensor.device());
  c10::DataPtr larger = device_allocator().allocate(size);
  if (storage.nbytes() > 0) {
    device_allocator().copy_data(larger.get(), storage.data(), storage.nbytes());
  }
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(size);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// Only a plain copy of pinned memory is sure not to make the host wait.
at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return to;
  const Gpu::Handle gpu = Gpu::get();
  gpu->launch();
  const bool crosses_bus = to.is_cuda() != from.is_cuda();
  const at::Tensor& host = to.is_cuda() ? from : to;
  const bool is_asynchronous = crosses_bus && non_blocking && host.is_contiguous() &&
                               to.dtype() == from.dtype() && gpu->is_pinned(host.const_data_ptr());
  if (is_asynchronous) {
    gpu->use(bytes_of(host), /*writes=*/!to.is_cuda(), "a copy");
  } else if (crosses_bus) {
    gpu->make_host_wait(gpu->clock_of(this_thread().stream));
  }
  const at::Tensor source = use(from, /*writes=*/false, "a copy");
  use(to, /*writes=*/true, "a copy").copy_(source);
  if (crosses_bus) gpu->counts().bus_bytes += static_cast<std::int64_t>(host.nbytes());
  if (is_asynchronous) gpu->leave_in_flight(bytes_of(host), /*written=*/!to.is_cuda());
  return to;
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  Gpu::get()->record_stream(flip(tensor.storage().data()), static_cast<int>(stream.id()));
}

template <typename Change>
void change_tensors(c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList()) {
    value = c10::fmap(value.toTensorVector(), change);
  } else if (value.isOptionalTensorList()) {
    value = c10::fmap(value.toOptionalTensorVector(), [&](const std::optional<at::Tensor>& item) {
      return item ? std::optional(change(*item)) : item;
    });
  }
}

bool needs_no_bytes(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !alias->isWrite()) || schema.name() == "aten::set_" ||
         schema.name() == "aten::is_set_to";
}

// One call of an operator, whose arguments are on top of the stack.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), name_(op.schema().name()), stack_(stack) {}

  void run() {
    const Gpu::Handle gpu = Gpu::get();
    gpu->launch();
    const std::vector<c10::Argument>& formal = op_.schema().arguments();
    const std::span<c10::IValue> arguments = std::span(stack_).last(formal.size());
    for (std::size_t i = 0; i < formal.size(); ++i) move_to_host(arguments[i], formal[i]);
    {
      // What the CPU's kernel calls is none of autograd's business, or autocast's.
      const c10::impl::ExcludeDispatchKeyGuard plain(
          c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
          c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::ADInplaceOrView));
      op_.redispatchBoxed(kCpuKeys, &stack_);
    }
    const c10::OptionalDeviceGuard guard(device_);
    for (const auto& [device, host] : written_) {
      if (device.sizes() == host.sizes()) continue;
      use(resize_tensor(device, host.sizes(), {}), /*writes=*/true, name_).copy_(host);
    }
    for (c10::IValue& result : std::span(stack_).last(op_.schema().returns().size())) {
      change_tensors(result, [this](const at::Tensor& host) { return move_to_device(host); });
    }
    if (std::ranges::count(kSynchronising, name_) > 0) {
      gpu->make_host_wait(gpu->clock_of(this_thread().stream));
    }
  }

 private:
  void move_to_host(c10::IValue& argument, const c10::Argument& formal) {
    if (argument.isDevice()) {
      device_ = argument.toDevice();
      argument = c10::Device(c10::kCPU);
    }
    if (argument.isNone() && formal.name() == "generator") argument = device_generator();
    const bool writes = formal.alias_info() != nullptr && formal.alias_info()->isWrite();
    change_tensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      const bool may_be_on_host =
          (tensor.dim() == 0 && !writes) || (argument.isList() && formal.name() == "indices");
      TORCH_CHECK(tensor.is_cuda() || may_be_on_host,
                  "Expected all tensors to be on the same device, but ", name_, " got ",
                  formal.name(), " on ", tensor.device());
      if (tensor.is_cuda()) device_ = tensor.device();
      at::Tensor host = use(tensor, writes, name_);
      if (writes) written_.emplace_back(tensor, host);
      return host;
    });
  }

  at::Tensor move_to_device(const at::Tensor& result) const {
    for (const auto& [device, host] : written_) {
      if (host.is_same(result)) return device;
    }
    return result_on_device(result, name_);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // On the device, and on the host.
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (needs_no_bytes(op.schema())) {
    op.redispatchBoxed(kCpuKeys, stack);
  } else {
    Launch(op, *stack).run();
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("resize_", TORCH_FN(resize_tensor));
  library.impl("copy_", TORCH_FN(copy));
  library.impl("record_stream", TORCH_FN(record_stream));
  // These have generic versions, which would launch several operators in place of a GPU's one.
  for (const char* name :
       {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace lockstep::stand_in
