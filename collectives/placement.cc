#include "lockstep/collectives/placement.h"

#include <cstdlib>
#include <limits>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

constexpr int kAny = std::numeric_limits<int>::max();
constexpr int kMaxRanks = 1 << 20;
constexpr int kMaxPort = 65535;

std::optional<std::string> text_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> number_variable(const char* name, int least, int most) {
  const std::optional<std::string> text = text_variable(name);
  if (!text) return std::nullopt;
  int value = 0;
  if (!absl::SimpleAtoi(*text, &value)) {
    throw Error(absl::StrCat(name, " is '", *text, "', which is not a whole number"));
  }
  if (value < least || value > most) {
    throw Error(absl::StrCat(name, " is ", value, ", but must be from ", least, " to ", most));
  }
  return value;
}

template <typename T>
T required(std::optional<T> value, const char* name) {
  if (value) return *value;
  throw Error(absl::StrCat(name,
                           " is not set. Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, "
                           "or start the program with `lockstep run`"));
}

}  // namespace

Placement placement_from_environment() {
  const std::optional<int> rank = number_variable("RANK", -kAny, kAny);
  const std::optional<int> size = number_variable("WORLD_SIZE", 1, kMaxRanks);
  Placement placement;
  if (!rank && !size) return placement;
  placement.rank = required(rank, "RANK");
  placement.size = required(size, "WORLD_SIZE");
  placement.local_rank = number_variable("LOCAL_RANK", 0, kMaxRanks).value_or(-1);
  placement.local_size = number_variable("LOCAL_WORLD_SIZE", 1, kMaxRanks).value_or(-1);
  if (placement.size == 1) return placement;
  placement.master_address = required(text_variable("MASTER_ADDR"), "MASTER_ADDR");
  placement.master_port = required(number_variable("MASTER_PORT", 1, kMaxPort), "MASTER_PORT");
  placement.launcher_hosts_store = text_variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return placement;
}

}  // namespace lockstep::internal
