// Tests run on the CPU, unless LOCKSTEP_TEST_DEVICE is `cuda`. Then they use a GPU, real or the
// stand-in, and are skipped if there is none.
#pragma once

#include <c10/core/DeviceType.h>

namespace lockstep::testing {

c10::DeviceType test_device_type();

}  // namespace lockstep::testing
