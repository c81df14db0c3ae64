// The innermost loops of the two matrix products, whose sums stay in registers.
//
// With an instruction for bfloat16 pairs, they read both operands as they are. Without one, the left operand is widened
// to float32 beforehand and only the weights are split in registers, since splitting competes with the multiplications.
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

// Memory that belongs to the calling thread, until it next asks for the same type and purpose. It holds anything.
template <typename T, typename Purpose = void>
Matrix<T> workspace(int64_t rows, int64_t columns) {
  thread_local std::vector<T> memory;
  const int64_t stride = columns + 64 / sizeof(T);  // Rows a power of two apart would share cache sets.
  if (int64_t(memory.size()) < (rows + 1) * stride) memory = std::vector<T>((rows + 1) * stride);
  return {memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(T), stride};
}

// A `workspace` of zeros.
template <typename T, typename Purpose = void>
Matrix<T> scratch(int64_t rows, int64_t columns) {
  const Matrix<T> memory = workspace<T, Purpose>(rows, columns);
  std::memset(memory.data, 0, rows * memory.stride * sizeof(T));
  return memory;
}

constexpr int kDotColumns = 4;
constexpr int kDeepestBand = 64;  // The most of the contracted axis that a `sum_tile` takes.

#if defined(__AVX512BF16__)

constexpr int kDotRows = 6, kSumRows = 8;
using DotRows = Operand;
using SumRows = Operand;

INLINE DotRows dot_rows(Operand x, int64_t, int64_t) { return x; }
INLINE SumRows sum_rows(Operand x, int64_t, int64_t) { return x; }

template <int kRows, typename Weights>
INLINE void dot_step(DotRows x, int64_t k, const Weights* weights, Floats* sums) {
  Pairs inputs[kRows];
  UNROLL for (int m = 0; m < kRows; ++m) inputs[m] = load<Pairs>(x[m] + k);
  UNROLL for (int n = 0; n < kDotColumns; ++n) {
    UNROLL for (int m = 0; m < kRows; ++m) {
      sums[m * kDotColumns + n] = dot_pairs(sums[m * kDotColumns + n], inputs[m], paired(weights[n]));
    }
  }
}

template <int kRows, typename Weights>
INLINE void sum_step(SumRows x, int64_t k, Weights first, Weights second, Floats* even, Floats* odd) {
  const Pairs firsts = paired(Split{evens(first), evens(second)}), seconds = paired(Split{odds(first), odds(second)});
  UNROLL for (int m = 0; m < kRows; ++m) {
    const Pairs input = Pairs{} + load<uint32_t>(x[m] + k);
    even[m] = dot_pairs(even[m], firsts, input), odd[m] = dot_pairs(odd[m], seconds, input);
  }
}

#else

constexpr int kDotRows = kRegisters == 32 ? 6 : 2, kSumRows = kRegisters == 32 ? 12 : 5;

// Tiles of kDotRows rows, the last one shorter, each in the order in which it is read: for every kStep columns, row by
// row, the even ones and then the odd ones.
struct DotRows {
  const float* data;
  int64_t depth;

  DotRows from(int64_t row) const { return {data + row * depth, depth}; }
};

// The stride is a constant, so that one register addresses all the rows of a tile.
struct SumRows {
  const float* data;

  const float* operator[](int64_t row) const { return data + row * kDeepestBand; }
  SumRows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column}; }
};

// `x` as `dot_tile` reads it, until this thread's next call.
inline DotRows dot_rows(Operand x, int64_t rows, int64_t depth) {
  float *const wide = workspace<float, DotRows>(rows, depth).data, *next = wide;
  for (int64_t first = 0; first < rows; first += kDotRows) {
    for (int64_t k = 0; k < depth; k += kStep) {
      for (int64_t m = first; m < std::min(first + kDotRows, rows); ++m, next += kStep) {
        const Pairs pairs = load<Pairs>(x[m] + k);
        store(next, evens(pairs)), store(next + kLanes, odds(pairs));
      }
    }
  }
  return {wide, depth};
}

