#include "lockstep/tools/cli/run/line_labeler.h"

#include <utility>

namespace lockstep::internal::cli {

size_t LineLabeler::add_source(std::string label) {
  sources_.emplace_back().label = std::move(label);
  return sources_.size() - 1;
}

std::string LineLabeler::feed(size_t source, std::string_view bytes) {
  Source& state = sources_[source];
  std::string out;
  for (const char byte : bytes) {
    if (byte == '\n') {
      end_line(source, out);
    } else if (byte == '\r') {
      return_carriage(source, out);
    } else {
      state.held += byte;
    }
  }
  if (state.redrawn ? !state.held.empty() : state.held.size() >= kMostBytesHeld) {
    show_held(source, out);
  }
  return out;
}

std::string LineLabeler::finish(size_t source) {
  std::string out;
  if (!sources_[source].held.empty() || sources_[source].partly_shown) end_line(source, out);
  return out;
}

void LineLabeler::show_held(size_t source, std::string& out) {
  Source& state = sources_[source];
  if (line_owner_ && line_owner_ != source) {
    out += '\n';
    needs_label_ = true;
  }
  if (std::exchange(needs_label_, false)) out += state.label;
  out += state.held;
  state.held.clear();
  state.partly_shown = true;
  line_owner_ = source;
}

void LineLabeler::return_carriage(size_t source, std::string& out) {
  if (!sources_[source].held.empty()) show_held(source, out);
  if (line_owner_ == source) {
    out += '\r';
    needs_label_ = true;
  }
  sources_[source].redrawn = true;
}

void LineLabeler::end_line(size_t source, std::string& out) {
  Source& state = sources_[source];
  if (!state.held.empty() || !state.partly_shown) show_held(source, out);
  if (line_owner_ == source) {  // Or else the source that cut in has ended the line already.
    out += '\n';
    needs_label_ = true;
    line_owner_.reset();
  }
  state.partly_shown = false;
  state.redrawn = false;
}

}  // namespace lockstep::internal::cli
