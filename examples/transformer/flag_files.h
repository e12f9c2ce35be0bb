#pragma once

#include <string>
#include <vector>

namespace transformer {

/// Replaces each --flagfile with the flags in it, a line each. Unlike Abseil, it drops what editors
/// add: a byte-order mark, and a line's trailing spaces and carriage return.
std::vector<std::string> expand_flag_files(std::vector<std::string> arguments);

}  // namespace transformer
