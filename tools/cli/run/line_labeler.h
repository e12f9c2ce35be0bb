#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::internal::cli {

// Merges several byte streams into one in which each line starts with its source's label and holds
// no other source's text. A line is held back until it is whole, unless it is being redrawn with
// '\r' or is very long. Another source may then cut in, and the rest gets a line of its own.
class LineLabeler {
 public:
  static constexpr size_t kMostBytesHeld = size_t{1} << 20;

  // Returns the new source's number.
  size_t add_source(std::string label);

  // These return the text to show now.
  std::string feed(size_t source, std::string_view bytes);
  std::string finish(size_t source);

 private:
  struct Source {
    std::string label;
    std::string held;
    bool partly_shown = false;  // Of the current line.
    bool redrawn = false;
  };

  void show_held(size_t source, std::string& out);
  void return_carriage(size_t source, std::string& out);
  void end_line(size_t source, std::string& out);

  std::vector<Source> sources_;
  std::optional<size_t> line_owner_;  // Whose unfinished line the merged stream ends with.
  bool needs_label_ = true;
};

}  // namespace lockstep::internal::cli
