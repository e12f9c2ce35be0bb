#include "lockstep/tests/support/stream_checker.h"

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::testing {
namespace {

using internal::Edge;
using internal::Event;
using internal::Stream;
using internal::Streams;
using internal::Uses;

// For each stream, how many of its tasks are known to come first.
using VectorClock = std::array<std::uint64_t, internal::kStreamCount>;

std::size_t index(Stream stream) { return static_cast<std::size_t>(stream); }

void advance(VectorClock& clock, const VectorClock& other) {
  for (std::size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

struct CheckedEvent : internal::EventState {
  CheckedEvent(Event inner, VectorClock clock) : inner(std::move(inner)), clock(clock) {}
  Event inner;
  VectorClock clock;
};

struct Access {
  Stream stream;
  std::uint64_t time;
  const char* label;
  bool writes;
  std::size_t begin;
  std::size_t end;

  std::string describe() const {
    constexpr std::array kNames{"compute", "gather", "reduce", "fetch", "store", "team"};
    return c10::str("'", label, "' on the ", kNames[index(stream)], " stream (",
                    writes ? "writes" : "reads", " from byte ", begin, ")");
  }
};

struct Buffer {
  // Weak, so that it shows the free and keeps the address from being reused.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::vector<Access> accesses{};
};

class CheckedStreams final : public Streams {
 public:
  CheckedStreams(std::unique_ptr<Streams> inner, CheckerOptions options)
      : inner_(std::move(inner)), options_(std::move(options)), random_(options_.delay_seed) {}
  CheckedStreams(const CheckedStreams&) = delete;
  CheckedStreams& operator=(const CheckedStreams&) = delete;
  ~CheckedStreams() override = default;

  void run(Stream stream, const char* label, const Uses& uses, Task task) override {
    check_frees();
    ++clocks_[index(stream)][index(stream)];
    for (const at::Tensor& tensor : uses.reads) log(stream, label, tensor, false);
    for (const at::Tensor& tensor : uses.writes) log(stream, label, tensor, true);
    inner_->run(stream, label, uses, [delay = next_delay(), task = std::move(task)] {
      std::this_thread::sleep_for(delay);
      task();
    });
  }

  void call_host(Stream stream, Task work) override { inner_->call_host(stream, std::move(work)); }

  Event record(Stream stream) override {
    check_frees();
    return std::make_shared<CheckedEvent>(inner_->record(stream), clocks_[index(stream)]);
  }

  void wait(Stream stream, const Event& event, Edge edge) override {
    check_frees();
    if (!event) return;
    const auto& checked = static_cast<const CheckedEvent&>(*event);
    advance(clocks_[index(stream)], checked.clock);
    inner_->wait(stream, checked.inner, edge);
  }

  void drain() override {
    check_frees();
    inner_->drain();
    VectorClock all{};
    for (const VectorClock& clock : clocks_) advance(all, clock);
    clocks_.fill(all);
  }

  void follow_caller() override { inner_->follow_caller(); }
  bool is_checked() const override { return true; }

  Event note_released(const at::Tensor& buffer, Stream stream, Event /*last_use*/) override {
    // All bits set is a NaN in every floating-point type.
    run(stream, "poison", {.writes = {buffer}}, [buffer] { buffer.view(at::kByte).fill_(0xff); });
    return record(stream);
  }

 private:
  std::chrono::microseconds next_delay() {
    if (random_() % 8 != 0) return {};
    return std::chrono::microseconds(random_() % 1000);
  }

  void log(Stream stream, const char* label, const at::Tensor& tensor, bool writes) {
    if (tensor.numel() == 0) return;
    const std::size_t begin = tensor.storage_offset() * tensor.element_size();
    const Access now{stream, clocks_[index(stream)][index(stream)],
                     label,  writes,
                     begin,  begin + tensor.nbytes()};
    const c10::Storage& storage = tensor.storage();
    Buffer& buffer =
        buffers_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl())
            .first->second;
    check(buffer, now);
    std::erase_if(buffer.accesses, [&](const Access& old) {
      const bool covered = now.begin <= old.begin && old.end <= now.end;
      return covered && (writes || (!old.writes && old.stream == stream));
    });
    buffer.accesses.push_back(now);
  }

  void check(const Buffer& buffer, const Access& now) const {
    for (const Access& old : buffer.accesses) {
      const bool conflicts =
          (old.writes || now.writes) && old.begin < now.end && now.begin < old.end;
      if (conflicts && old.time > clocks_[index(now.stream)][index(old.stream)]) {
        options_.report(c10::str("no event orders ", now.describe(), " after ", old.describe()));
      }
    }
  }

  void check_frees() {
    std::erase_if(buffers_, [&](const auto& entry) {
      if (!entry.second.storage.expired()) return false;
      check(entry.second, {Stream::kCompute, 0, "free", true, 0, SIZE_MAX});
      return true;
    });
  }

  std::unique_ptr<Streams> inner_;
  CheckerOptions options_;
  std::mt19937_64 random_;
  std::array<VectorClock, internal::kStreamCount> clocks_{};
  std::map<const c10::StorageImpl*, Buffer> buffers_;
};

class ForgetfulStreams final : public Streams {
 public:
  ForgetfulStreams(std::unique_ptr<Streams> inner, Edge dropped)
      : inner_(std::move(inner)), dropped_(dropped) {}

  void wait(Stream stream, const Event& event, Edge edge) override {
    if (edge != dropped_) inner_->wait(stream, event, edge);
  }

  void run(Stream stream, const char* label, const Uses& uses, Task task) override {
    inner_->run(stream, label, uses, std::move(task));
  }
  void call_host(Stream stream, Task work) override { inner_->call_host(stream, std::move(work)); }
  Event record(Stream stream) override { return inner_->record(stream); }
  void drain() override { inner_->drain(); }

 private:
  std::unique_ptr<Streams> inner_;
  Edge dropped_;
};

}  // namespace

std::unique_ptr<Streams> make_checked_streams(std::unique_ptr<Streams> inner,
                                              CheckerOptions options) {
  return std::make_unique<CheckedStreams>(std::move(inner), std::move(options));
}

std::unique_ptr<Streams> make_forgetful_streams(std::unique_ptr<Streams> inner, Edge dropped) {
  return std::make_unique<ForgetfulStreams>(std::move(inner), dropped);
}

}  // namespace lockstep::testing
