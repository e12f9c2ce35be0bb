#include "lockstep/collectives/consensus.h"

#include "lockstep/collectives/control/message.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

// A type of its own, as any other exception means that the ranks are out of step.
struct AgreedFailure : std::exception {
  bool is_damage = false;
  std::string message;
};

}  // namespace

void all_or_none(Runtime& runtime, absl::FunctionRef<void()> local) {
  std::string failure;
  try {
    local();
  } catch (const DamagedFile& error) {
    failure = encode(true, std::string(error.what_without_backtrace()));
  } catch (const std::exception& error) {
    failure = encode(false, std::string(message_of(error)));
  }
  failure = runtime.channel().any(failure, "the outcome of a call that may fail");
  if (failure.empty()) return;
  AgreedFailure agreed;
  WireReader(failure).read(agreed.is_damage, agreed.message);
  throw AgreedFailure(agreed);
}

std::exception_ptr recoverable(absl::FunctionRef<void()> body) {
  try {
    body();
    return nullptr;
  } catch (const AgreedFailure& agreed) {
    return agreed.is_damage ? std::make_exception_ptr(DamagedFile(agreed.message))
                            : std::make_exception_ptr(Error(agreed.message));
  }
}

void meet_everyone(Runtime& runtime, const std::string& call, CallSite site,
                   absl::FunctionRef<void()> body) {
  const Runtime::Lock lock = runtime.enter();
  std::exception_ptr error;
  runtime.sequencer().meet_to_create(call, site, [&] { error = recoverable(body); });
  if (error) std::rethrow_exception(error);
}

}  // namespace lockstep::internal
