// What a job's ranks know, and no stranger does. It never travels, and no command line shows it.
#pragma once

#include <string>

namespace lockstep::internal {

inline constexpr char kSecretVariable[] = "LOCKSTEP_SECRET";
inline constexpr char kSecretFileVariable[] = "LOCKSTEP_SECRET_FILE";

// 128 random bits, as text.
std::string random_token();

// The first variable's value, or else what the second one's file holds, or else nothing. A file
// that is missing is made, for its owner alone. Throws if it cannot be made or read.
std::string secret_from_environment();

}  // namespace lockstep::internal
