// Every parser of users' files, as a function of bytes, for tools/fuzz and for parsers_test.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::testing {

struct FuzzTarget {
  // Returns whether the input was accepted. Aborts if it was accepted wrongly, or refused without
  // the file's name.
  std::function<bool(std::string_view)> parse;
  // Valid inputs.
  std::vector<std::string> seeds;
};

const std::map<std::string, FuzzTarget>& fuzz_targets();

}  // namespace lockstep::testing
