// What a line of a rank's log says about why a job failed.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::internal::cli {

enum class Fault : std::uint8_t { kMemory, kShapes, kNetwork, kKill, kStorage, kOther };

// In order of how near to the cause it is.
enum class Standing : std::uint8_t {
  kCause,    // A rank's own error, or the launcher's or scheduler's word of a kill.
  kHearsay,  // What another rank was told.
  kSymptom,  // A time-out or a lost connection, as follows any failure elsewhere.
  kExit,     // An exit code, and no more.
};

struct Evidence {
  Standing standing;
  Fault fault;
  std::optional<int> about{};  // The rank that the line blames.
};

// Nothing for an ordinary line.
std::optional<Evidence> weigh(std::string_view line);

// The number after the first `word`, such as "rank", and any of " -_=" that follow it.
std::optional<int> number_after(std::string_view text, std::string_view word);

std::string_view name_of(Fault fault);
std::string_view advice_for(Fault fault);

}  // namespace lockstep::internal::cli
