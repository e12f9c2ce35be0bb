#pragma once

#include <torch/arg.h>

#include <chrono>
#include <filesystem>

#include "lockstep/collectives/world.h"

namespace lockstep {

struct ProfilerOptions {
  /// Keeps what save_trace() needs: the first 200,000 tasks and waits of each rank.
  TORCH_ARG(bool, trace) = false;
};

/// Times this rank's communication for as long as it lives. A world can have one at a time.
class Profiler {
 public:
  /// Not collective.
  explicit Profiler(World world, const ProfilerOptions& options = {});
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// How long compute has stood still, waiting for data or for other ranks, since the last call. On
  /// CUDA it waits for the device. Not collective.
  std::chrono::duration<double> take_exposed_time();
  /// The same without waiting: what the device has not got to yet is left for a later call of
  /// either.
  std::chrono::duration<double> poll_exposed_time();

  /// Collective, and not after a rank has joined. Rank 0 writes all ranks' compute, gathers,
  /// reduces and waits as a Chrome trace, which ui.perfetto.dev opens. Needs
  /// ProfilerOptions::trace. If the file cannot be written, every rank throws an Error, and the
  /// world stays usable.
  void save_trace(const std::filesystem::path& path, CallSite site = CallSite::current());

 private:
  World world_;
};

}  // namespace lockstep
