#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/flags.h"
#include "lockstep/examples/transformer/stop_signal.h"
#include "lockstep/examples/transformer/trainer.h"

int main(int argc, char** argv) {
  try {
    // `bazel run` starts programs elsewhere, and users' paths are relative to where they are.
    if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) {
      std::filesystem::current_path(folder);
    }
    const transformer::TrainOptions options = transformer::parse_flags(argc, argv);
    if (!options.checkpoints.output.empty()) transformer::catch_stop_signal();
    transformer::train(options, lockstep::init(options.world));
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "train: " + transformer::message_of(error) + "\n";
    return EXIT_FAILURE;
  }
}
