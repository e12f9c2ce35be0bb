#include "lockstep/collectives/launch/master.h"

#include <cstdint>
#include <thread>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/secret.h"
#include "lockstep/collectives/network/addresses.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

constexpr int kFirstPort = 20000;
constexpr int kPortCount = 9000;
constexpr int kCandidates = 8;
constexpr int kStride = 1117;
constexpr milliseconds kKnockInterval{20};
constexpr milliseconds kLookUpInterval{250};

std::string resolve_master(const Placement& placement, Deadline deadline) {
  while (true) {
    try {
      return resolve(placement.master_address);
    } catch (const Error& error) {
      if (!placement.names_come_late || Clock::now() > deadline) {
        throw Error(absl::StrCat(error.what_without_backtrace(), ". Check MASTER_ADDR"));
      }
    }
    std::this_thread::sleep_for(kLookUpInterval);
  }
}

std::string master_address(const Placement& placement, Deadline deadline) {
  if (is_single_host(placement)) return loopback_for(placement.master_address);
  std::string address = resolve_master(placement, deadline);
  // On rank 0's own host, its name may lead to loopback, or to a proxy that forwards to it.
  const bool leads_elsewhere =
      is_loopback(address) || (placement.rank == 0 && !is_own_address(address));
  if (!leads_elsewhere) return address;
  return placement.interface.empty() ? main_address() : address_of_interface(placement.interface);
}

std::vector<int> ports_of(const Placement& placement) {
  return placement.master_port != 0 ? std::vector{placement.master_port}
                                    : ports_of_job(placement.job);
}

Listener listen(const Placement& placement, const std::string& address) {
  std::string failure;
  for (const int port : ports_of(placement)) {
    try {
      return {address, port};
    } catch (const Error& error) {
      failure = error.what_without_backtrace();
    }
  }
  throw Error(absl::StrCat(failure, ". Choose another MASTER_PORT"));
}

Socket connect(const Placement& placement, const std::string& address, const Membership& membership,
               Deadline deadline) {
  const std::vector<int> ports = ports_of(placement);
  do {
    for (const int port : ports) {
      std::optional<Socket> socket =
          enter({address, port, placement.rank, placement.master_port == 0}, membership, deadline);
      if (socket) return std::move(*socket);
    }
    std::this_thread::sleep_for(kKnockInterval);
  } while (Clock::now() < deadline);
  throw Error(absl::StrCat("rank 0 did not arrive: nothing answered for it in time at ",
                           placement.master_address, " (", address, "), port ",
                           absl::StrJoin(ports, " or "), ". Check MASTER_ADDR and MASTER_PORT"));
}

}  // namespace

Master reach_master(const Placement& placement, Deadline deadline) {
  const std::string address = master_address(placement, deadline);
  const Membership membership{placement.job, placement.size, secret_from_environment()};
  if (placement.rank != 0) {
    return {address, store_at(connect(placement, address, membership, deadline))};
  }
  const auto server = std::make_shared<StoreServer>();
  return {address, store_of(server),
          std::make_shared<Door>(listen(placement, address), membership,
                                 [server](Socket member) { server->serve(std::move(member)); })};
}

std::vector<int> ports_of_job(const std::string& job) {
  const auto first =
      static_cast<int>(static_cast<std::uint32_t>(absl::ComputeCrc32c(job)) % kPortCount);
  std::vector<int> ports;
  for (int i = 0; i < kCandidates; ++i) {
    ports.push_back(kFirstPort + ((first + (i * kStride)) % kPortCount));
  }
  return ports;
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

}  // namespace lockstep::internal
