#pragma once

#include <cstdint>
#include <cstdlib>
#include <random>
#include <string>

namespace lockstep::testing {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}
  int below(unsigned limit) { return static_cast<int>(random_() % limit); }
  bool one_in(unsigned odds) { return below(odds) == 0; }
  std::uint64_t seed() { return random_(); }

 private:
  std::mt19937_64 random_;
};

// How many cases a property test draws. LOCKSTEP_TEST_RUNS asks for more.
inline int runs_or(int quick) {
  const char* runs = std::getenv("LOCKSTEP_TEST_RUNS");
  return runs == nullptr ? quick : std::stoi(runs);
}

}  // namespace lockstep::testing
