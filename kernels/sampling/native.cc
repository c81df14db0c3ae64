// A task is one row of logits. It gets the token of `xla.py`, unless two are so close that rounding decides.

#include <array>
#include <cmath>

#include "../native/calls.h"

namespace pagedmoe {
namespace sampling {

struct Whole {
  int32_t lane;
  uint32_t seed[2];
  int32_t position, top_k, adjusted, greedy;
};

struct Real {
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
};

// The lanes from `at` on of an array of `size`, with `fill` past its end.
template <typename V, typename T>
INLINE V load_within(const T* array, int64_t at, int64_t size, T fill) {
  if (at + kLanes <= size) return load<V>(array + at);
  V lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = at + lane < size ? array[at + lane] : fill;
  return lanes;
}

INLINE float total(Floats x) { return sum_lanes<1>(&x), x[0]; }
INLINE int64_t count_of(Ints minus_ones) { return -total(__builtin_convertvector(minus_ones, Floats)); }

// Of `term(at)` for each vector of an array. It adds in runs, as one long sum would lose the many small terms.
template <typename Term>
INLINE float sum_over(int64_t size, Term term) {
  double sum = 0;
  for (int64_t first = 0; first < size; first += 64 * kLanes) {
    Floats run = {};
    for (int64_t at = first; at < std::min(first + 64 * kLanes, size); at += kLanes) run += term(at);
    sum += total(run);
  }
  return sum;
}

inline float highest(const float* values, int64_t size) {
  Floats most = Floats{} - INFINITY;
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats next = load_within<Floats>(values, at, size, -INFINITY);
    most = next > most ? next : most;
  }
  float result = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) result = std::max(result, most[lane]);
  return result;
}

inline float log_sum_exp(const float* values, int64_t size) {
  const float most = highest(values, size);
  return most + std::log(sum_over(size, [&](int64_t at) INLINE_LAMBDA {
    return exponential(load_within<Floats>(values, at, size, -INFINITY) - most);
  }));
}

// Threefry-2x32 (Salmon et al., 2011) of the counter (0, `counter`), as JAX's keys use it.
template <typename Word>
INLINE std::array<Word, 2> threefry(const uint32_t* key, Word counter) {
  constexpr int kTurns[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  Word a = Word{} + keys[0], b = counter + keys[1];
  UNROLL for (int round = 1; round <= 5; ++round) {
    UNROLL for (int turn : kTurns[1 - round % 2]) a += b, b = (b << turn | b >> (32 - turn)) ^ a;
    a += keys[round % 3], b += keys[(round + 1) % 3] + round;
  }
  return {a, b};
}

// Values `places` of an array from `jax.random.uniform`.
INLINE Floats uniform(const uint32_t* key, Pairs places) {
  const auto [a, b] = threefry(key, places);
  return (Floats)((a ^ b) >> 9 | 0x3f800000) - 1.f;
}

// The tokens that may still be drawn, ascending, and the rest of a last vector. No score is positive, so the bits of
// its size, its *depth*, are in its order downward.
struct Candidates {
  float *scores, *weights;
  int32_t* ids;
  int64_t count;

  Ints depths(int64_t at) const { return load<Ints>(scores + at) & INT32_MAX; }

  void keep_down_to(int32_t deepest) {
    int64_t kept = 0;
    for (int64_t at = 0; at < count; ++at) {
      const float score = scores[at];
      scores[kept] = score, weights[kept] = weights[at], ids[kept] = ids[at];
      kept += (load<int32_t>(&score) & INT32_MAX) <= deepest;
    }
    count = kept;
    store(scores + count, Floats{} - INFINITY), store(weights + count, Floats{});
  }

  // Keeps the best whose weights reach `goal`, and those tied with the last. It finds that one's depth bit by bit.
  void cut(float goal) {
    int32_t depth = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
      Ints left = {};
      const float sum = sum_over(count, [&](int64_t at) INLINE_LAMBDA {
        const Ints above = depths(at) < (depth | bit);
        return left += above, (Floats)(load<Ints>(weights + at) & above);
      });
      if (sum < goal) {
        depth |= bit;
      } else if (count_of(left) < count / 4) {
        keep_down_to((depth | bit) - 1);
      }
    }
    keep_down_to(depth);
  }

  void truncate(int64_t top_k, float top_p, float min_p) {
    const float deepest = std::fabs(std::log(min_p));
    if (min_p > 0) keep_down_to(load<int32_t>(&deepest));
    if (top_k > 0 && top_k < count) cut(top_k);
    if (top_p >= 1) return;
    cut(top_p * sum_over(count, [&](int64_t at) INLINE_LAMBDA {
      const Floats own = exponential(load<Floats>(scores + at));
      return store(weights + at, own), own;
    }));
  }

  // By Gumbel-max, with the noise of `jax.random.gumbel` in its mode "high".
  int32_t draw(const uint32_t* key, uint32_t vocabulary) const {
    float best = -INFINITY;
    int32_t chosen = ids[0];
    for (int64_t at = 0; at < count; at += kLanes) {
      const Floats high = uniform(key, load<Pairs>(ids + at));
      // The noise is less than -log(high), so few tokens need their logarithms.
      const Ints may_win = high < exponential(load<Floats>(scores + at) - best + 0.01f);
      if (!count_of(may_win)) continue;
      const Floats low = uniform(key, load<Pairs>(ids + at) + vocabulary);
      for (int lane = 0; lane < std::min<int64_t>(kLanes, count - at); ++lane) {
        const float x = high[lane] >= 0.5f ? high[lane] : high[lane] + 0x1p-23f * low[lane] + 0x1p-47f;
        const float noisy = scores[at + lane] - std::log(-std::log1p(-x));
        if (noisy > best) best = noisy, chosen = ids[at + lane];
      }
    }
    return chosen;
  }
};

