// Prints the seconds that it takes one thread to read the given files and checksum them, through
// one small buffer.

#include <chrono>
#include <iostream>
#include <span>
#include <string>

#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/offload/io/file.h"

int main(int argc, char** argv) {
  namespace internal = lockstep::internal;
  const auto start = std::chrono::steady_clock::now();
  std::string buffer(internal::kChecksumBlockBytes, 0);
  for (const char* path : std::span(argv, argc).subspan(1)) {
    const internal::File file = internal::File::open_to_read(path);
    internal::FileRecord record;
    for (const std::int64_t size = file.size(); record.bytes < size;) {
      const std::span<char> block =
          std::span(buffer).first(std::min(std::ssize(buffer), size - record.bytes));
      file.read(block, record.bytes);
      record.extend({block.data(), block.size()});
    }
  }
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()
            << "\n";
}
