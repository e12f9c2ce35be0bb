// Communicator on c10d::ProcessGroupNCCL. docs/nccl.md lists what this relies on.
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <new>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <utility>
#include <vector>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/cuda/nccl_transport.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

using GroupOptions = c10d::ProcessGroupNCCL::Options;

// The options hold an ncclConfig_t, which grows with NCCL's versions, and libtorch may have been
// built with a newer nccl.h than this file. So they get room to spare, and are never freed.
c10::intrusive_ptr<GroupOptions> make_options(std::chrono::milliseconds timeout) {
  auto options = c10::intrusive_ptr<GroupOptions>::unsafe_steal_from_new(
      new (::operator new(4 * sizeof(GroupOptions))) GroupOptions());
  options->timeout = timeout;
  c10::raw::intrusive_ptr::incref(options.get());
  return options;
}

class ProcessGroup final : public c10d::ProcessGroupNCCL {
 public:
  ProcessGroup(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
               std::chrono::milliseconds timeout)
      : ProcessGroupNCCL(std::move(store), rank, size, make_options(timeout)) {
    // This keeps collectives from c10d's watchdog, which would answer an error by ending the
    // process. Only Work::wait() would block, and no Work is made.
    blockingWait_ = true;
    // Its other thread polls rank 0's store, and would hold up the destructor if that rank froze.
    heartbeatMonitor_->stop();
  }

  void check(c10::Device device) {
    std::shared_ptr<c10d::NCCLComm> communicator = getNCCLComm(std::to_string(device.index()));
    if (!communicator) throw Error("c10d has no communicator for " + device.str());
    if (const std::exception_ptr error = checkForNCCLErrors(communicator)) {
      std::rethrow_exception(error);
    }
  }
};

template <typename Options>
Options on_current_stream() {
  Options options;
  options.asyncOp = false;
  return options;
}

template <typename Options>
Options reducing(ReduceOp op) {
  auto options = on_current_stream<Options>();
  if (op == ReduceOp::kProduct) options.reduceOp = c10d::ReduceOp::PRODUCT;
  if (op == ReduceOp::kMin) options.reduceOp = c10d::ReduceOp::MIN;
  if (op == ReduceOp::kMax) options.reduceOp = c10d::ReduceOp::MAX;
  return options;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(c10::intrusive_ptr<ProcessGroup> group, c10::Device device)
      : group_(std::move(group)), device_(device) {}

  void connect() override {
    const c10::cuda::CUDAGuard guard(device_);
    group_->eagerConnectSingleDevice(device_);
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& mine) override {
    at::Tensor output = whole;
    at::Tensor input = mine;
    group_->_allgather_base(output, input, on_current_stream<c10d::AllgatherOptions>());
  }

  void reduce_scatter(const at::Tensor& mine, const at::Tensor& whole, ReduceOp op) override {
    at::Tensor output = mine;
    at::Tensor input = whole;
    group_->_reduce_scatter_base(output, input, reducing<c10d::ReduceScatterOptions>(op));
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    std::vector<at::Tensor> tensors{tensor};
    group_->allreduce(tensors, reducing<c10d::AllreduceOptions>(op));
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{tensor};
    auto options = on_current_stream<c10d::BroadcastOptions>();
    options.rootRank = root;
    group_->broadcast(tensors, options);
  }

  void all_to_all(std::vector<at::Tensor> incoming, std::vector<at::Tensor> outgoing) override {
    group_->alltoall(incoming, outgoing, on_current_stream<c10d::AllToAllOptions>());
  }

  Marker mark() override {
    auto event = std::make_shared<at::cuda::CUDAEvent>();
    event->record(c10::cuda::getCurrentCUDAStream(device_.index()));
    return [event = std::move(event), device = device_] {
      const c10::cuda::CUDAGuard guard(device);
      // Otherwise the query would spoil a graph that another thread is capturing.
      const c10::cuda::CUDAStreamCaptureModeGuard mode(cudaStreamCaptureModeThreadLocal);
      return event->query();
    };
  }

  void check() override { group_->check(device_); }
  void abort() override { group_->abort(); }
  void shut_down() override { group_->shutdown(); }

 private:
  c10::intrusive_ptr<ProcessGroup> group_;
  c10::Device device_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, c10::Device device,
                                               std::chrono::milliseconds timeout,
                                               Monitor& monitor) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  auto group = c10::make_intrusive<ProcessGroup>(store, rank, size, timeout);
  return make_nccl_transport(std::make_shared<NcclCommunicator>(std::move(group), device), rank,
                             size, timeout, monitor);
}

}  // namespace lockstep::internal
