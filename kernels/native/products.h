// The two matrix products. They read bfloat16 weights where they lie, with no packing, and accumulate in float32.
//
// An element's bits depend only on its row and its column, never on how a product is cut into tiles or tasks.
#pragma once

#include "tiles.h"

namespace pagedmoe {

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `function` with `count`, which is from 1 to kMost, as a constant.
template <int kMost, typename Function>
INLINE void with_constant(int64_t count, Function function) {
  if (count >= kMost) return function(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, function);
}

// `ahead(k)` is called at every step, to prefetch.
template <int kRows, typename Ahead>
INLINE void dot_tile(DotRows x, Operand w, int64_t columns, int64_t depth, Matrix<float> out, Ahead ahead) {
  const Bf16* starts[kDotColumns];
  UNROLL for (int n = 0; n < kDotColumns; ++n) starts[n] = w[n < columns ? n : 0];
  dot_tile<kRows>(x, columns, depth, out, [&](int64_t k, Pairs* weights) INLINE_LAMBDA {
    ahead(k);
    UNROLL for (int n = 0; n < kDotColumns; ++n) weights[n] = load<Pairs>(starts[n] + k);
  });
}

// The rows after the first tile, which has brought the weights of these kDotColumns columns into the cache.
INLINE void later_dot_tiles(DotRows x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out) {
  for (int64_t m = kDotRows; m < rows; m += kDotRows) {
    with_constant<kDotRows>(rows - m, [&](auto count) {
      if (columns < kDotColumns) return dot_tile<count>(x.from(m), w, columns, depth, out.from(m), [](int64_t) {});
      dot_tile<count>(x.from(m), w, kDotColumns, depth, out.from(m), [](int64_t) {});
    });
  }
}

// Widened rows are twice as large, so more of them than this would keep the arithmetic waiting for the second cache.
inline bool by_panels(int64_t rows) { return !kPairInstruction && rows > 2 * kDotRows; }
constexpr int kPanelColumns = 64;

// A panel of columns. A tile of rows stays in the first cache while the weights pass by from the second. Meanwhile the
// `length` weights from `next` on are prefetched, at an even pace.
inline void dot_panel(Operand x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out,
                      const Bf16* next, int64_t length) {
  const int64_t steps = divide_up(columns, kDotColumns) * (depth / kStep);
  const int64_t pace = divide_up(length, divide_up(rows, kDotRows) * steps);
  for (int64_t m = 0; m < rows; m += kDotRows, next += steps * pace) {
    const DotRows tile = dot_rows(x.from(m), std::min<int64_t>(rows - m, kDotRows), depth);
    with_constant<kDotRows>(rows - m, [&](auto count) {
      const Bf16* ahead = next;
      for (int64_t n = 0; n < columns; n += kDotColumns) {
        dot_tile<count>(tile, w.from(n), columns - n, depth, out.from(m, n), [&ahead, pace](int64_t) INLINE_LAMBDA {
          __builtin_prefetch(ahead);
          ahead += pace;
        });
      }
    });
  }
}

// out[rows, columns] = x[rows, depth] @ w[columns, depth]^T
inline void multiply_transposed(Operand x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out) {
  if (by_panels(rows)) {
    for (int64_t n = 0; n < columns; n += kPanelColumns) {
      const int64_t width = std::min<int64_t>(columns - n, kPanelColumns);
      dot_panel(x, w.from(n), rows, width, depth, out.from(0, n), w[n + width], w.stride == depth ? width * depth : 0);
    }
    return;
  }
  const DotRows inputs = dot_rows(x, rows, depth);
  for (int64_t n = 0; n < columns && rows; n += kDotColumns) {
    const auto ahead = [next = w[n + kDotColumns]](int64_t k) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < kDotColumns; ++i) __builtin_prefetch(next + k * kDotColumns + i * kStep);
    };
    with_constant<kDotRows>(rows, [&](auto count) {
      dot_tile<count>(inputs, w.from(n), columns - n, depth, out.from(0, n), ahead);
    });
    later_dot_tiles(inputs, w.from(n), rows, columns - n, depth, out.from(0, n));
  }
}

