// The two matrix products. They read bfloat16 weights where they lie, with no packing, and accumulate in float32.
//
// An element's bits depend only on its row and its column, never on how a product is cut into tiles or tasks.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "vector.h"

namespace pagedmoe {

constexpr int kStep = 2 * kLanes;  // bfloat16 in a vector. It divides every contracted or accumulated axis.

template <typename T>
struct Matrix {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
  operator Matrix<const T>() const { return {data, stride}; }
};
using Operand = Matrix<const Bf16>;

// Zeros that belong to the calling thread, until it next asks for the same type and purpose.
template <typename T, typename Purpose = void>
Matrix<T> scratch(int64_t rows, int64_t columns) {
  thread_local std::vector<T> memory;
  int64_t stride = columns + 64 / sizeof(T);  // Rows a power of two apart would share cache sets.
  memory.assign((rows + 1) * stride, 0);
  return {memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(T), stride};
}

// Calls `function` with `count`, which is from 1 to kMost, as a constant.
template <int kMost, typename Function>
INLINE void with_constant(int64_t count, Function function) {
  if (count >= kMost) return function(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, function);
}

constexpr int kDotRows = kPairInstruction ? 6 : kRegisters / 8, kDotColumns = 4;

// `fetch(k, weights)` gives each column's kStep weights from k on.
template <int kRows, typename Fetch>
INLINE void dot_tile(Operand x, int64_t columns, int64_t depth, Matrix<float> out, Fetch fetch) {
  Floats sums[kRows * kDotColumns] = {};
  for (int64_t k = 0; k < depth; k += kStep) {
    Pairs inputs[kRows], weights[kDotColumns];
    fetch(k, weights);
    UNROLL for (int m = 0; m < kRows; ++m) inputs[m] = load<Pairs>(x[m] + k);
    UNROLL for (int n = 0; n < kDotColumns; ++n) {
      UNROLL for (int m = 0; m < kRows; ++m) {
        sums[m * kDotColumns + n] = dot_pairs(sums[m * kDotColumns + n], inputs[m], weights[n]);
      }
    }
  }
  sum_lanes<kRows * kDotColumns>(sums);
  UNROLL for (int m = 0; m < kRows; ++m) {
    UNROLL for (int n = 0; n < kDotColumns; ++n) {
      int at = m * kDotColumns + n;
      if (n < columns) out[m][n] = sums[at / kLanes][at % kLanes];
    }
  }
}

template <int kRows, bool kPrefetch>
INLINE void dot_tile(Operand x, Operand w, int64_t columns, int64_t depth, Matrix<float> out) {
  const Bf16* starts[kDotColumns];
  UNROLL for (int n = 0; n < kDotColumns; ++n) starts[n] = w[n < columns ? n : 0];
  dot_tile<kRows>(x, columns, depth, out, [&](int64_t k, Pairs* weights) INLINE_LAMBDA {
    UNROLL for (int n = 0; n < kDotColumns; ++n) {
      if (kPrefetch) __builtin_prefetch(w[kDotColumns] + k * kDotColumns + n * kStep);
      weights[n] = load<Pairs>(starts[n] + k);
    }
  });
}

// out[rows, columns] = x[rows, depth] @ w[columns, depth]^T
inline void multiply_transposed(Operand x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out) {
  for (int64_t n = 0; n < columns; n += kDotColumns) {
    for (int64_t m = 0; m < rows; m += kDotRows) {
      with_constant<kDotRows>(rows - m, [&](auto count) {
        if (m == 0) return dot_tile<count, true>(x, w.from(n), columns - n, depth, out.from(m, n));
        if (columns - n < kDotColumns) return dot_tile<count, false>(x.from(m), w.from(n), columns - n, depth, out.from(m, n));
        dot_tile<count, false>(x.from(m), w.from(n), kDotColumns, depth, out.from(m, n));
      });
    }
  }
}

constexpr int kSumRows = kRegisters == 32 ? 8 : 4;

// `fetch(k)` gives kStep weights of row k. `depth` is a multiple of kUnrolled.
template <int kRows, int kUnrolled, typename Fetch>
INLINE void sum_tile(Operand x, int64_t depth, Matrix<float> sums, Fetch fetch) {
  Floats even[kRows], odd[kRows];
  UNROLL for (int m = 0; m < kRows; ++m) even[m] = load<Floats>(sums[m]), odd[m] = load<Floats>(sums[m] + kLanes);
  for (int64_t k = 0; k < depth; k += kUnrolled) {
    UNROLL for (int i = 0; i < kUnrolled; i += 2) {
      Pairs first = fetch(k + i), second = fetch(k + i + 1);
      Pairs evens = (first & ~kHigh) | (second << 16), odds = (first >> 16) | (second & kHigh);
      UNROLL for (int m = 0; m < kRows; ++m) {
        Pairs input = Pairs{} + load<uint32_t>(x[m] + k + i);
        even[m] = dot_pairs(even[m], evens, input), odd[m] = dot_pairs(odd[m], odds, input);
      }
    }
  }
  UNROLL for (int m = 0; m < kRows; ++m) store(sums[m], even[m]), store(sums[m] + kLanes, odd[m]);
}

template <int kRows, bool kPrefetch>
INLINE void sum_tile(Operand x, Operand w, int64_t depth, Matrix<float> sums, const Bf16* ahead) {
  sum_tile<kRows, 2>(x, depth, sums, [&](int64_t k) INLINE_LAMBDA {
    if (kPrefetch) __builtin_prefetch(ahead + k * kStep);
    return load<Pairs>(w[k]);
  });
}

// sums[rows, columns] += x[rows, depth] @ w[depth, columns], for an even depth.
// Of every kStep columns, `sums` holds the even ones and then the odd ones; `write_sums` puts them in order.
inline void multiply_add(Operand x, Operand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> sums) {
  // Few rows wait for memory, which is fastest in few streams. Many rows would wait for loading and storing the sums.
  const int64_t band = rows <= 4 ? 16 : 64;
  for (int64_t k = 0; k < depth; k += band) {
    const int64_t height = std::min(band, depth - k);
    int64_t next_row = k + band, next_column = 0;  // The next band is prefetched in the order of its addresses.
    for (int64_t n = 0; n < columns; n += kStep) {
      const Bf16* ahead = w[next_row] + next_column;
      for (int64_t m = 0; m < rows; m += kSumRows) {
        with_constant<kSumRows>(rows - m, [&](auto count) {
          if (m == 0) return sum_tile<count, true>(x.from(m, k), w.from(k, n), height, sums.from(m, n), ahead);
          sum_tile<count, false>(x.from(m, k), w.from(k, n), height, sums.from(m, n), ahead);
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

// How many rows of `width` stay in a core's own cache while weights stream past them.
inline int64_t cached_rows(int64_t width) { return std::max<int64_t>((192 << 10) / width / 24, 2) * 24; }

}  // namespace pagedmoe
