// Packed experts, in the format of `packing/layout.py`, and the two matrix products with them.
//
// The products decode in registers for the tiles of `products.h`, which add in the same order as for unpacked weights,
// so the bits are the same. Decoding into a buffer first leaves memory idle for part of the time.
#pragma once

#include "products.h"

namespace pagedmoe {

constexpr int kQuarter = 16, kStrip = 4 * kQuarter, kPackedStrip = 3 * kQuarter;
constexpr int kRecordRows = 8, kRecordColumns = 128;

constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// kStep codes of a row of `words`, or with kLast, of the row in the last quarter that it holds a third of.
template <bool kLast>
INLINE Pairs codes(Operand words, int64_t row, int64_t column) {
  const Pairs first = load<Pairs>(words[row] + column);
  if constexpr (!kLast) return first & twice(0x87ff);
  const Pairs second = load<Pairs>(words[row + kQuarter] + column), third = load<Pairs>(words[row + 2 * kQuarter] + column);
  return (first >> 11 & twice(0xf)) | (second >> 7 & twice(0xf0)) | (third >> 3 & twice(0x700)) | (third << 1 & twice(0x8000));
}

class Strip {
 public:
  Strip(Operand words, Operand record) : words(words), record_(record) {
    for (int row = 0; row < kStrip; ++row) bases[row] = twice(record[kBases][row]);
    for_exceptions([&](int64_t row, int64_t column, Bf16) { marks_[row] |= mark(column); });
  }

  // kStep weights of the same row of each quarter, all right but the exceptions.
  INLINE void decode(int64_t row, int64_t column, Pairs* out) const {
    UNROLL for (int q = 0; q < 3; ++q) out[q] = codes<false>(words, row + q * kQuarter, column) + bases[row + q * kQuarter];
    out[3] = codes<true>(words, row, column) + bases[row + kPackedStrip];
  }

  // All rows, in some of the columns.
  void write(int64_t left, int64_t columns, Matrix<Bf16> out) const {
    for (int64_t row = 0; row < kQuarter; ++row) {
      for (int64_t n = 0; n < columns; n += kStep) {
        Pairs weights[4];
        decode(row, left + n, weights);
        UNROLL for (int q = 0; q < 4; ++q) store(out[q * kQuarter + row] + n, weights[q]);
      }
    }
    for_exceptions([&](int64_t row, int64_t column, Bf16 value) {
      if (left <= column && column < left + columns) out[row][column - left] = value;
    });
  }

  // Calls `function(row, column, value)` for each.
  template <typename Function>
  INLINE void for_exceptions(Function function) const {
    for (unsigned i = 0; i < record_[kCount][0]; ++i) {
      auto field = [&](int first) { return record_[first + i / kRecordColumns][i % kRecordColumns]; };
      function(field(kRows), field(kColumns), field(kValues));
    }
  }

  // Some rows have an exception in a vector only if their marks include the `mark` of its column.
  uint64_t marks(int64_t first, int64_t rows, int64_t step) const {
    uint64_t all = 0;
    for (int64_t i = 0; i < rows; ++i) all |= marks_[first + i * step];
    return all;
  }
  static uint64_t mark(uint64_t column) { return uint64_t{1} << column / kStep % 64; }

  const Operand words;
  uint32_t bases[kStrip];  // Each in both halves.

 private:
  enum { kBases = 0, kCount = 1, kRows = 2, kColumns = 4, kValues = 6 };

  const Operand record_;
  uint64_t marks_[kStrip] = {};
};

// A packed matrix [width, hidden], from the start of a strip and a multiple of kStep columns on.
struct PackedOperand {
  const Bf16* data;
  int64_t width, hidden, row = 0, column = 0;

  PackedOperand from(int64_t rows, int64_t columns = 0) const { return {data, width, hidden, row + rows, column + columns}; }

  // The strip that begins `offset` rows on, with all its columns. The next one's record is prefetched.
  Strip strip(int64_t offset) const {
    const int64_t index = (row + offset) / kStrip;
    for (int i = 0; i < kRecordRows; ++i) __builtin_prefetch(record(index + 1)[i]);
    __builtin_prefetch(record(index + 1)[0] + kStrip / 2);
    return {Operand{data, hidden}.from(index * kPackedStrip), record(index)};
  }

