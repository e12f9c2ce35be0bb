#pragma once

#include <ATen/autocast_mode.h>

namespace lockstep::testing {

// To bf16, while it lives.
class Autocast {
 public:
  explicit Autocast(c10::Device device) : type_(device.type()) {
    at::autocast::set_autocast_dtype(type_, at::kBFloat16);
    at::autocast::set_autocast_enabled(type_, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(type_, false);
    at::autocast::clear_cache();
  }

 private:
  c10::DeviceType type_;
};

}  // namespace lockstep::testing
