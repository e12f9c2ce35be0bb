#pragma once

#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/saving/draft.h"

namespace lockstep::internal {

// Collective, within recoverable(). Deals the tensors to ranks by size, sends each to its writer
// alone, piece by piece, and appends it to that rank's draft. Rank `source` also writes the
// contents' files.
void write_contents(Runtime& runtime, Contents contents, int source, Draft& draft);

}  // namespace lockstep::internal
