#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {

// Numbers that ranks add up, element by element, in the round that starts a meeting. Equal
// neighbours travel as one, so a count that is the same for every parameter costs a few bytes.
// All that lies past its end is zero.
class Tally {
 public:
  Tally() = default;
  explicit Tally(std::span<const double> values);

  void append(double value, std::size_t count = 1);
  void add(const Tally& other);
  // The first `count`.
  std::vector<double> values(std::size_t count) const;

  std::string encoded() const { return encode(values_, counts_); }
  void read_from(WireReader& reader) { reader.read(values_, counts_); }

 private:
  std::vector<double> values_;
  std::vector<std::uint64_t> counts_;  // How often each is repeated.
};

}  // namespace lockstep::internal
