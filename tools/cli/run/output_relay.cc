#include "lockstep/tools/cli/run/output_relay.h"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "lockstep/tools/cli/run/line_labeler.h"

namespace lockstep::internal::cli {
namespace {

bool same_file(int a, int b) {
  struct stat first = {};
  struct stat second = {};
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

// One pipe's way to one of our standard streams.
class Route {
 public:
  Route(FileDescriptor pipe, const ProcessOutput& process, LineLabeler& labeler, int destination)
      : pipe_(std::move(pipe)),
        labeler_(&labeler),
        source_(labeler.add_source(process.label)),
        destination_(destination),
        log_(process.log) {}

  int pipe() const { return pipe_.get(); }

  void copy_available() {
    std::array<char, 1 << 16> buffer;
    const ssize_t size = read(pipe_.get(), buffer.data(), buffer.size());
    if (size > 0) {
      if (log_) log_->write(std::string_view(buffer.data(), size), destination_);
      write_all(destination_, labeler_->feed(source_, std::string_view(buffer.data(), size)));
    } else {
      finish();
    }
  }

  void finish() {
    write_all(destination_, labeler_->finish(source_));
    pipe_.close();
  }

 private:
  FileDescriptor pipe_;
  LineLabeler* labeler_;
  size_t source_;
  int destination_;
  std::shared_ptr<LogFile> log_;
};

}  // namespace

void relay_output(std::vector<ProcessOutput> processes, FileDescriptor done) {
  LineLabeler out_labeler;
  LineLabeler separate_labeler;
  // On a shared terminal or log, an error must not land in the middle of a progress line.
  LineLabeler& err_labeler =
      same_file(STDOUT_FILENO, STDERR_FILENO) ? out_labeler : separate_labeler;
  std::vector<Route> routes;
  for (ProcessOutput& process : processes) {
    routes.emplace_back(std::move(process.out), process, out_labeler, STDOUT_FILENO);
    routes.emplace_back(std::move(process.err), process, err_labeler, STDERR_FILENO);
  }

  std::vector<pollfd> watched(routes.size() + 1,
                              {.fd = done.get(), .events = POLLIN, .revents = 0});
  for (bool finishing = false;;) {
    for (size_t i = 0; i < routes.size(); ++i) watched[i].fd = routes[i].pipe();
    const int ready = poll(watched.data(), watched.size(), /*timeout=*/-1);
    if (ready == -1) continue;
    // One poll is not a snapshot: a last write may fall between its looks at a pipe and at `done`.
    if (finishing && ready == 1) break;
    finishing = watched.back().revents != 0;
    for (size_t i = 0; i < routes.size(); ++i) {
      if (watched[i].revents != 0) routes[i].copy_available();
    }
  }
  for (Route& route : routes) route.finish();
}

}  // namespace lockstep::internal::cli
