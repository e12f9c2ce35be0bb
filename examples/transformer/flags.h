#pragma once

#include <filesystem>

#include "lockstep/collectives/init_options.h"
#include "lockstep/examples/transformer/options.h"

namespace transformer {

/// What is needed to find the run that is resumed, on which the other options depend.
struct StartOptions {
  lockstep::InitOptions world;
  std::filesystem::path resume;
  std::filesystem::path output;
};

/// Reads the command line, without opening any file but a --flagfile. Throws on a value that makes
/// no sense. Abseil ends the process on --help, an unknown flag or a value of the wrong type.
StartOptions parse_flags(int argc, char** argv);

/// The command line's options, with `inherited` in place of the defaults. Throws likewise.
TrainOptions read_options(const RunFlags& inherited);

}  // namespace transformer
