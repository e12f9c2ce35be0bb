// Users' text stays text, wherever it is written.
#pragma once

#include <string>
#include <string_view>

#include "lockstep/tools/cli/command.h"

namespace lockstep::internal::cli {

// One word for a POSIX shell, and several with spaces between them.
std::string shell_word(std::string_view text);
std::string shell_words(Arguments words);

// The path of this program.
std::string own_path();

}  // namespace lockstep::internal::cli
