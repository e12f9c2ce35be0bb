// The encoding of control messages. All ranks run one build on one architecture, so values travel
// as they lie in memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {

// Structs qualify only without padding, whose bytes would make equal values encode differently.
template <typename T>
concept WireValue = std::is_floating_point_v<T> || std::is_same_v<T, bool> ||
                    (std::has_unique_object_representations_v<T> && !std::is_pointer_v<T> &&
                     !std::is_array_v<T> && !std::is_same_v<T, std::string_view>);

class WireWriter {
 public:
  template <WireValue T>
  void write(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
  void write(std::string_view text) {
    write(static_cast<std::uint32_t>(text.size()));
    bytes_.append(text);
  }
  template <typename T>
  void write(const std::vector<T>& items) {
    write(static_cast<std::uint32_t>(items.size()));
    for (const auto& item : items) write(item);
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <WireValue T>
  void read(T& value) {
    const std::string_view bytes = take(sizeof(T));
    std::memcpy(&value, bytes.data(), bytes.size());
  }
  void read(std::string& text) { text = take(next<std::uint32_t>()); }
  template <typename T>
  void read(std::vector<T>& items) {
    items.clear();
    for (auto count = next<std::uint32_t>(); count > 0; --count) items.push_back(next<T>());
  }
  template <typename A, typename B, typename... Rest>
  void read(A& first, B& second, Rest&... rest) {
    read(first);
    read(second, rest...);
  }

  template <typename T>
  T next() {
    T value{};
    read(value);
    return value;
  }

  bool is_at_end() const { return rest_.empty(); }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) {
      throw Error("a control message is malformed; do all ranks run the same build of Lockstep?");
    }
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

template <typename... Ts>
std::string encode(const Ts&... values) {
  WireWriter writer;
  (writer.write(values), ...);
  return writer.take();
}

template <typename T>
T decode(std::string_view bytes) {
  return WireReader(bytes).next<T>();
}

}  // namespace lockstep::internal
