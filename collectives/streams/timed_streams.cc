#include "lockstep/collectives/streams/timed_streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <utility>

namespace lockstep::internal {
namespace {

using Steady = std::chrono::steady_clock;

double seconds(auto duration) { return std::chrono::duration<double>(duration).count(); }
double unix_time() { return seconds(std::chrono::system_clock::now().time_since_epoch()); }

class HostStopwatch final : public Timeline::Stopwatch {
 public:
  // The system's clock may jump, so it only dates the steady one.
  explicit HostStopwatch(double steady_epoch) : steady_epoch_(steady_epoch) {}

  void stop() override { end_ = Steady::now(); }
  bool has_ended() const override { return true; }
  Timeline::Interval read() override {
    return {steady_epoch_ + seconds(begin_.time_since_epoch()), seconds(end_ - begin_)};
  }

 private:
  double steady_epoch_;
  Steady::time_point begin_ = Steady::now();
  Steady::time_point end_;
};

c10::Event mark(c10::Device device) {
  // The backend's default is an event with a time.
  c10::Event event(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

// An event whose time the host knows.
struct Origin {
  explicit Origin(c10::Device device) : device(device), event(mark(device)) {
    event.synchronize();
    time = unix_time();
  }
  c10::Device device;
  c10::Event event;
  double time = 0;
};

class DeviceStopwatch final : public Timeline::Stopwatch {
 public:
  explicit DeviceStopwatch(std::shared_ptr<const Origin> origin)
      : origin_(std::move(origin)), begin_(mark(origin_->device)), end_(origin_->device.type()) {}

  void stop() override { end_ = mark(origin_->device); }
  bool has_ended() const override { return end_.query(); }
  Timeline::Interval read() override {
    begin_.synchronize();
    end_.synchronize();
    return {origin_->time + (origin_->event.elapsedTime(begin_) / 1e3),
            begin_.elapsedTime(end_) / 1e3};
  }

 private:
  std::shared_ptr<const Origin> origin_;
  c10::Event begin_;
  c10::Event end_;
};

class TimedStreams final : public Streams {
 public:
  TimedStreams(std::unique_ptr<Streams> inner, Timeline& timeline)
      : inner_(std::move(inner)), timeline_(timeline) {}

  void run(Stream stream, const char* label, const Uses& uses, Task task) override {
    if (timeline_.traces()) {
      task = [&timeline = timeline_, stream, label, timed = std::move(task)] {
        const Timeline::Scope scope(timeline, static_cast<int>(stream), label);
        timed();
      };
    }
    inner_->run(stream, label, uses, std::move(task));
  }

  void call_host(Stream stream, Task work) override { inner_->call_host(stream, std::move(work)); }

  Event record(Stream stream) override { return inner_->record(stream); }

  void wait(Stream stream, const Event& event, Edge edge) override {
    if (stream != Stream::kCompute || !event) {
      inner_->wait(stream, event, edge);
      return;
    }
    const Timeline::Scope scope(timeline_, Timeline::kWaits, awaited_by(edge));
    inner_->wait(stream, event, edge);
  }

  void follow_caller() override { inner_->follow_caller(); }

  void drain() override {
    const Timeline::Scope scope(timeline_, Timeline::kWaits, "all streams");
    inner_->drain();
  }

 private:
  static const char* awaited_by(Edge edge) {
    switch (edge) {
      case Edge::kGathered:
      case Edge::kShardRead:
        return "a gather's data";
      case Edge::kReduced:
        return "a reduce's data";
      case Edge::kBufferReused:
      case Edge::kBufferFreed:
        return "a buffer";
      default:
        return "data";
    }
  }

  std::unique_ptr<Streams> inner_;
  Timeline& timeline_;
};

}  // namespace

std::unique_ptr<Streams> make_timed_streams(std::unique_ptr<Streams> inner, Timeline& timeline) {
  return std::make_unique<TimedStreams>(std::move(inner), timeline);
}

Timeline::StartStopwatch stopwatches_for(c10::Device device) {
  if (device.is_cpu()) {
    return [epoch = unix_time() - seconds(Steady::now().time_since_epoch())] {
      return std::make_unique<HostStopwatch>(epoch);
    };
  }
  return [origin = std::make_shared<const Origin>(device)] {
    return std::make_unique<DeviceStopwatch>(origin);
  };
}

}  // namespace lockstep::internal
