// The keys and values through which ranks, Gloo and NCCL find each other. c10d's TCPStore would
// serve whoever connects. This one listens on no port, and serves the connections that it is given.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <utility>
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/network/socket.h"

namespace lockstep::internal {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

class StoreServer {
 public:
  StoreServer();
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

  // From any thread.
  void serve(Socket client);

 private:
  void run();
  void answer(int fd) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void reply(int fd, const std::string& value) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void store(const std::string& key, const std::string& value)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void drop(int fd) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileDescriptor events_;
  FileDescriptor stopping_;
  Mutex mutex_;
  std::map<int, Socket> clients_ ABSL_GUARDED_BY(mutex_);  // By descriptor.
  std::map<std::string, std::string> values_ ABSL_GUARDED_BY(mutex_);
  std::multimap<std::string, int> awaiting_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::pair<std::string, std::string>> wills_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

// Every call ends within the store's time-out. After one has failed, with a c10::DistError, all do.
StorePtr store_at(Socket server);
// The same, in the server's own process. It keeps the server alive.
StorePtr store_of(std::shared_ptr<StoreServer> server);
// Has the server set `key`, unless it is set, once this client has gone. A store of another kind
// cannot, and does nothing.
void leave_will(c10d::Store& store, const std::string& key, const std::string& value);

}  // namespace lockstep::internal
