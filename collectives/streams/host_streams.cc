#include "lockstep/collectives/streams/host_streams.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>

#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/streams/single_threaded.h"

namespace lockstep::internal {
namespace {

struct HostEvent : EventState {
  HostEvent(Stream stream, std::uint64_t tasks) : stream(stream), tasks(tasks) {}
  Stream stream;
  std::uint64_t tasks;  // It has passed once the stream has finished this many.
};

class HostStreams final : public Streams {
 public:
  explicit HostStreams(Monitor& monitor) : monitor_(monitor) {
    monitor_.on_failure([this] {
      const MutexLock lock(mutex_);
      progress_.notify_all();
    });
  }
  HostStreams(const HostStreams&) = delete;
  HostStreams& operator=(const HostStreams&) = delete;

  ~HostStreams() override {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
      progress_.notify_all();
      for (Worker& worker : workers_) worker.has_work.notify_one();
    }
    for (Worker& worker : workers_) {
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

  void run(Stream stream, const char* /*label*/, const Uses& /*uses*/, Task task) override {
    if (stream == Stream::kCompute) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      task();
      return;
    }
    Worker& worker = worker_of(stream);
    if (!worker.thread.joinable()) worker.thread = std::thread([this, &worker] { work(worker); });
    {
      const MutexLock lock(mutex_);
      worker.queue.push_back(std::move(task));
      ++worker.submitted;
    }
    worker.has_work.notify_one();
  }

  // The caller is that stream's worker already.
  void call_host(Stream /*stream*/, Task work) override { work(); }

  Event record(Stream stream) override {
    if (stream == Stream::kCompute) return nullptr;
    return std::make_shared<HostEvent>(stream, worker_of(stream).submitted);
  }

  void wait(Stream stream, const Event& event, Edge /*edge*/) override {
    if (!event) return;
    const auto& point = static_cast<const HostEvent&>(*event);
    if (point.stream == stream) return;
    if (stream == Stream::kCompute) {
      block_until(point);
      return;
    }
    run(stream, "wait", {}, [this, point] {
      MutexLock lock(mutex_);
      while (!has_passed(point) && !monitor_.failed() && !stopping_) lock.wait(progress_);
    });
  }

  void drain() override {
    for (const Stream stream : kSideStreams) {
      block_until({stream, worker_of(stream).submitted});
    }
  }

 private:
  struct Worker {
    std::deque<Task> queue;
    std::uint64_t submitted = 0;
    std::uint64_t finished = 0;
    std::condition_variable has_work;
    std::thread thread;
  };

  Worker& worker_of(Stream stream) { return workers_[static_cast<std::size_t>(stream)]; }
  bool has_passed(const HostEvent& point) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return worker_of(point.stream).finished >= point.tasks;
  }

  void block_until(const HostEvent& point) {
    const Monitor::Waiting waiting(monitor_);
    MutexLock lock(mutex_);
    const Deadline deadline = Clock::now() + monitor_.timeout();
    while (!has_passed(point) && !monitor_.failed() && lock.wait_until(progress_, deadline)) {
    }
    const bool in_time = has_passed(point) || monitor_.failed();
    lock.unlock();
    if (!in_time) monitor_.raise_timeout("a collective's data");
    monitor_.check();
  }

  void work(Worker& worker) {
    stay_single_threaded();
    const Monitor::Unheard unheard;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    MutexLock lock(mutex_);
    while (true) {
      while (!stopping_ && worker.queue.empty()) lock.wait(worker.has_work);
      if (stopping_) return;
      Task task = std::move(worker.queue.front());
      worker.queue.pop_front();
      lock.unlock();
      try {
        if (!monitor_.failed()) task();
      } catch (...) {
        monitor_.fail_with_symptom(describe_current_exception(monitor_.rank()));
      }
      task = nullptr;
      lock.lock();
      ++worker.finished;
      progress_.notify_all();
    }
  }

  Monitor& monitor_;
  Mutex mutex_;
  std::condition_variable progress_;
  std::array<Worker, kStreamCount> workers_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<Streams> make_host_streams(Monitor& monitor) {
  return std::make_unique<HostStreams>(monitor);
}

}  // namespace lockstep::internal
