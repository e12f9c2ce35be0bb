#include "lockstep/collectives/transport/gloo_messenger.h"

#include <csignal>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// Gloo ends the process if a message is longer than its receiver expects. Under different tags the
// two merely wait, until the ranks are found to have diverged.
int tag_for(Stream stream, const at::Tensor& tensor) {
  constexpr std::size_t kPrime = 100'000'007;
  return static_cast<int>((tensor.nbytes() % kPrime * kStreamCount) +
                          static_cast<std::size_t>(stream));
}

// Gloo's write to a rank that has died raises SIGPIPE, which would end this rank before it could
// say why. A handler, unlike SIG_IGN, is not passed on to programs that this one starts.
void survive_broken_pipes() {
  struct sigaction action = {};
  sigaction(SIGPIPE, nullptr, &action);
  if (action.sa_handler == SIG_DFL) std::signal(SIGPIPE, [](int) {});
}

class GlooMessenger final : public Messenger {
 public:
  explicit GlooMessenger(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  std::unique_ptr<Transfer> send(Stream stream, const at::Tensor& tensor, int to) override {
    return start(&c10d::Backend::send, stream, tensor, to);
  }

  std::unique_ptr<Transfer> receive(Stream stream, const at::Tensor& tensor, int from) override {
    return start(&c10d::Backend::recv, stream, tensor, from);
  }

  void abort() override {
    const MutexLock lock(mutex_);
    aborted_ = true;
    for (c10d::Work* work : in_flight_) work->abort();
  }

 private:
  class GlooTransfer final : public Transfer {
   public:
    GlooTransfer(GlooMessenger& owner, c10::intrusive_ptr<c10d::Work> work)
        : owner_(owner), work_(std::move(work)) {}
    GlooTransfer(const GlooTransfer&) = delete;
    GlooTransfer& operator=(const GlooTransfer&) = delete;
    ~GlooTransfer() override {
      const MutexLock lock(owner_.mutex_);
      owner_.in_flight_.erase(work_.get());
    }

    void wait() override {
      if (!work_->wait()) throw_aborted();
    }

   private:
    GlooMessenger& owner_;
    c10::intrusive_ptr<c10d::Work> work_;
  };

  [[noreturn]] static void throw_aborted() { throw Error("a transfer was aborted"); }

  template <typename Method>
  std::unique_ptr<Transfer> start(Method method, Stream stream, const at::Tensor& tensor,
                                  int peer) {
    std::vector<at::Tensor> tensors{tensor};
    // The backend counts its operations without a lock of its own.
    const MutexLock lock(mutex_);
    if (aborted_) throw_aborted();
    auto work = (backend_.get()->*method)(tensors, peer, tag_for(stream, tensor));
    in_flight_.insert(work.get());
    return std::make_unique<GlooTransfer>(*this, std::move(work));
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  Mutex mutex_;
  absl::flat_hash_set<c10d::Work*> in_flight_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::shared_ptr<Messenger> make_gloo_messenger(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               std::chrono::milliseconds timeout) {
  survive_broken_pipes();
  auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
  options->threads = 1;  // They run Gloo's own collectives, which are not used.
  return std::make_shared<GlooMessenger>(
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, std::move(options)));
}

}  // namespace lockstep::internal
