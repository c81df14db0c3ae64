#include <atomic>
#include <shared_mutex>
#include <string_view>
#include <vector>

#include "calls.h"

namespace pagedmoe {

// Python's. It leaves in `failure` why it failed, or an empty text.
using Answer = void (*)(const char* call, int64_t length, void** arrays, char* failure, int64_t room);

static std::atomic<Answer> answer;
static std::shared_mutex answering;

extern "C" void pagedmoe_answer_with(Answer function) { answer = function; }

// Waits for the calls under way. Later ones fail.
extern "C" void pagedmoe_stop_answering() {
  answer = nullptr;
  answering.lock(), answering.unlock();
}

static ffi::Error host_call(ffi::RemainingArgs given, ffi::Result<ffi::AnyBuffer> out, std::string_view call) {
  std::vector<void*> arrays{out->untyped_data()};
  for (size_t i = 0; i < given.size(); ++i) arrays.push_back(given.get<ffi::AnyBuffer>(i)->untyped_data());
  char failure[8192] = "the call to the host was interrupted";  // ctypes drops an exception that reaches it.
  std::shared_lock under_way(answering);
  if (Answer own = answer) own(call.data(), call.size(), arrays.data(), failure, sizeof failure);
  return *failure ? ffi::Error::Internal(failure) : ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_host_call, host_call,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::AnyBuffer>().Attr<std::string_view>("call"));

}  // namespace pagedmoe