static ffi::Error choose_tokens(ffi::ThreadPool pool, int64_t valid_ids, FloatBuffer logits, Indices wholes,
                                FloatBuffer reals, Indices drafts, Indices allowed, Indices counts, FloatBuffer bias,
                                ffi::Result<Indices> tokens, ffi::Result<FloatBuffer> totals) {
  const int64_t columns = logits.dimensions()[1], vocabulary = logits.dimensions()[2];
  const int64_t size = std::min(valid_ids, vocabulary);
  parallel_for(pool, tokens->element_count(), [&](int64_t row) {
    const int64_t sequence = row / columns, column = row % columns;
    const auto whole = load<Whole>(as_rows(wholes)[sequence]);
    const auto real = load<Real>(as_rows(reals)[sequence]);
    const int32_t* const own_drafts = as_rows(drafts)[sequence];
    int32_t& token = tokens->typed_data()[row];
    token = 0, totals->typed_data()[row] = 0;
    if (whole.lane >= counts.dimensions()[0] || (column && own_drafts[column - 1] < 0)) return;
    const float* const given = as_rows(logits)[row];
    totals->typed_data()[row] = log_sum_exp(given, vocabulary);

    const Matrix<float> memory = workspace<float, Candidates>(2, divide_up(size, kLanes) * kLanes);
    Candidates left{memory[0], memory[1], workspace<int32_t, Candidates>(1, size).data, size};
    const Ints lanes = counting_from(0);
    for (int32_t at = 0; at < size; at += kLanes) {
      Floats scores = load_within<Floats>(given, at, size, 0.f);
      if (whole.adjusted) {  // The drafts before this row count as part of the answer.
        Ints uses = load_within<Ints>(as_rows(counts)[whole.lane], at, size, 0);
        for (int64_t before = 0; before < column; ++before) uses += (lanes + at == own_drafts[before]) & 2;
        scores += load_within<Floats>(as_rows(bias)[whole.lane], at, size, 0.f);
        const Floats damped = scores > 0 ? scores / real.repetition_penalty : scores * real.repetition_penalty;
        const Floats present = uses > 1 ? Floats{} + real.presence_penalty : Floats{};
        const Floats repeats = __builtin_convertvector(uses >> 1, Floats);
        scores = (uses > 0 ? damped : scores) - (real.frequency_penalty * repeats + present);
      }
      const Ints is_allowed = (as_rows(allowed)[sequence][at / 32] >> at % 32) >> lanes & 1;
      store(left.scores + at, (is_allowed != 0) & (lanes + at < int32_t(size)) ? scores : Floats{} - INFINITY);
    }
    const float most = highest(left.scores, size);
    if (whole.greedy || !std::isfinite(most)) {
      token = (std::find(left.scores, left.scores + size, most) - left.scores) % size;
      return;
    }
    for (int32_t at = 0; at < size; at += kLanes) {
      store(left.scores + at, (load<Floats>(left.scores + at) - most) / real.temperature);
      store(left.weights + at, Floats{} + 1), store(left.ids + at, lanes + at);
    }
    left.truncate(whole.top_k, real.top_p, real.min_p);
    token = left.draw(threefry<uint32_t>(whole.seed, whole.position + column).data(), vocabulary);
  });
  return ffi::Error::Success();
}

}  // namespace sampling

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_choose_tokens, sampling::choose_tokens,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int64_t>("valid_ids").Arg<FloatBuffer>().Arg<Indices>()
        .Arg<FloatBuffer>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<FloatBuffer>().Ret<Indices>()
        .Ret<FloatBuffer>());

}  // namespace pagedmoe
