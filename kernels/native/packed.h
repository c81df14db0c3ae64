// Packed experts, in the format of `formats/packed`, and the two matrix products with them.
//
// The products decode in registers for the tiles of `products.h`, which add in the same order as for unpacked weights,
// so the bits are the same. Decoding into a buffer first leaves memory idle for part of the time.
#pragma once

#include "products.h"

namespace pagedmoe {

constexpr int kQuarter = 16, kStrip = 4 * kQuarter, kPackedStrip = 3 * kQuarter;
constexpr int kRecordRows = 8, kRecordColumns = 128;
enum RecordRow { kBases = 0, kCount = 1, kExceptionRows = 2, kExceptionColumns = 4, kExceptionValues = 6 };

constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// The codes of a row in the first three quarters, and of one in the last, from the words that each hold a third of it.
INLINE Pairs codes(Pairs words) { return words & twice(0x87ff); }
INLINE Pairs last_codes(Pairs first, Pairs second, Pairs third) {
  return (first >> 11 & twice(0xf)) | (second >> 7 & twice(0xf0)) | (third >> 3 & twice(0x700)) | (third << 1 & twice(0x8000));
}

// The same row of each quarter of a strip. Loops take it by value, or every store makes them load its fields again.
struct Quartet {
  const Bf16* words[3];
  uint32_t bases[4];

  // kStep weights of each, all right but the exceptions.
  INLINE void decode(int64_t column, Pairs* out) const {
    Pairs loaded[3];
    UNROLL for (int q = 0; q < 3; ++q) loaded[q] = in_register(load<Pairs>(words[q] + column));
    UNROLL for (int q = 0; q < 3; ++q) out[q] = codes(loaded[q]) + bases[q];
    out[3] = last_codes(loaded[0], loaded[1], loaded[2]) + bases[3];
  }
};

// Says of one vector of columns after another whether it may have an exception.
struct Marks {
  uint64_t bits;

  INLINE bool next() {
    const bool marked = bits & 1;
    bits = bits >> 1 | bits << 63;
    return __builtin_expect(marked, false);
  }
};

class Strip {
 public:
  Strip(Operand words, Operand record) : words(words), record_(record) {
    for (int row = 0; row < kStrip; ++row) bases[row] = twice(record[kBases][row]);
    for_exceptions([&](int64_t row, int64_t column, Bf16) { marks_[row] |= uint64_t{1} << column / kStep % 64; });
  }

  INLINE Quartet quartet(int64_t row) const {
    return {{words[row], words[row + kQuarter], words[row + 2 * kQuarter]},
            {bases[row], bases[row + kQuarter], bases[row + 2 * kQuarter], bases[row + 3 * kQuarter]}};
  }

