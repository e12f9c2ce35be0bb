#pragma once

#include <map>
#include <string>

#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/saving/draft.h"

namespace lockstep::internal {

// Collective, within recoverable(). Deals the tensors to ranks by size, sends each to its writer
// alone, piece by piece, and appends it to that rank's draft. Rank `source` also writes `files`.
void write_contents(Runtime& runtime, Contents contents, int source,
                    const std::map<std::string, std::string>& files, Draft& draft);

}  // namespace lockstep::internal
