#include "lockstep/collectives/launch/store.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

// How long a client that freezes within a message can hold up the others.
constexpr milliseconds kMessageTime{5000};
constexpr char kOutOfFiles[] = "cannot run the store: too many files are open";

// A request is one of these, a key and a value. Numbers are text, as in c10d's stores.
enum class Request : std::uint8_t { kSet, kAwait, kAdd, kHas, kDelete, kCount, kWill };

std::int64_t number(const std::string& text) {
  std::int64_t value = 0;
  return absl::SimpleAtoi(text, &value) ? value : 0;
}

void watch(const FileDescriptor& events, int fd) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = fd}};
  if (epoll_ctl(events.get(), EPOLL_CTL_ADD, fd, &event) != 0) throw Error(kOutOfFiles);
}

class StoreClient final : public c10d::Store {
 public:
  StoreClient(Socket socket, std::shared_ptr<StoreServer> server)
      : server_(std::move(server)), socket_(std::move(socket)) {}

  // The door is shut, so there is no second connection to be had.
  StorePtr clone() override { return StorePtr::reclaim_copy(this); }

  void set(const std::string& key, const std::vector<std::uint8_t>& value) override {
    ask(Request::kSet, key, timeout_, {value.begin(), value.end()});
  }
  std::vector<std::uint8_t> get(const std::string& key) override {
    const std::string value = ask(Request::kAwait, key, timeout_);
    return {value.begin(), value.end()};
  }
  std::int64_t add(const std::string& key, std::int64_t value) override {
    return number(ask(Request::kAdd, key, timeout_, absl::StrCat(value)));
  }
  bool deleteKey(const std::string& key) override {
    return number(ask(Request::kDelete, key, timeout_)) > 0;
  }
  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(keys, [&](const std::string& key) {
      return number(ask(Request::kHas, key, timeout_)) > 0;
    });
  }
  std::int64_t getNumKeys() override { return number(ask(Request::kCount, "", timeout_)); }
  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys, const milliseconds& timeout) override {
    for (const std::string& key : keys) ask(Request::kAwait, key, timeout);
  }
  void leave_will(const std::string& key, const std::string& value) {
    ask(Request::kWill, key, timeout_, value);
  }

 private:
  std::string ask(Request request, const std::string& key, milliseconds timeout,
                  const std::string& value = "") {
    const MutexLock lock(mutex_);
    const Deadline deadline = Clock::now() + (timeout == kNoTimeout ? timeout_ : timeout);
    std::string reply;
    IoStatus status = IoStatus::kClosed;
    if (socket_) status = socket_->send(encode(request, key, value), deadline);
    if (status == IoStatus::kOk) status = socket_->receive(reply, deadline);
    if (status == IoStatus::kOk) return reply;
    socket_.reset();
    // Without a backtrace, which Gloo would pass on in its own message.
    throw c10::DistStoreError(
        status == IoStatus::kTimedOut
            ? absl::StrCat("rank 0 does not respond, or has not been given '", key, "'")
            : "rank 0 is gone: it was killed, crashed or gave up",
        nullptr);
  }

  std::shared_ptr<StoreServer> server_;
  Mutex mutex_;
  std::optional<Socket> socket_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

StoreServer::StoreServer()
    : events_(epoll_create1(EPOLL_CLOEXEC)), stopping_(eventfd(0, EFD_CLOEXEC)) {
  watch(events_, stopping_.get());
  thread_ = std::thread(&StoreServer::run, this);
}

StoreServer::~StoreServer() {
  eventfd_write(stopping_.get(), 1);
  thread_.join();
}

void StoreServer::serve(Socket client) {
  const MutexLock lock(mutex_);
  const int fd = client.fd();
  watch(events_, fd);
  clients_.emplace(fd, std::move(client));
}

void StoreServer::run() {
  while (true) {
    epoll_event event{};
    if (epoll_wait(events_.get(), &event, 1, -1) != 1) continue;
    const int fd = event.data.fd;
    if (fd == stopping_.get()) return;
    const MutexLock lock(mutex_);
    try {
      answer(fd);
    } catch (const Error&) {
      drop(fd);  // Its message was malformed.
    }
  }
}

void StoreServer::answer(int fd) {
  std::string message;
  if (clients_.at(fd).receive(message, Clock::now() + kMessageTime) != IoStatus::kOk) {
    drop(fd);
    return;
  }
  Request request{};
  std::string key;
  std::string value;
  WireReader(message).read(request, key, value);
  switch (request) {
    case Request::kSet:
      store(key, value);
      reply(fd, "");
      break;
    case Request::kAwait:
      if (values_.contains(key)) {
        reply(fd, values_[key]);
      } else {
        awaiting_.emplace(key, fd);
      }
      break;
    case Request::kAdd:
      store(key, absl::StrCat(number(values_[key]) + number(value)));
      reply(fd, values_[key]);
      break;
    case Request::kHas:
      reply(fd, absl::StrCat(values_.count(key)));
      break;
    case Request::kDelete:
      reply(fd, absl::StrCat(values_.erase(key)));
      break;
    case Request::kWill:
      wills_[fd] = {key, value};
      reply(fd, "");
      break;
    case Request::kCount:
      reply(fd, absl::StrCat(values_.size()));
      break;
  }
}

// A client that has gone is dropped when its next message cannot be read.
void StoreServer::reply(int fd, const std::string& value) {
  clients_.at(fd).send(value, Clock::now() + kMessageTime);
}

void StoreServer::store(const std::string& key, const std::string& value) {
  values_[key] = value;
  while (const auto waiter = awaiting_.extract(key)) reply(waiter.mapped(), value);
}

void StoreServer::drop(int fd) {
  // Closing is not enough if a forked process still has the descriptor.
  epoll_ctl(events_.get(), EPOLL_CTL_DEL, fd, nullptr);
  std::erase_if(awaiting_, [fd](const auto& waiter) { return waiter.second == fd; });
  clients_.erase(fd);
  const auto will = wills_.extract(fd);
  if (will && !values_.contains(will.mapped().first))
    store(will.mapped().first, will.mapped().second);
}

StorePtr store_at(Socket server) {
  return c10::make_intrusive<StoreClient>(std::move(server), nullptr);
}

StorePtr store_of(std::shared_ptr<StoreServer> server) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0) {
    throw Error(kOutOfFiles);
  }
  Socket ours{FileDescriptor(ends[0])};
  server->serve(Socket(FileDescriptor(ends[1])));
  return c10::make_intrusive<StoreClient>(std::move(ours), std::move(server));
}

void leave_will(c10d::Store& store, const std::string& key, const std::string& value) {
  if (auto* client = dynamic_cast<StoreClient*>(&store)) client->leave_will(key, value);
}

}  // namespace lockstep::internal