template <int kRows, bool kPrefetch>
INLINE void sum_tile(SumRows x, Operand w, int64_t depth, Matrix<float> sums, const Bf16* ahead) {
  sum_tile<kRows, 2>(x, depth, sums, [&](int64_t k) INLINE_LAMBDA {
    if (kPrefetch) __builtin_prefetch(ahead + k * kStep);
    return load<Pairs>(w[k]);
  });
}

// One band of `multiply_add` for many rows, in the order of `dot_panel`. It prefetches `next_rows` rows of `next`.
inline void sum_panel(Operand x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> sums,
                      Operand next, int64_t next_rows) {
  const int64_t pace = divide_up(next_rows, divide_up(rows, kSumRows));
  int64_t next_row = 0, next_column = 0;
  for (int64_t m = 0; m < rows; m += kSumRows) {
    const SumRows tile = sum_rows(x.from(m), std::min<int64_t>(rows - m, kSumRows), depth);
    with_constant<kSumRows>(rows - m, [&](auto count) {
      for (int64_t n = 0; n < columns; n += kStep) {
        for (int64_t i = 0; i < pace && next_row < next_rows; ++i) {
          __builtin_prefetch(next[next_row] + next_column);
          if ((next_column += kStep) == columns) ++next_row, next_column = 0;
        }
        sum_tile<count, false>(tile, w.from(0, n), depth, sums.from(m, n), nullptr);
      }
    });
  }
}

// sums[rows, columns] += x[rows, depth] @ w[depth, columns], for an even depth.
// Of every kStep columns, `sums` holds the even ones and then the odd ones; `write_sums` puts them in order.
inline void multiply_add(Operand x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> sums) {
  // Few rows wait for memory, which is fastest in few streams. Many rows would wait for loading and storing the sums.
  const int64_t band = rows <= (kPairInstruction ? 4 : kSumRows) ? 16 : kDeepestBand;
  for (int64_t k = 0; k < depth; k += band) {
    const int64_t height = std::min(band, depth - k);
    if (!kPairInstruction && rows > 3 * kSumRows) {
      sum_panel(x.from(0, k), w.from(k), rows, columns, height, sums, w.from(k + height), height);
      continue;
    }
    const SumRows inputs = sum_rows(x.from(0, k), rows, height);
    int64_t next_row = k + band, next_column = 0;  // The next band is prefetched in the order of its addresses.
    for (int64_t n = 0; n < columns; n += kStep) {
      const Bf16* ahead = w[next_row] + next_column;
      for (int64_t m = 0; m < rows; m += kSumRows) {
        with_constant<kSumRows>(rows - m, [&](auto count) {
          if (m == 0) return sum_tile<count, true>(inputs, w.from(k, n), height, sums.from(m, n), ahead);
          sum_tile<count, false>(inputs.from(m), w.from(k, n), height, sums.from(m, n), ahead);
        });
      }
      for (next_column += band * kStep; next_column >= columns; next_column -= columns) ++next_row;
    }
  }
}

// One row of the sums of `multiply_add`, scaled and rounded.
INLINE void write_sums(const float* sums, int64_t columns, Bf16* out, float scale = 1) {
  for (int64_t n = 0; n < columns; n += kStep) {
    store(out + n, rounded(load<Floats>(sums + n) * scale) >> 16 | rounded(load<Floats>(sums + n + kLanes) * scale));
  }
}

// One row of those sums in the order of its columns, of which there may be any number.
INLINE void order_sums(const float* sums, int64_t columns, float* out) {
  for (int64_t i = 0; i < columns; ++i) out[i] = sums[i / kStep * kStep + i % 2 * kLanes + i % kStep / 2];
}

// How many rows of `width` stay in a core's own cache while weights stream past them.
inline int64_t cached_rows(int64_t width) { return std::max<int64_t>((192 << 10) / width / 24, 2) * 24; }

}  // namespace pagedmoe
