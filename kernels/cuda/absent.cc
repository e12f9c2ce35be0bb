// launcher.h in a build without CUDA.
#include <c10/util/Exception.h>

#include "lockstep/kernels/cuda/launcher.h"

namespace lockstep::internal::kernels::grid {

Launcher launcher_for(c10::Device device) {
  TORCH_CHECK(false, "this build of Lockstep has no kernels for ", device, " (see --config=cuda)");
}

}  // namespace lockstep::internal::kernels::grid
