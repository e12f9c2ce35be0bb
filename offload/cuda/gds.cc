#include "lockstep/offload/cuda/cuda_io.h"

// cuFile is an optional part of the CUDA toolkit.
#if __has_include(<cufile.h>)

#include <cuda_runtime_api.h>
#include <cufile.h>
#include <dlfcn.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace lockstep::internal {
namespace {

// It is loaded on first use, so that programs start on hosts that lack it.
struct CuFile {
  CuFile() {
    void* library = dlopen("libcufile.so.0", RTLD_NOW);
    if (library == nullptr) {
      obstacle = dlerror();
      return;
    }
    const auto find = [&]<typename Function>(const char* name, Function*& function) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
      if (function == nullptr) obstacle = absl::StrCat("libcufile has no ", name);
    };
    decltype(&cuFileDriverOpen) open_driver = nullptr;
    decltype(&cuFileDriverGetProperties) get_properties = nullptr;
    find("cuFileDriverOpen", open_driver);
    find("cuFileDriverGetProperties", get_properties);
    find("cuFileHandleRegister", register_handle);
    find("cuFileHandleDeregister", deregister_handle);
    find("cuFileRead", read);
    find("cuFileWrite", write);
    if (!obstacle.empty()) return;
    CUfileDrvProps_t properties{};
    CUfileError_t status = open_driver();
    if (status.err == CU_FILE_SUCCESS) status = get_properties(&properties);
    if (status.err != CU_FILE_SUCCESS) {
      obstacle = cufileop_status_error(status.err);
    } else if (properties.nvfs.dstatusflags == 0) {
      // cuFile would report no error, and fall back to pread and pwrite.
      obstacle = "cuFile has a driver for no kind of storage";
    }
  }

  std::string obstacle;
  decltype(&cuFileHandleRegister) register_handle = nullptr;
  decltype(&cuFileHandleDeregister) deregister_handle = nullptr;
  decltype(&cuFileRead) read = nullptr;
  decltype(&cuFileWrite) write = nullptr;
};

}  // namespace

std::string transfer_by_gds(IoCall call, const File& file, std::span<char> device_bytes,
                            std::int64_t offset) {
  static const CuFile cu_file;
  if (!cu_file.obstacle.empty()) return cu_file.obstacle;
  // cuFile uses the driver's API, which needs this thread to have a context.
  if (const cudaError_t status = cudaFree(nullptr); status != cudaSuccess) {
    return cudaGetErrorString(status);
  }
  CUfileDescr_t description = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD,
                               .handle = {.fd = file.descriptor()},
                               .fs_ops = nullptr};
  CUfileHandle_t handle = nullptr;
  if (const CUfileError_t status = cu_file.register_handle(&handle, &description);
      status.err != CU_FILE_SUCCESS) {
    return cufileop_status_error(status.err);
  }
  const absl::Cleanup deregister = [handle] { cu_file.deregister_handle(handle); };
  while (!device_bytes.empty()) {
    std::size_t size = device_bytes.size();
    if (const int fault = injected_fault(call, file.path(), size))
      return std::generic_category().message(fault);
    const ssize_t count = call == IoCall::kRead
                              ? cu_file.read(handle, device_bytes.data(), size, offset, 0)
                              : cu_file.write(handle, device_bytes.data(), size, offset, 0);
    if (count == 0 && call == IoCall::kRead) file.fail_truncated(offset + std::ssize(device_bytes));
    if (count == -1) return std::generic_category().message(errno);
    if (count <= 0) return cufileop_status_error(static_cast<CUfileOpError>(-count));
    device_bytes = device_bytes.subspan(count);
    offset += count;
  }
  return "";
}

}  // namespace lockstep::internal

#else

namespace lockstep::internal {

std::string transfer_by_gds(IoCall, const File&, std::span<char>, std::int64_t) {
  return "Lockstep was built with a CUDA toolkit that has no cufile.h";
}

}  // namespace lockstep::internal

#endif
