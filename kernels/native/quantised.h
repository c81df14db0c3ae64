// Quantised experts, in the format of `formats/quantised`, and the two matrix products with them.
//
// A few rows dequantise in registers, and more through a buffer in the core's cache. Both use the tiles of
// `products.h`, so the bits are those of the dequantised weights.
#pragma once

#include "products.h"

namespace pagedmoe {

constexpr int kGroup = 32;
constexpr uint32_t kLeastScale = 100 << 23;  // As the bits of a float.

// To bfloat16's precision, ties to even, for a product of two bytes. The product is exact, so it may be fused.
INLINE Floats shortened(Floats x) {
  const Floats large = x * 65536.f;
  return (large + x) - large;
}

// The grid of kLanes groups: a weight is code * scale + offset, rounded. Each step of that is exact.
template <int kBits>
struct Grid {
  Floats scale, offset;

  // From words in the high half of each lane.
  static INLINE Grid of(Pairs words) {
    const Floats scale = (Floats)(kBits == 8 ? (words >> 20 << 16) + kLeastScale : words >> 20 << 19);
    const Floats k = __builtin_convertvector((Ints)(words >> 16 & 15), Floats);
    return {scale, (kBits == 8 ? k * -8.f - 68.f : k * -0.5f - 4.f) * scale};
  }

  INLINE Floats weights(Floats codes) const { return shortened(codes * scale + offset); }

  // Of the codes in the low bits of each lane.
  INLINE Floats weights(Pairs fields) const {
#if defined(__AVX512F__) && !defined(__clang__)
    if (kBits == 4) return weights(__builtin_shuffle(Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, fields));
#endif
    return weights(__builtin_convertvector((Ints)(fields & ((1 << kBits) - 1)), Floats));
  }
};

// Those of kStep columns.
template <int kBits>
struct Grids {
  Grid<kBits> even, odd;

  static INLINE Grids of(const Bf16* words) {
    return {Grid<kBits>::of(load<Pairs>(words) << 16), Grid<kBits>::of(load<Pairs>(words))};
  }

  INLINE Split weights(Pairs words, int field) const {
    return {even.weights(words >> field * kBits), odd.weights(words >> (16 + field * kBits))};
  }
};

// A quantised matrix [width, hidden], from the start of a group and a multiple of kStep columns on.
template <int kBits>
struct QuantisedOperand {
  static constexpr int kRows = kGroup * kBits / 16, kFields = 16 / kBits;  // Of a group's codes.

  const Bf16* data;
  int64_t width, hidden, row = 0, column = 0;

  QuantisedOperand from(int64_t rows, int64_t columns = 0) const { return {data, width, hidden, row + rows, column + columns}; }

  Operand codes() const { return Operand{data, hidden}.from(row / kFields, column); }
  const Bf16* words() const { return Operand{data, hidden}[width / kFields + row / kGroup] + column; }

  // Calls `task(n, fetch)` for each kStep columns of the first group, where `fetch(k)` gives row k of them.
  // Meanwhile the next group is prefetched, in the order of its addresses.
  template <typename Task>
  INLINE void across(int64_t columns, Task task) const {
    const Operand own = codes();
    const Bf16* const own_words = words();
    int64_t next_row = kRows, next_column = 0;
    for (int64_t n = 0; n < columns; n += kStep) {
      const Bf16* const ahead = own[next_row] + next_column;
      __builtin_prefetch(own_words + own.stride + n);
      const auto grids = Grids<kBits>::of(own_words + n);
      task(n, [&](int64_t k) INLINE_LAMBDA {
        if (k % kFields == 0) __builtin_prefetch(ahead + k / kFields * kStep);
        return grids.weights(in_register(load<Pairs>(own[k % kRows] + n)), k / kRows);
      });
      for (next_column += kRows * kStep; next_column >= columns; next_column -= columns) ++next_row;
    }
  }

