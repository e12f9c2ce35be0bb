#include "lockstep/collectives/transport/staged_transport.h"

#include <ATen/ops/empty.h>

#include <utility>

namespace lockstep::internal {
namespace {

// The copies are blocking ones, which wait for the current stream alone.
class StagedTransport final : public Transport {
 public:
  explicit StagedTransport(std::unique_ptr<Transport> host)
      : Transport(host->rank(), host->size()), host_(std::move(host)) {}

  void all_gather(Stream stream, const at::Tensor& whole) override {
    const at::Tensor staged = host_tensor_like(whole);
    part(staged, rank()).copy_(part(whole, rank()));
    host_->all_gather(stream, staged);
    whole.copy_(staged);
  }

  void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) override {
    const at::Tensor staged = host_tensor_like(whole).copy_(whole);
    host_->reduce_scatter(stream, staged, op);
    part(whole, rank()).copy_(part(staged, rank()));
  }

  void all_reduce(Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    const at::Tensor staged = host_tensor_like(tensor).copy_(tensor);
    host_->all_reduce(stream, staged, op);
    tensor.copy_(staged);
  }

  void broadcast(Stream stream, const at::Tensor& tensor, int root) override {
    const at::Tensor staged = host_tensor_like(tensor);
    if (rank() == root) staged.copy_(tensor);
    host_->broadcast(stream, staged, root);
    if (rank() != root) tensor.copy_(staged);
  }

  void all_to_all(Stream stream, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    std::vector<at::Tensor> received;
    std::vector<at::Tensor> sent;
    for (int peer = 0; peer < size(); ++peer) {
      received.push_back(host_tensor_like(incoming[peer]));
      sent.push_back(host_tensor_like(outgoing[peer]).copy_(outgoing[peer]));
    }
    host_->all_to_all(stream, received, sent);
    for (int peer = 0; peer < size(); ++peer) incoming[peer].copy_(received[peer]);
  }

  void abort() override { host_->abort(); }

 private:
  static at::Tensor host_tensor_like(const at::Tensor& tensor) {
    return at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(tensor.is_cuda()));
  }

  std::unique_ptr<Transport> host_;
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<Transport> host) {
  return std::make_unique<StagedTransport>(std::move(host));
}

}  // namespace lockstep::internal
