// What a serving step's attention is made of: chunks of cached keys, and an online softmax over them.
#pragma once

#include <cmath>

#include "calls.h"

namespace pagedmoe {

constexpr int64_t kChunkKeys = 256;

INLINE Pairs as_bfloat16(const Bf16* stored) { return load<Pairs>(stored); }

INLINE Pairs as_bfloat16(const uint8_t* stored) {
  const Pairs two = __builtin_convertvector(load<Halves>(stored), Pairs);
  return paired(Split{numbers<kE4M3>(two), numbers<kE4M3>(two >> 8)});
}

// One head's part of a chunk of the cache. Each method gives a copy, which lasts until this thread's next call.
template <typename Stored>
struct Chunk {
  const Stored* rows[kChunkKeys];  // Of the keys. Each one's value is `to_value` further on.
  int64_t count, head_size, value_size, to_value;

  // [head_size, count rounded up to kStep], so that a product with it sums across no lanes.
  Operand transposed_keys() const {
    const Matrix<Bf16> out = workspace<Bf16, Chunk>(head_size, kChunkKeys);
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    for (int64_t n = 0; n < count; n += kStep) {
      for (int64_t d = 0; d < head_size; d += kStep) {
        Floats blocks[2][2][kLanes];  // For the even and the odd keys, before and after a round.
        UNROLL for (int i = 0; i < kStep; ++i) {
          blocks[i % 2][0][i / 2] = (Floats)as_bfloat16(rows[n + i < count ? n + i : n] + d);
        }
        constexpr int kRounds = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
        UNROLL for (auto& block : blocks) {
          UNROLL for (int round = 0; round < kRounds; ++round) {
            UNROLL for (int i = 0; i < kLanes / 2; ++i) {
              const Floats a = block[round % 2][2 * i], b = block[round % 2][2 * i + 1];
              block[1 - round % 2][i] = halves<1, 0>(a, b, lanes);
              block[1 - round % 2][kLanes / 2 + i] = halves<1, 1>(a, b, lanes);
            }
          }
        }
        UNROLL for (int i = 0; i < kLanes; ++i) {
          const Pairs even = (Pairs)blocks[0][kRounds % 2][i], odd = (Pairs)blocks[1][kRounds % 2][i];
          store(out[d + 2 * i] + n, even & 0xffff | odd << 16), store(out[d + 2 * i + 1] + n, even >> 16 | odd & kHigh);
        }
      }
    }
    return out;
  }

  Operand values() const {
    const Matrix<Bf16> out = workspace<Bf16, Chunk>(count, value_size);
    for (int64_t n = 0; n < count; ++n) {
      for (int64_t d = 0; d < value_size; d += kStep) store(out[n] + d, as_bfloat16(rows[n] + to_value + d));
    }
    return out;
  }
};

// 2^x for an x that is not positive, rounded to bfloat16. It is zero from -127 down, and keeps NaN.
INLINE Floats weight_of(Floats x) {
  const Floats bounded = x < -127.f ? Floats{} - 127.f : x;
  const Floats shifted = bounded + (kWhole + 127), rest = bounded - (shifted - (kWhole + 127));
  const Floats series = (((rest * 0.00961813f + 0.05550411f) * rest + 0.24022651f) * rest + 0.69314718f) * rest + 1.f;
  return (Floats)(((Pairs)(series * (Floats)((Pairs)shifted << 23)) + 0x8000) & kHigh);
}

// Folds one row's `scores`, of which it sees `begin` to `end`, into its running `peak`, `total` and `sums`.
// The scores are in the order of `multiply_add`, and `scale` turns them into powers of two.
INLINE void add_scores(float* scores, int64_t keys, int32_t begin, int32_t end, float scale, float& peak,
                       float& total, float* sums, int64_t value_size, Bf16* weights) {
  Floats highest[2] = {Floats{} + peak, Floats{} + peak}, added = {};
  const Ints twice_lane = 2 * counting_from(0);
  for (int32_t n = 0; n < keys; n += kStep) {
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      Floats next = load<Floats>(scores + n + odd * kLanes);
      if (n < begin || n + kStep > end) {
        const Ints key = twice_lane + n + odd;
        store(scores + n + odd * kLanes, next = (key >= begin) & (key < end) ? next : Floats{} - INFINITY);
      }
      highest[odd] = next > highest[odd] ? next : highest[odd];
    }
  }
  const float before = peak;
  const Floats both = highest[0] > highest[1] ? highest[0] : highest[1];
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, both[lane]);
  const float now = peak;
  for (int64_t n = 0; n < keys; n += kStep) {
    const Split two{weight_of((load<Floats>(scores + n) - now) * scale),
                    weight_of((load<Floats>(scores + n + kLanes) - now) * scale)};
    added += two.even + two.odd;
    store(weights + n, paired(two));
  }
  const Floats decay = exponential(Floats{} + (before - now) * scale * 0.69314718f);
  for (int64_t n = 0; n < value_size; n += kLanes) store(sums + n, load<Floats>(sums + n) * decay);
  sum_lanes<1>(&added);
  total = total * decay[0] + added[0];
}

// The attention of some rows of queries that share their keys. It lasts until this thread makes another.
class Attending {
 public:
  // `scale` is positive.
  Attending(int64_t rows, int64_t head_size, int64_t value_size, float scale)
      : rows_(rows), head_size_(head_size), value_size_(value_size), scale_(scale),
        queries_(workspace<Bf16>(rows, head_size + kChunkKeys)), weights_(queries_.from(0, head_size)),
        sums_(workspace<float>(rows, value_size + kChunkKeys + 16)), scores_(sums_.from(0, value_size)),
        running_(scores_.from(0, kChunkKeys)) {}

  void start(int64_t row, const Bf16* query, const float* sink = nullptr) {
    std::copy_n(query, head_size_, queries_[row]);
    std::fill_n(sums_[row], value_size_, 0);
    running_[row][0] = sink ? *sink / scale_ : -1e30f, running_[row][1] = bool(sink);
  }

  // Takes an even count of keys. `visible(row)` gives the first that a row sees, and the one after its last.
  template <typename Stored, typename Visible>
  void add(const Chunk<Stored>& chunk, Visible visible) {
    const int64_t padded = divide_up(chunk.count, kStep) * kStep;
    for (int64_t row = 0; row < rows_; ++row) std::fill_n(scores_[row], padded, 0.f);
    multiply_add(queries_, chunk.transposed_keys(), rows_, padded, head_size_, scores_);
    for (int64_t row = 0; row < rows_; ++row) {
      const auto [begin, end] = visible(row);
      add_scores(scores_[row], padded, begin, end, scale_ * 1.44269504f, running_[row][0], running_[row][1], sums_[row],
                 value_size_, weights_[row]);
    }
    multiply_add(weights_, chunk.values(), rows_, value_size_, chunk.count, sums_);
  }

  void finish(int64_t row, Bf16* out) const { write_sums(sums_[row], value_size_, out, 1 / running_[row][1]); }

 private:
  const int64_t rows_, head_size_, value_size_;
  const float scale_;
  const Matrix<Bf16> queries_, weights_;
  const Matrix<float> sums_, scores_, running_;  // The last has each row's peak and total.
};

}  // namespace pagedmoe
