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
    transformer::train(start, lockstep::init(start.world));
    // As a shell reports Ctrl-C, so that a script does not go on to its next command.
    return transformer::was_interrupted() ? kSignalStatusBase + SIGINT : EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "train: " + transformer::message_of(error) + "\n";
    return EXIT_FAILURE;
  }
}
