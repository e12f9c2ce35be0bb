#pragma once

namespace lockstep {

/// Where a collective was called, for error messages. Leave it to its default argument.
/// (std::source_location would tie the public headers to C++20.)
class CallSite {
 public:
  static constexpr CallSite current(const char* file = __builtin_FILE(),
                                    int line = __builtin_LINE()) {
    return {file, line};
  }

  constexpr const char* file() const { return file_; }
  constexpr int line() const { return line_; }

 private:
  constexpr CallSite(const char* file, int line) : file_(file), line_(line) {}

  const char* file_;
  int line_;
};

}  // namespace lockstep
