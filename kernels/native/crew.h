// The threads that share a kernel's tasks.
//
// A decoding step has over a hundred calls of some tens of microseconds each. XLA's own threads sleep between them, and
// take as long to wake. These watch for the next call for a while first.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace pagedmoe {

class Crew {
 public:
  // The first call fixes the size, which counts the caller. It is never destroyed, as its threads never end.
  static Crew& of(int64_t size) {
    static Crew* const crew = new Crew(size);
    return *crew;
  }

  // Calls `task(context, i)` for each i below `count`. The caller works alone while another has the crew.
  void run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    const std::unique_lock<std::mutex> own(owner_, std::try_to_lock);
    if (count < 2 || !own) {
      for (int64_t i = 0; i < count; ++i) task(context, i);
      return;
    }
    task_ = task, context_ = context;
    std::fegetenv(&arithmetic_);  // XLA flushes subnormals, and a task's bits must not depend on its thread.
    const int64_t size = shares_.size();
    for (int64_t i = 0; i < size; ++i) shares_[i].next = count * i / size, shares_[i].end = count * (i + 1) / size;
    open_ = ++calls_;
    if (sleepers_) std::lock_guard<std::mutex>{bed_}, alarm_.notify_all();
    work(0);
    open_ = 0;
    for (int turn = 0; working_; ++turn) relax(turn);
  }

 private:
  static constexpr std::chrono::microseconds kWatch{300};

  // Neighbouring tasks read neighbouring memory, so a thread takes its own run of them before it helps with others'.
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  explicit Crew(int64_t size) : shares_(size > 1 ? size : 1) {
    for (int64_t i = 1; i < size; ++i) std::thread([this, i] { serve(i); }).detach();
  }

  // After a few microseconds, any other thread that wants the core gets it.
  static void relax(int turn) {
    if (turn >= 128) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void work(int64_t own) {
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(own + turn) % shares_.size()];
      for (int64_t i; share.next < share.end && (i = share.next++) < share.end;) task_(context_, i);
    }
  }

  void serve(int64_t own) {
    for (int64_t seen = 0;;) {
      const auto called = [&] { const int64_t call = open_; return call && call != seen; };
      const auto until = std::chrono::steady_clock::now() + kWatch;
      for (int turn = 0; !called() && (turn < 128 || std::chrono::steady_clock::now() < until); ++turn) relax(turn);
      if (!called()) {
        std::unique_lock<std::mutex> lock(bed_);
        const int64_t last = calls_;
        ++sleepers_, alarm_.wait(lock, [&] { return called() || calls_ != last; }), --sleepers_;
      }
      ++working_;  // The call's fields now stay as they are, if it is still open.
      if (const int64_t call = open_) seen = call, std::fesetenv(&arithmetic_), work(own);
      --working_;
    }
  }

  std::vector<Share> shares_;
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::fenv_t arithmetic_;
  std::atomic<int64_t> calls_{0}, open_{0}, working_{0}, sleepers_{0};  // `open_` is the call that may be joined, or 0.
  std::mutex owner_, bed_;
  std::condition_variable alarm_;
};

}  // namespace pagedmoe
