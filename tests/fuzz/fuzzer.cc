// libFuzzer's entry points. LOCKSTEP_FUZZ names the parser, and the first argument the corpus.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>

#include "lockstep/tests/fuzz/parsers.h"

namespace {

const lockstep::testing::FuzzTarget* target = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer looks for these names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** argv) {
  target = &lockstep::testing::fuzz_targets().at(std::getenv("LOCKSTEP_FUZZ"));
  for (std::size_t i = 0; i < target->seeds.size(); ++i) {
    std::ofstream(std::string((*argv)[1]) + "/seed-" + std::to_string(i), std::ios::binary)
        << target->seeds[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  target->parse({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
