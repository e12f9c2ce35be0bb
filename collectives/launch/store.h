// The keys and values through which ranks, Gloo and NCCL find each other. c10d's TCPStore would
// serve whoever connects. This one listens on no port, and serves the connections that it is given.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "lockstep/collectives/control/socket.h"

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
  void answer(int fd);
  void reply(int fd, const std::string& value);
  void store(const std::string& key, const std::string& value);
  void drop(int fd);

  FileDescriptor events_;
  FileDescriptor stopping_;
  std::mutex mutex_;
  std::map<int, Socket> clients_;  // By descriptor.
  std::map<std::string, std::string> values_;
  std::multimap<std::string, int> awaiting_;
  std::thread thread_;
};

// Every call ends within the store's time-out. After one has failed, with a c10::DistError, all do.
StorePtr store_at(Socket server);
// The same, in the server's own process. It keeps the server alive.
StorePtr store_of(std::shared_ptr<StoreServer> server);

}  // namespace lockstep::internal
