#pragma once

#include <memory>

#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// For a group with equally many ranks on each of several hosts, numbered host by host. A value
// crosses to another host once, and is shared or summed there.
//
// `within` has the group's ranks on this host, and `across` those with this rank's place on each
// host. Both must take tensors of any length. `flat` has the whole group.
std::unique_ptr<Transport> make_two_level_transport(std::unique_ptr<Transport> within,
                                                    std::unique_ptr<Transport> across,
                                                    std::unique_ptr<Transport> flat);

}  // namespace lockstep::internal
