#include "lockstep/collectives/neighbours.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

using Way = Neighbours::Way;

enum class Place : std::uint8_t { kNowhere, kHost, kDevice };

struct Outline {
  Place place{};
  at::ScalarType dtype{};
  std::vector<std::int64_t> shape;
};

std::size_t index_of(Way way) { return static_cast<std::size_t>(way); }
Stream receiving(Way way) {
  return way == Way::kForward ? Stream::kReceiveForward : Stream::kReceiveBackward;
}

void check(IoStatus status, const Link& link) {
  if (status != IoStatus::kOk) throw Error(absl::StrCat("its pipeline has lost rank ", link.rank));
}

void keep_for_current_stream(const at::Tensor& tensor) {
  tensor.record_stream(
      c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device()));
}

}  // namespace

struct Neighbours::Delivery {
  void read(const Link& link, int cancel_fd, bool device_sends_values) {
    std::string header;
    check(link.socket.receive(header, Deadline::max(), cancel_fd), link);
    WireReader reader(header);
    for (reader.read(message.note); !reader.is_at_end();) {
      auto& [place, dtype, shape] = outlines.emplace_back();
      reader.read(place, dtype, shape);
      at::Tensor& tensor = message.tensors.emplace_back();
      if (place == Place::kNowhere || (place == Place::kDevice && device_sends_values)) continue;
      tensor = at::empty(shape, dtype);
      check(link.socket.receive_exactly(static_cast<char*>(tensor.data_ptr()), tensor.nbytes(),
                                        Deadline::max(), cancel_fd),
            link);
    }
  }

  Message message;
  std::vector<Outline> outlines;
};

Neighbours::Neighbours(Runtime& runtime, const std::vector<int>& ranks, bool is_ring)
    : runtime_(runtime) {
  const int count = static_cast<int>(ranks.size());
  const int me = static_cast<int>(std::ranges::find(ranks, runtime.rank()) - ranks.begin());
  // In each turn, a rank is in one pair at most.
  const auto turn_of = [&](int first) { return first == count - 1 ? 2 : first % 2; };
  for (int turn = 0; turn < (is_ring ? 3 : 2); ++turn) {
    const int previous = (me + count - 1) % count;
    if (turn_of(me) == turn) {
      connect(ranks[me], ranks[(me + 1) % count]);
    } else if (turn_of(previous) == turn) {
      connect(ranks[previous], ranks[me]);
    } else {
      runtime.connect_part({runtime.rank()});
    }
  }
}

void Neighbours::connect(int from, int to) {
  TreeLinks links = runtime_.connect_part({from, to});
  const bool is_first = from == runtime_.rank();
  Lane forward{
      std::make_shared<Link>(std::move(is_first ? links.children.front() : *links.parent))};
  Lane backward = forward;
  if (runs_on_device()) {
    forward.pair = &runtime_.group_for("forward", {from, to});
    backward.pair = &runtime_.group_for("backward", {to, from});
  }
  (is_first ? outgoing_ : incoming_)[index_of(Way::kForward)] = forward;
  (is_first ? incoming_ : outgoing_)[index_of(Way::kBackward)] = backward;
}

void Neighbours::send(Way way, const Message& message) {
  const Lane& lane = outgoing_[index_of(way)];
  const Stream stream = way == Way::kForward ? Stream::kSendForward : Stream::kSendBackward;
  std::string header = encode(message.note);
  std::vector<at::Tensor> on_host;
  std::vector<at::Tensor> on_device;
  for (const at::Tensor& tensor : message.tensors) {
    if (!tensor.defined()) {
      header += encode(Place::kNowhere, at::kByte, std::vector<std::int64_t>());
      continue;
    }
    header += encode(tensor.is_cpu() ? Place::kHost : Place::kDevice, tensor.scalar_type(),
                     tensor.sizes().vec());
    if (tensor.is_cpu() || lane.pair == nullptr) {
      on_host.push_back(tensor.cpu());
    } else {
      on_device.push_back(tensor);
    }
  }
  runtime_.host_streams().run(
      stream, "send", {},
      [link = lane.link, header, on_host, cancel_fd = runtime_.monitor().failure_fd()] {
        check(link->socket.send(header, Deadline::max(), cancel_fd), *link);
        for (const at::Tensor& tensor : on_host) {
          check(link->socket.send_exactly(
                    {static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()}, Deadline::max(),
                    cancel_fd),
                *link);
        }
      });
  if (on_device.empty()) return;
  runtime_.start(
      "send", on_device,
      [&](Stream own) {
        for (const at::Tensor& tensor : on_device) {
          lane.pair->broadcast(own, tensor.view(-1), 0);
          keep_for_current_stream(tensor);
        }
      },
      stream);
}

void Neighbours::expect(Way way, std::size_t count) {
  const Lane& lane = incoming_[index_of(way)];
  Streams& threads = runtime_.host_streams();
  for (std::size_t i = 0; i < count; ++i) {
    const auto delivery = std::make_shared<Delivery>();
    threads.run(receiving(way), "receive", {},
                [delivery, lane, cancel_fd = runtime_.monitor().failure_fd()] {
                  delivery->read(*lane.link, cancel_fd, lane.pair != nullptr);
                });
    expected_[index_of(way)].emplace_back(delivery, threads.record(receiving(way)));
  }
}

Neighbours::Message Neighbours::receive(Way way) {
  const auto [delivery, arrived] = std::move(expected_[index_of(way)].front());
  expected_[index_of(way)].pop_front();
  runtime_.host_streams().wait(Stream::kCompute, arrived, Edge::kResultReady);
  Message message = std::move(delivery->message);
  Transport* pair = incoming_[index_of(way)].pair;
  for (std::size_t i = 0; i < message.tensors.size(); ++i) {
    const Outline& outline = delivery->outlines[i];
    at::Tensor& tensor = message.tensors[i];
    if (outline.place != Place::kDevice) continue;
    if (pair == nullptr) {
      tensor = tensor.to(runtime_.device());
      continue;
    }
    // Memory of the compute stream's would have to wait for that stream.
    runtime_.streams().run(receiving(way), "receive", {}, [&] {
      tensor = at::empty(outline.shape, at::dtype(outline.dtype).device(runtime_.device()));
      pair->broadcast(receiving(way), tensor.view(-1), 0);
    });
    message.landed = runtime_.streams().record(receiving(way));
  }
  return message;
}

void Neighbours::finish(const Message& message) const {
  if (!message.landed) return;
  runtime_.finish(message.landed);
  for (const at::Tensor& tensor : message.tensors) {
    if (tensor.defined() && !tensor.is_cpu()) keep_for_current_stream(tensor);
  }
}

}  // namespace lockstep::internal
