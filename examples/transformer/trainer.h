#pragma once

#include <exception>
#include <string>

#include <cstdint>
#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/flags.h"

namespace transformer {

enum class Ending : std::uint8_t { kFinished, kStopped };

/// Collective. Runs a whole job: trains, evaluates, and prints a sample. If it throws, it has first
/// passed the message on to the other ranks.
Ending train(const StartOptions& start, const lockstep::World& world);

/// What to show the user: libtorch's what() has a backtrace.
std::string message_of(const std::exception& error);

}  // namespace transformer