  // All rows, in some of the columns.
  void write(int64_t left, int64_t columns, Matrix<Bf16> out) const {
    for (int64_t row = 0; row < kQuarter; ++row) {
      const Quartet rows = quartet(row);
      for (int64_t n = 0; n < columns; n += kStep) {
        Pairs weights[4];
        rows.decode(left + n, weights);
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
      function(field(kExceptionRows), field(kExceptionColumns), field(kExceptionValues));
    }
  }

  // Of some rows, from `column` on.
  Marks marks(int64_t first, int64_t rows, int64_t step, uint64_t column = 0) const {
    uint64_t all = 0;
    for (int64_t i = 0; i < rows; ++i) all |= marks_[first + i * step];
    const uint64_t turn = column / kStep % 64;
    return {all >> turn | all << -turn % 64};
  }

  const Operand words;
  uint32_t bases[kStrip];  // Each in both halves.

 private:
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

// A tile whose four columns are a `Quartet`. A full one leaves them in `kept`, for the tiles of later rows.
template <int kRows>
void decode_tile(DotRows x, const Strip& strip, int64_t row, int64_t depth, Matrix<Bf16> kept, Matrix<float> out) {
  const Quartet quartet = strip.quartet(row);
  const Operand next = strip.words.from(row + 1 < kQuarter ? row + 1 : kPackedStrip);
  const Bf16* const ahead[] = {next[0], next[kQuarter], next[2 * kQuarter]};
  Marks marks = strip.marks(row, 4, kQuarter);
  dot_tile<kRows>(x, 4, depth, out, [&](int64_t k, Pairs* weights) INLINE_LAMBDA {
    UNROLL for (int q = 0; q < 3; ++q) __builtin_prefetch(ahead[q] + k);
    quartet.decode(k, weights);
    const bool marked = marks.next();
    if (marked || kRows == kDotRows) {
      UNROLL for (int q = 0; q < 4; ++q) store(kept[q] + k, weights[q]);
    }
    if (marked) {
      strip.for_exceptions([&](int64_t its_row, int64_t column, Bf16 value) {
        if (its_row % kQuarter == row) kept[its_row / kQuarter][column] = value;
      });
      UNROLL for (int q = 0; q < 4; ++q) weights[q] = load<Pairs>(kept[q] + k);
    }
  });
}

inline void multiply_transposed(Operand x, PackedOperand w, int64_t rows, int64_t columns, int64_t depth, Matrix<float> out) {
  static_assert(kDotColumns == 4);
  if (by_panels(rows)) {
    const Matrix<Bf16> kept = workspace<Bf16, Strip>(kStrip, depth);
    for (int64_t n = 0; n < columns; n += kStrip) {
      const Strip strip = w.strip(n);
      strip.write(0, depth, kept);
      dot_panel(x, kept, rows, kStrip, depth, out.from(0, n), strip.words[kPackedStrip], kPackedStrip * depth);
    }
    return;
  }
  const DotRows inputs = dot_rows(x, rows, depth);
  const Matrix<Bf16> kept = workspace<Bf16, Strip>(4, depth);
  const Matrix<float> sums = workspace<float, Strip>(rows, 4);
  for (int64_t n = 0; n < columns && rows; n += kStrip) {
    const Strip strip = w.strip(n);
    for (int64_t row = 0; row < kQuarter; ++row) {
      with_constant<kDotRows>(rows, [&](auto count) { decode_tile<count>(inputs, strip, row, depth, kept, sums); });
      later_dot_tiles(inputs, kept, rows, 4, depth, sums);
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
void add_band(SumRows x, const Strip& strip, int64_t top, int64_t left, int64_t columns, Matrix<float> sums, Operand ahead) {
  const Operand words = strip.words.from(top % kPackedStrip, left);
  Marks marks = strip.marks(top, kBand, 1, left);
  Pairs bases[kBand];
  UNROLL for (int k = 0; k < kBand; ++k) bases[k] = Pairs{} + strip.bases[top + k];
  for (int64_t n = 0; n < columns; n += kStep) {
    UNROLL for (int i = 0; i < kPackedBand; ++i) __builtin_prefetch(ahead[i] + n);
    auto decode = [&](int64_t k) INLINE_LAMBDA {
      auto part = [&](int q) INLINE_LAMBDA { return load<Pairs>(words[k + q * kQuarter] + n); };
      return (kLast ? last_codes(part(0), part(1), part(2)) : codes(part(0))) + bases[k];
    };
    if (!marks.next()) {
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
  if (rows > (kPairInstruction ? 3 : 1) * kSumRows) {  // Arithmetic is the limit, so each weight is decoded only once.
    const Matrix<Bf16> kept = workspace<Bf16, Strip>(kStrip, columns);
    for (int64_t k = 0; k < depth; k += kStrip) {
      const Strip strip = w.strip(k);
      strip.write(w.column, columns, kept);
      const Operand next = strip.words.from(kPackedStrip, w.column);
      if constexpr (kPairInstruction) multiply_add(x.from(0, k), kept, rows, columns, kStrip, sums);
      else sum_panel(x.from(0, k), kept, rows, columns, kStrip, sums, next, kPackedStrip);
    }
    return;
  }
  // Memory is read at an even pace, but a strip needs all its words within three quarters of its time. Hence the lead.
  constexpr int kLead = kPackedStrip / 4 + kBand;
  for (int64_t k = 0; k < depth && rows; k += kStrip) {
    const Strip strip = w.strip(k);
    const SumRows inputs = sum_rows(x.from(0, k), rows, kStrip);
    for (int64_t top = 0; top < kStrip; top += kBand) {
      const Operand ahead = strip.words.from(kLead + top / kBand * kPackedBand, w.column);
      for (int64_t m = 0; m < rows; m += kSumRows) {
        with_constant<kSumRows>(rows - m, [&](auto count) {
          const auto add = top < kPackedStrip ? add_band<count, false> : add_band<count, true>;
          add(inputs.from(m, top), strip, top, w.column, columns, sums.from(m), ahead);
        });
      }
    }
  }
}

}  // namespace pagedmoe
