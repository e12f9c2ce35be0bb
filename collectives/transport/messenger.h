#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "lockstep/collectives/streams/streams.h"

namespace lockstep::internal {

// Sends host tensors between two ranks of the world. Messages between a pair on one stream arrive
// in order, and streams do not wait for each other. Thread-safe.
class Messenger {
 public:
  class Transfer {
   public:
    virtual ~Transfer() = default;
    // Throws if the peer is lost or abort() was called.
    virtual void wait() = 0;
  };

  virtual ~Messenger() = default;

  // Neither blocks. The tensor must be left alone until the transfer has been waited for.
  virtual std::unique_ptr<Transfer> send(Stream stream, const at::Tensor& tensor, int to) = 0;
  virtual std::unique_ptr<Transfer> receive(Stream stream, const at::Tensor& tensor, int from) = 0;
  virtual void abort() = 0;
};

}  // namespace lockstep::internal
