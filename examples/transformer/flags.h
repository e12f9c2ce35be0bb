#pragma once

#include "lockstep/examples/transformer/options.h"

namespace transformer {

/// Reads the command line, without opening any file but a --flagfile. Throws on a value that makes
/// no sense. Abseil ends the process on --help, an unknown flag or a value of the wrong type.
TrainOptions parse_flags(int argc, char** argv);

}  // namespace transformer
