#pragma once

#include <string>
#include <string_view>

namespace lockstep::internal::cli {

// A line of a flag file, with an absolute path.
std::string path_flag(std::string_view name, const std::string& path);

// Throws rather than replace a file that it did not write, or that has been edited since.
void write_recipe(const std::string& path, const std::string& flags);

}  // namespace lockstep::internal::cli
