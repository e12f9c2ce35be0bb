// NCCL, over Gloo. Unlike NCCL's, these calls block, but the clocks are not told of that.
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include <atomic>
#include <functional>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/cuda/nccl_transport.h"
#include "lockstep/collectives/transport/gloo_messenger.h"
#include "lockstep/collectives/transport/pairwise_transport.h"
#include "lockstep/tests/stand_in/gpu.h"
#include "lockstep/tests/stand_in/tensors.h"

namespace lockstep::stand_in {
namespace {

using internal::Stream;

class Nccl final : public internal::Communicator {
 public:
  using Connect = std::function<std::unique_ptr<internal::Transport>()>;
  explicit Nccl(Connect connect) : connect_(std::move(connect)) {}

  void connect() override {
    host_ = connect_();
    is_connected_ = true;
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& mine) override {
    check_in_place(whole, mine);
    host_->all_gather(kStream, launch_on(whole));
  }

  void reduce_scatter(const at::Tensor& mine, const at::Tensor& whole, ReduceOp op) override {
    check_in_place(whole, mine);
    host_->reduce_scatter(kStream, launch_on(whole), op);
  }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    host_->all_reduce(kStream, launch_on(tensor), op);
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    host_->broadcast(kStream, launch_on(tensor, /*writes=*/host_->rank() != root), root);
  }

  void all_to_all(std::vector<at::Tensor> incoming, std::vector<at::Tensor> outgoing) override {
    Gpu::get()->launch();
    if (!std::exchange(has_pairs_, true)) Gpu::get()->counts().pairs_connected += host_->size() - 1;
    for (at::Tensor& tensor : outgoing) tensor = on_host(tensor, /*writes=*/false);
    for (at::Tensor& tensor : incoming) tensor = on_host(tensor, /*writes=*/true);
    host_->all_to_all(kStream, incoming, outgoing);
  }

  Marker mark() override {
    return [] { return true; };
  }
  void check() override {}
  void abort() override {
    if (is_connected_) host_->abort();
  }
  void shut_down() override {}

 private:
  // A communicator runs one collective at a time, whatever their streams.
  static constexpr Stream kStream = Stream::kReduce;

  void check_in_place(const at::Tensor& whole, const at::Tensor& mine) const {
    TORCH_CHECK(mine.const_data_ptr() == host_->part(whole, host_->rank()).const_data_ptr(),
                "NCCL works in place only on this rank's own part");
  }

  static at::Tensor on_host(const at::Tensor& tensor, bool writes) {
    TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous(), "NCCL takes contiguous CUDA tensors");
    return use(tensor, writes, "NCCL");
  }

  static at::Tensor launch_on(const at::Tensor& tensor, bool writes = true) {
    Gpu::get()->launch();
    return on_host(tensor, writes);
  }

  Connect connect_;
  std::unique_ptr<internal::Transport> host_;
  std::atomic<bool> is_connected_ = false;
  bool has_pairs_ = false;
};

}  // namespace
}  // namespace lockstep::stand_in

namespace lockstep::internal {

std::unique_ptr<Transport> make_nccl_transport(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, c10::Device device,
                                               std::chrono::milliseconds timeout,
                                               Monitor& monitor) {
  stand_in::Gpu::get()->enter(device.index());
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  auto nccl = std::make_shared<stand_in::Nccl>([=] {
    // The watchdog's time-out must come first, as NCCL has none.
    return make_pairwise_transport(make_gloo_messenger(store, rank, size, "127.0.0.1", 2 * timeout),
                                   ranks, rank);
  });
  return make_nccl_transport(std::move(nccl), rank, size, timeout, monitor);
}

}  // namespace lockstep::internal
