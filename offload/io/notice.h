#pragma once

#include <cstdio>
#include <mutex>
#include <set>
#include <string>

#include "absl/base/no_destructor.h"

namespace lockstep::internal {

// Prints `message` on standard error, unless this process has spoken of `topic` before.
inline void say_once(const std::string& topic, const std::string& message) {
  static absl::NoDestructor<std::mutex> mutex;
  static absl::NoDestructor<std::set<std::string>> said;
  const std::scoped_lock lock(*mutex);
  if (said->insert(topic).second) std::fprintf(stderr, "lockstep: %s\n", message.c_str());
}

}  // namespace lockstep::internal
