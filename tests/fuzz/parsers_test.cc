// A quick, seeded stand-in for tools/fuzz.
#include "lockstep/tests/fuzz/parsers.h"

#include <gtest/gtest.h>

#include <random>

namespace lockstep::testing {
namespace {

TEST(Parsers, AcceptTheirSeedsAndSurviveChangesToThem) {
  std::mt19937 random(1);
  for (const auto& [name, target] : fuzz_targets()) {
    int refused = 0;
    for (const std::string& seed : target.seeds) {
      EXPECT_TRUE(target.parse(seed)) << name << ": " << seed;
      for (int i = 0; i < 500; ++i) {
        std::string input = seed;
        const std::size_t at = random() % input.size();
        const std::string other = seed.substr(random() % seed.size(), random() % 4);
        refused += target.parse(input.replace(at, random() % 4, other)) ? 0 : 1;
      }
    }
    EXPECT_GT(refused, 100) << name;
  }
}

}  // namespace
}  // namespace lockstep::testing