  // The first `rows`, in a buffer that lasts until this thread's next call.
  __attribute__((noinline)) Operand dequantised(int64_t rows, int64_t columns) const {
    const Matrix<Bf16> out = workspace<Bf16, QuantisedOperand>(rows, columns);
    for (int64_t top = 0; top < rows; top += kGroup) {
      from(top).across(columns, [&](int64_t n, auto fetch) INLINE_LAMBDA {
        UNROLL for (int k = 0; k < kGroup; ++k) store(out[top + k] + n, paired(fetch(k)));
      });
    }
    return out;
  }
};

// The most rows that dequantise in registers. Each count is unrolled, which lengthens the first build.
constexpr int kDirectDotRows = std::min(kDotRows, 5), kDirectSumRows = 4;

// A tile takes a group's rows r, r + 8, r + 16 and r + 24, which are the fields of one or two rows of codes.
template <int kRows, int kBits>
void dequantise_tile(DotRows x, Operand codes, const Grids<kBits>* grids, int64_t depth, const Bf16* ahead, Matrix<float> out) {
  constexpr int kWords = kBits / 4;
  dot_tile<kRows, Split>(x, 4, depth, out, [&](int64_t k, Split* weights) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < kWords; ++i) {
      __builtin_prefetch(ahead + k * kWords + i * kStep);
      const Pairs words = in_register(load<Pairs>(codes[8 * i] + k));
      UNROLL for (int field = 0; field < 4 / kWords; ++field) {
        weights[field * kWords + i] = grids[uint64_t(k) / kStep].weights(words, field);
      }
    }
  });
}

template <int kBits>
void multiply_transposed(Operand x, QuantisedOperand<kBits> w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out) {
  static_assert(kDotColumns == 4);
  if (rows > kDirectDotRows) {
    for (int64_t n = 0; n < columns; n += kPanelColumns) {
      const int64_t width = std::min<int64_t>(columns - n, kPanelColumns);
      multiply_transposed(x, w.from(n).dequantised(width, depth), rows, width, depth, out.from(0, n));
    }
    return;
  }
  const DotRows inputs = dot_rows(x, rows, depth);
  auto* const grids = reinterpret_cast<Grids<kBits>*>(workspace<float, Grids<kBits>>(1, 2 * depth).data);
  float sums[kDirectDotRows][4];
  for (int64_t n = 0; n < columns && rows; n += kGroup) {
    const Operand codes = w.from(n).codes();
    const Bf16* const words = w.from(n).words();
    for (int64_t k = 0; k < depth; k += kStep) {
      __builtin_prefetch(words + w.hidden + k);
      grids[k / kStep] = Grids<kBits>::of(words + k);
    }
    for (int64_t row = 0; row < 8; ++row) {
      with_constant<kDirectDotRows>(rows, [&](auto count) {
        dequantise_tile<count>(inputs, codes.from(row), grids, depth, codes[w.kRows + row * kBits / 4], {sums[0], 4});
      });
      for (int64_t m = 0; m < rows; ++m) {
        UNROLL for (int i = 0; i < 4; ++i) out[m][n + 8 * i + row] = sums[m][i];
      }
    }
  }
}

template <int kBits>
void multiply_add(Operand x, QuantisedOperand<kBits> w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> sums) {
  if (rows > kDirectSumRows) {
    for (int64_t k = 0; k < depth; k += kDeepestBand) {
      const int64_t height = std::min<int64_t>(depth - k, kDeepestBand);
      multiply_add(x.from(0, k), w.from(k).dequantised(height, columns), rows, columns, height, sums);
    }
    return;
  }
  for (int64_t k = 0; k < depth && rows; k += kGroup) {
    const SumRows inputs = sum_rows(x.from(0, k), rows, kGroup);
    with_constant<kDirectSumRows>(rows, [&](auto count) {
      w.from(k).across(columns, [&](int64_t n, auto fetch) INLINE_LAMBDA {
        sum_tile<count, kGroup>(inputs, kGroup, sums.from(0, n), fetch);
      });
    });
  }
}

}  // namespace pagedmoe
