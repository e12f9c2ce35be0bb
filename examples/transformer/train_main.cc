#include <csignal>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/flags.h"
#include "lockstep/examples/transformer/stop_signal.h"
#include "lockstep/examples/transformer/trainer.h"

int main(int argc, char** argv) {
  constexpr int kSignalStatusBase = 128;
  try {
    // `bazel run` starts programs elsewhere, and users' paths are relative to where they are.
    if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) {
      std::filesystem::current_path(folder);
    }
    const transformer::StartOptions start = transformer::parse_flags(argc, argv);
    const transformer::Ending ending = transformer::train(start, lockstep::init(start.world));
    // As a shell reports signals, so that neither a script nor a scheduler takes the run for done.
    if (transformer::was_interrupted()) return kSignalStatusBase + SIGINT;
    return ending == transformer::Ending::kStopped ? kSignalStatusBase + SIGTERM : EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "train: " + transformer::message_of(error) + "\n";
    return EXIT_FAILURE;
  }
}
