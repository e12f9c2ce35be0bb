#pragma once

#include <string>

namespace transformer {

/// Makes a model's bytes safe to print: valid UTF-8, with no control character but newline and tab.
std::string printable(const std::string& bytes);

}  // namespace transformer
