// The delta rule's states. Their columns do not depend on each other, so a head is held as strips [rows, kStateStrip],
// and a strip stays in the first cache while many tokens pass over it.
#pragma once

#include "tiles.h"

namespace pagedmoe {

constexpr int kStripVectors = kLanes == 8 ? 4 : 2, kStateStrip = kStripVectors * kLanes;
constexpr int64_t kStripTokens = 64;  // The most that pass at once.

// A state that decays passes through the subnormal numbers, with which many CPUs are far slower.
struct WithoutSubnormals {
#if defined(__AVX2__)
  const unsigned before = _mm_getcsr();
  WithoutSubnormals() { _mm_setcsr(before | 0x8040); }
  ~WithoutSubnormals() { _mm_setcsr(before); }
#endif
};

// Some tokens of one head. Each reads the state with its probe, writes with its key, and reads with its query.
struct StripTokens {
  int64_t count, rows;
  Matrix<float> probe, key, query;
  const float* decays;
};

// Takes a strip from `source` to `target`. Each pass writes one token, and reads with the next one's probe.
// For a vector of columns, `written(token, column, what the probe saw)` gives what to write, and `emit` gets the output.
template <typename Written, typename Emit>
void advance_strip(const StripTokens& tokens, const float* source, float* target, const Written& written,
                   const Emit& emit) {
  Floats read[kStripVectors] = {};
  for (int64_t i = 0; i < tokens.rows; ++i) {
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      accumulate(read[v], load<Floats>(source + i * kStateStrip + v * kLanes), tokens.probe[0][i] - Floats{});
    }
  }
  for (int64_t t = 0; t < tokens.count; ++t, source = target) {
    const float *const q = tokens.query[t], *const k = tokens.key[t];
    const float* const next = tokens.probe[std::min(t + 1, tokens.count - 1)];
    const Floats decay = tokens.decays[t] - Floats{};
    Floats writes[kStripVectors], out[kStripVectors] = {};
    UNROLL for (int v = 0; v < kStripVectors; ++v) writes[v] = written(t, v * kLanes, decay * read[v]), read[v] = Floats{};
    for (int64_t i = 0; i < tokens.rows; ++i) {
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        Floats state = load<Floats>(source + i * kStateStrip + v * kLanes) * decay;
        accumulate(state, writes[v], k[i] - Floats{});
        store(target + i * kStateStrip + v * kLanes, state);
        accumulate(out[v], state, q[i] - Floats{});
        accumulate(read[v], state, next[i] - Floats{});
      }
    }
    UNROLL for (int v = 0; v < kStripVectors; ++v) emit(t, v * kLanes, out[v]);
  }
}

}  // namespace pagedmoe