  Operand record(int64_t index) const {
    const int64_t in_band = hidden / kRecordColumns, top = width / kStrip * kPackedStrip + index / in_band * kRecordRows;
    return Operand{data, hidden}.from(top, index % in_band * kRecordColumns);
  }
};

// A tile's four columns are the same row of each quarter. The first tile of `x` decodes them and keeps them for the rest.
inline void multiply_transposed(Operand x, PackedOperand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out) {
  static_assert(kDotColumns == 4);
  const Matrix<Bf16> kept = scratch<Bf16, Strip>(4, depth);
  const Matrix<float> sums = scratch<float, Strip>(rows, 4);
  for (int64_t n = 0; n < columns && rows; n += kStrip) {
    const Strip strip = w.strip(n);
    for (int64_t row = 0; row < kQuarter; ++row) {
      const uint64_t marks = strip.marks(row, 4, kQuarter);
      const Operand ahead = strip.words.from(row + 1 < kQuarter ? row + 1 : kPackedStrip);
      with_constant<kDotRows>(rows, [&](auto count) {
        dot_tile<count>(x, 4, depth, sums, [&](int64_t k, Pairs* weights) INLINE_LAMBDA {
          UNROLL for (int q = 0; q < 3; ++q) __builtin_prefetch(ahead[q * kQuarter] + k);
          strip.decode(row, k, weights);
          const bool marked = __builtin_expect((marks & Strip::mark(k)) != 0, false);
          if (marked || count == kDotRows) {
            UNROLL for (int q = 0; q < 4; ++q) store(kept[q] + k, weights[q]);
          }
          if (marked) {
            strip.for_exceptions([&](int64_t its_row, int64_t column, Bf16 value) {
              if (its_row % kQuarter == row) kept[its_row / kQuarter][column] = value;
            });
            UNROLL for (int q = 0; q < 4; ++q) weights[q] = load<Pairs>(kept[q] + k);
          }
        });
      });
      if (rows > kDotRows) multiply_transposed(x.from(kDotRows), kept, rows - kDotRows, 4, depth, sums.from(kDotRows));
      for (int64_t m = 0; m < rows; ++m) {
        UNROLL for (int q = 0; q < 4; ++q) out[m][n + q * kQuarter + row] = sums[m][q];
      }
    }
  }
}

// A band in the last quarter reads three times as many rows, and rows a power of two apart share cache sets.
constexpr int kBand = 8, kPackedBand = kBand / 4 * 3;

// Adds the products with the band of a strip that begins at row `top` and column `left`.
template <int kRows, bool kLast>
void add_band(Operand x, const Strip& strip, int64_t top, int64_t left, int64_t columns, Matrix<float> sums, Operand ahead) {
  const Operand words = strip.words.from(top % kPackedStrip, left);
  const uint64_t marks = strip.marks(top, kBand, 1);
  for (int64_t n = 0; n < columns; n += kStep) {
    UNROLL for (int i = 0; i < kPackedBand; ++i) __builtin_prefetch(ahead[i] + n);
    auto decode = [&](int64_t k) INLINE_LAMBDA { return codes<kLast>(words, k, n) + strip.bases[top + k]; };
    if (__builtin_expect(!(marks & Strip::mark(left + n)), true)) {
      sum_tile<kRows, kBand>(x, kBand, sums.from(0, n), decode);
      continue;
    }
    Bf16 tile[kBand][kStep];
    for (int k = 0; k < kBand; ++k) store(tile[k], decode(k));
    strip.for_exceptions([&](uint64_t row, uint64_t column, Bf16 value) {
      if (row - top < kBand && column - left - n < kStep) tile[row - top][column - left - n] = value;
    });
    sum_tile<kRows, false>(x, Operand{tile[0], kStep}, kBand, sums.from(0, n), nullptr);
  }
}

inline void multiply_add(Operand x, PackedOperand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> sums) {
  if (rows > 3 * kSumRows) {  // Arithmetic is the limit, so each weight is decoded only once.
    const Matrix<Bf16> kept = scratch<Bf16, Strip>(kStrip, columns);
    for (int64_t k = 0; k < depth; k += kStrip) {
      w.strip(k).write(w.column, columns, kept);
      multiply_add(x.from(0, k), kept, rows, columns, kStrip, sums);
    }
    return;
  }
  // Memory is read at an even pace, but a strip needs all its words within three quarters of its time. Hence the lead.
  constexpr int kLead = kPackedStrip / 4 + kBand;
  for (int64_t k = 0; k < depth && rows; k += kStrip) {
    const Strip strip = w.strip(k);
    for (int64_t top = 0; top < kStrip; top += kBand) {
      const Operand ahead = strip.words.from(kLead + top / kBand * kPackedBand, w.column);
      for (int64_t m = 0; m < rows; m += kSumRows) {
        with_constant<kSumRows>(rows - m, [&](auto count) {
          const auto add = top < kPackedStrip ? add_band<count, false> : add_band<count, true>;
          add(x.from(m, k + top), strip, top, w.column, columns, sums.from(m), ahead);
        });
      }
    }
  }
}

}  // namespace pagedmoe
