// Prints the bytes a second that some threads read from memory: the best of several access patterns.
// Usage: read_rate THREADS. cpu_inference.py builds and runs it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

typedef uint64_t Line __attribute__((vector_size(64)));

constexpr size_t kLines = (size_t{1} << 30) / sizeof(Line);
volatile uint64_t sink;

template <typename Work>
double seconds(size_t threads, Work work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> running;
  for (size_t i = 0; i < threads; ++i) running.emplace_back(work, kLines / threads * i, kLines / threads);
  for (std::thread& thread : running) thread.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int main(int, char** arguments) {
  const size_t threads = std::atoi(arguments[1]);
  void* memory = mmap(nullptr, kLines * sizeof(Line), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
#if defined(MADV_HUGEPAGE)
  madvise(memory, kLines * sizeof(Line), MADV_HUGEPAGE);
#endif
  Line* lines = static_cast<Line*>(memory);
  seconds(threads, [&](size_t first, size_t count) { std::fill_n(lines + first, count, Line{} + 1); });
  double best = 1e9;
  for (size_t streams : {1, 4, 8}) {
    for (size_t lead : {0, 16, 128}) {
      best = std::min(best, seconds(threads, [&](size_t first, size_t count) {
        uint64_t sum = 0;
        for (size_t i = first, length = count / streams; i < first + length; ++i) {
          for (size_t stream = 0; stream < streams; ++stream) {
            __builtin_prefetch(lines + i + stream * length + lead, 0, 2);
            sum ^= lines[i + stream * length][0];  // Any word brings its whole line.
          }
        }
        sink = sum;
      }));
    }
  }
  std::printf("%.0f\n", kLines * sizeof(Line) / best);
}
