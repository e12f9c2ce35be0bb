#include "lockstep/collectives/launch/store.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

#include "absl/strings/str_cat.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

// A store that accepts a connection answers at once. What stays silent is some other program.
constexpr milliseconds kHandshakeTime{15000};
constexpr milliseconds kPollInterval{5};
constexpr milliseconds kRetryInterval{250};

milliseconds time_until(Deadline deadline) {
  return std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), milliseconds(1));
}

std::string master_host(const Placement& placement, Deadline deadline) {
  if (is_single_host(placement) && !placement.launcher_hosts_store) {
    return loopback_for(placement.master_address);
  }
  while (true) {
    try {
      return resolve(placement.master_address);
    } catch (const Error& error) {
      if (!placement.names_come_late || Clock::now() > deadline) {
        throw Error(absl::StrCat(error.what_without_backtrace(), ". Check MASTER_ADDR"));
      }
    }
    std::this_thread::sleep_for(kRetryInterval);
  }
}

// Left to itself, the store would listen on every interface.
void listen(const Placement& placement, const std::string& host, c10d::TCPStoreOptions& options,
            OpenStore& open) {
  const std::string address = is_single_host(placement) ? host : "";
  std::optional<Listener> listener;
  try {
    listener.emplace(address, placement.master_port);
  } catch (const Error& error) {
    throw Error(absl::StrCat(error.what_without_backtrace(), ". Choose another MASTER_PORT"));
  }
  options.port = static_cast<std::uint16_t>(listener->port());
  if (placement.master_port == 0)
    open.beacon = std::make_unique<Beacon>(address, placement.job, options.port);
  options.masterListenFd = listener->release();
}

int await_port(const Placement& placement, const std::string& host, Deadline deadline) {
  if (placement.master_port == 0) {
    if (const std::optional<int> port = find_beacon(host, placement.job, deadline)) return *port;
    throw Error(absl::StrCat("rank 0 did not arrive: nothing at ", placement.master_address,
                             " answered for ", placement.job,
                             " in time. Is rank 0 on that host? "
                             "If not, set MASTER_ADDR"));
  }
  if (Socket::connect(host, placement.master_port, deadline)) return placement.master_port;
  throw Error(absl::StrCat("rank 0 did not arrive: nothing listened at ", placement.master_address,
                           ":", placement.master_port,
                           " in time. Check MASTER_ADDR and MASTER_PORT"));
}

OpenStore connect(const Placement& placement, Deadline deadline) {
  const std::string host = master_host(placement, deadline);
  OpenStore open;
  c10d::TCPStoreOptions options;
  options.waitWorkers = false;
  options.timeout = std::min(time_until(deadline), kHandshakeTime);
  options.isServer = placement.rank == 0 && !placement.launcher_hosts_store;
  if (options.isServer) {
    listen(placement, host, options, open);
  } else {
    options.port = static_cast<std::uint16_t>(await_port(placement, host, deadline));
  }
  const std::string silent = absl::StrCat(
      "the port at ", placement.master_address, ":", options.port,
      " is in use by something that does not answer as rank 0. Choose another MASTER_PORT");
  try {
    auto store = run_within(Clock::now() + kHandshakeTime, silent, [host, options] {
      return c10::make_intrusive<c10d::TCPStore>(host, options);
    });
    store->setTimeout(time_until(deadline) + kCourtesyTime);
    open.store = c10::make_intrusive<c10d::PrefixStore>("lockstep", std::move(store));
  } catch (const std::exception&) {
    throw Error(silent);
  }
  return open;
}

// One host may restart its ranks while another's old rank 0 is still on its way out.
OpenStore connect_to_new_master(const Placement& placement, Deadline deadline) {
  while (true) {
    try {
      OpenStore open = connect(placement, deadline);
      if (!run_within(deadline, "rank 0 stopped answering during start-up",
                      [store = open.store] { return store->check({kOutcomeKey}); })) {
        return open;
      }
    } catch (const c10::Error&) {
      if (Clock::now() > deadline) throw;
    }
    if (Clock::now() > deadline) throw Error("rank 0 did not arrive: it has not been restarted");
    std::this_thread::sleep_for(kRetryInterval);
  }
}

std::string nonce() {
  std::random_device entropy;
  return absl::StrCat(entropy(), "-", entropy(), "-", entropy());
}

// torchrun's store keeps the keys of earlier attempts, and its count of those can differ between
// hosts. So each rank posts a nonce, and takes only the answer to that. Rank 0 answers with a new
// prefix, and goes on answering until the rank has confirmed under it.
std::string agree_on_prefix(c10d::Store& store, const Placement& placement, Deadline deadline) {
  std::string mine = nonce();
  if (placement.rank != 0) {
    set(store, absl::StrCat("hello/", placement.rank), mine);
    if (!poll_until(deadline, [&] { return store.check({"answer/" + mine}); })) {
      throw Error("rank 0 did not arrive in time");
    }
    std::string prefix = get(store, "answer/" + mine);
    set(store, absl::StrCat(prefix, "/confirmed/", placement.rank), "yes");
    return prefix;
  }
  std::vector<int> waiting(placement.size - 1);
  std::iota(waiting.begin(), waiting.end(), 1);
  // The roll call names those that are missing.
  poll_until(deadline, [&] {
    std::erase_if(waiting,
                  [&](int rank) { return store.check({absl::StrCat(mine, "/confirmed/", rank)}); });
    for (const int rank : waiting) {
      const std::string hello = absl::StrCat("hello/", rank);
      if (store.check({hello})) set(store, "answer/" + get(store, hello), mine);
    }
    return waiting.empty();
  });
  return mine;
}

}  // namespace

OpenStore open_store(const Placement& placement, Deadline deadline) {
  if (!placement.launcher_hosts_store) {
    return placement.is_restart && placement.rank != 0 ? connect_to_new_master(placement, deadline)
                                                       : connect(placement, deadline);
  }
  const StorePtr shared = connect(placement, deadline).store;
  const std::string prefix =
      run_within(deadline + kCourtesyTime, "torchrun's store stopped answering",
                 [=] { return agree_on_prefix(*shared, placement, deadline); });
  return {c10::make_intrusive<c10d::PrefixStore>(prefix, shared)};
}

// A name that resolves to loopback proves nothing: Debian maps a host's own name to 127.0.1.1. Nor
// does "localhost" if there are other hosts, as some launchers give it to the master alone.
bool is_single_host(const Placement& placement) {
  const std::string& master = placement.master_address;
  if (placement.local_size == placement.size) return true;
  return master == "localhost" ? !placement.names_come_late : is_loopback(master);
}

std::string loopback_for(const std::string& master) {
  return is_loopback(master) ? master : "127.0.0.1";
}

void set(c10d::Store& store, const std::string& key, const std::string& value) {
  store.set(key, std::vector<std::uint8_t>(value.begin(), value.end()));
}

std::string get(c10d::Store& store, const std::string& key) {
  const std::vector<std::uint8_t> value = store.get(key);
  return {value.begin(), value.end()};
}

bool poll_until(Deadline deadline, absl::FunctionRef<bool()> done) {
  while (!done()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(kPollInterval);
  }
  return true;
}

}  // namespace lockstep::internal