// A band of `x` as `sum_tile` reads it, until this thread's next call.
inline SumRows sum_rows(Operand x, int64_t rows, int64_t depth) {
  const Matrix<float> wide{workspace<float, SumRows>(rows, kDeepestBand).data, kDeepestBand};
  for (int64_t m = 0; m < rows; ++m) {
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) store(wide[m] + k, widen(x[m] + k));
    for (; k < depth; ++k) store(wide[m] + k, uint32_t{x[m][k]} << 16);
  }
  return {wide.data};
}

template <int kRows, typename Weights>
INLINE void dot_step(DotRows x, int64_t k, const Weights* weights, Floats* sums) {
  UNROLL for (int half = 0; half < 2; ++half) {
    Floats wide[kDotColumns];
    UNROLL for (int n = 0; n < kDotColumns; ++n) wide[n] = half ? odds(weights[n]) : evens(weights[n]);
    UNROLL for (int m = 0; m < kRows; ++m) {
      const Floats input = load<Floats>(x.data + k * kRows + m * kStep + half * kLanes);
      UNROLL for (int n = 0; n < kDotColumns; ++n) accumulate(sums[m * kDotColumns + n], input, wide[n]);
    }
  }
}

template <int kRows, typename Weights>
INLINE void sum_step(SumRows x, int64_t k, Weights first, Weights second, Floats* even, Floats* odd) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const Floats low = evens(i ? second : first), high = odds(i ? second : first);
    UNROLL for (int m = 0; m < kRows; ++m) {
      const Floats input = x[m][k + i] - Floats{};  // A broadcast; adding zero would be an operation, for -0's sake.
      accumulate(even[m], input, low), accumulate(odd[m], input, high);
    }
  }
}

#endif

// out[kRows, columns] = x @ weights^T. `fetch(k, weights)` gives each of kDotColumns columns' kStep weights from k on.
template <int kRows, typename Weights = Pairs, typename Fetch>
INLINE void dot_tile(DotRows x, int64_t columns, int64_t depth, Matrix<float> out, Fetch fetch) {
  Floats sums[kRows * kDotColumns];
  UNROLL for (int i = 0; i < kRows * kDotColumns; ++i) sums[i] = Floats{};
  for (int64_t k = 0; k < depth; k += kStep) {
    Weights weights[kDotColumns];
    fetch(k, weights);
    dot_step<kRows>(x, k, weights, sums);
  }
  constexpr int kVectors = (kRows * kDotColumns + kLanes - 1) / kLanes;
  float totals[kVectors * kLanes];
  sum_lanes<kRows * kDotColumns>(sums);
  UNROLL for (int i = 0; i < kVectors; ++i) store(totals + i * kLanes, sums[i]);
  if (columns >= kDotColumns) {
    UNROLL for (int m = 0; m < kRows; ++m) std::memcpy(out[m], totals + m * kDotColumns, sizeof(float) * kDotColumns);
  } else {
    for (int m = 0; m < kRows; ++m) std::copy_n(totals + m * kDotColumns, columns, out[m]);
  }
}

// sums[kRows, kStep] += x @ weights. `fetch(k)` gives kStep weights of row k. `depth` is a multiple of kUnrolled.
template <int kRows, int kUnrolled, typename Fetch>
INLINE void sum_tile(SumRows x, int64_t depth, Matrix<float> sums, Fetch fetch) {
  Floats even[kRows], odd[kRows];
  UNROLL for (int m = 0; m < kRows; ++m) even[m] = load<Floats>(sums[m]), odd[m] = load<Floats>(sums[m] + kLanes);
  for (int64_t k = 0; k < depth; k += kUnrolled) {
    UNROLL for (int i = 0; i < kUnrolled; i += 2) {
      const auto first = fetch(k + i), second = fetch(k + i + 1);
      sum_step<kRows>(x, k + i, first, second, even, odd);
    }
  }
  UNROLL for (int m = 0; m < kRows; ++m) store(sums[m], even[m]), store(sums[m] + kLanes, odd[m]);
}

}  // namespace pagedmoe
