#include "lockstep/collectives/transport/two_level_transport.h"

#include <utility>
#include <vector>

namespace lockstep::internal {
namespace {

class TwoLevelTransport final : public Transport {
 public:
  TwoLevelTransport(std::unique_ptr<Transport> within, std::unique_ptr<Transport> across,
                    std::unique_ptr<Transport> flat)
      : Transport(flat->rank(), flat->size()),
        within_(std::move(within)),
        across_(std::move(across)),
        flat_(std::move(flat)) {}

  void all_gather(Stream stream, const at::Tensor& whole) override {
    const at::Tensor mine = part(whole, rank());
    std::vector<at::Tensor> outgoing(hosts(), mine.view(at::kByte));
    outgoing[across_->rank()] = nothing(whole);
    across_->all_to_all(stream, remote_parts(whole, within_->rank()), outgoing);
    for (int host = 0; host < hosts(); ++host)
      within_->all_gather(stream, across_->part(whole, host));
  }

  void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) override {
    for (int host = 0; host < hosts(); ++host)
      within_->reduce_scatter(stream, across_->part(whole, host), op);
    // A neighbour's parts have been sent, so they can take the other hosts' sums.
    const std::vector<at::Tensor> sums =
        remote_parts(whole, (within_->rank() + 1) % within_->size());
    across_->all_to_all(stream, sums, remote_parts(whole, within_->rank()));
    for (const at::Tensor& sum : sums) {
      if (sum.numel() > 0) combine(part(whole, rank()), sum.view(whole.scalar_type()), op);
    }
  }

  void all_reduce(Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    within_->reduce_scatter(stream, tensor, op);
    across_->all_reduce(stream, within_->part(tensor, within_->rank()), op);
    within_->all_gather(stream, tensor);
  }

  void broadcast(Stream stream, const at::Tensor& tensor, int root) override {
    const int place = root % within_->size();
    if (within_->rank() == place) across_->broadcast(stream, tensor, root / within_->size());
    within_->broadcast(stream, tensor, place);
  }

  // No two ranks get the same bytes, so there is nothing to save.
  void all_to_all(Stream stream, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    flat_->all_to_all(stream, incoming, outgoing);
  }

  void abort() override {
    within_->abort();
    across_->abort();
    flat_->abort();
  }

 private:
  int hosts() const { return across_->size(); }

  static at::Tensor nothing(const at::Tensor& like) { return like.new_empty({0}, at::kByte); }

  // By host, the bytes of the part that belongs to its rank at `place`. Empty for this host.
  std::vector<at::Tensor> remote_parts(const at::Tensor& whole, int place) const {
    std::vector<at::Tensor> parts;
    for (int host = 0; host < hosts(); ++host) {
      parts.push_back(host == across_->rank()
                          ? nothing(whole)
                          : part(whole, (host * within_->size()) + place).view(at::kByte));
    }
    return parts;
  }

  std::unique_ptr<Transport> within_;
  std::unique_ptr<Transport> across_;
  std::unique_ptr<Transport> flat_;
};

}  // namespace

std::unique_ptr<Transport> make_two_level_transport(std::unique_ptr<Transport> within,
                                                    std::unique_ptr<Transport> across,
                                                    std::unique_ptr<Transport> flat) {
  return std::make_unique<TwoLevelTransport>(std::move(within), std::move(across), std::move(flat));
}

}  // namespace lockstep::internal
