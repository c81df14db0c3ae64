// The search of `encode.py`, with the same results. No inexact product meets a sum, so fusing them changes nothing.
#include "../../native/quantised.h"

namespace pagedmoe {

static INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
static INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

// The nearest whole number from 0 to `most`.
static INLINE Floats nearest(Floats x, float most) {
  return (lesser(greater(x, Floats{}), Floats{} + most) + 0x1.8p23f) - 0x1.8p23f;
}

// kLanes groups side by side, and the best of the words tried for them.
template <int kBits>
struct Search {
  Floats values[kGroup];
  Floats least = Floats{} + __builtin_inff();
  Pairs best = {};

  template <typename Visit>
  INLINE void for_codes(Pairs words, Visit visit) const {
    const auto grid = Grid<kBits>::of(words);
    const Floats inverse = 1.f / grid.scale;
    for (int k = 0; k < kGroup; ++k) visit(k, nearest((values[k] - grid.offset) * inverse, (1 << kBits) - 1), grid);
  }

  void attempt(Pairs words) {
    Floats total = {};
    for_codes(words, [&](int k, Floats codes, Grid<kBits> grid) INLINE_LAMBDA {
      const Floats error = (Floats)((Pairs)(grid.weights(codes) - values[k]) & 0xfffff000);
      total += error * error;
    });
    best = total < least ? words : best;
    least = lesser(total, least);
  }

  void run(const float* steps, int64_t count) {
    Floats low = values[0], high = values[0];
    for (const Floats& row : values) low = lesser(low, row), high = greater(high, row);
    constexpr float kMost = (1 << kBits) - 1, kFirst = kBits == 8 ? 68 : 4, kLast = kBits == 8 ? 188 : 11.5f;
    const Floats span = greater(high - low, greater(high * (kMost / (kMost - kFirst)), low * (-kMost / kLast)));
    constexpr uint32_t kLastBit = kBits == 8 ? 1 << 16 : 1 << 19;
    for (int64_t i = 0; i < count; ++i) {
      const Floats scale = greater((Floats)(((Pairs)(span / steps[i]) + kLastBit / 2) & -kLastBit), (Floats)(Pairs{} + kLeastScale));
      const Floats centred = (kMost - 2 * kFirst - (high + low) / scale) * (7.5f / (kLast - kFirst));
      const Pairs word = kBits == 8 ? ((Pairs)scale - kLeastScale) << 4 : (Pairs)scale << 1;
      for (float side = kBits == 8 ? 0 : -0.5f; side < 1; ++side) {
        attempt(word | (Pairs)__builtin_convertvector(nearest(centred + side, 15), Ints) << 16);
      }
    }
  }
};

template <int kBits>
static void quantise_group(Operand group, const float* steps, int64_t count, Matrix<Bf16> codes, Bf16* words) {
  constexpr int kRows = QuantisedOperand<kBits>::kRows;
  for (int64_t n = 0; n < group.stride; n += kLanes) {
    Search<kBits> search;
    for (int k = 0; k < kGroup; ++k) search.values[k] = widen(group[k] + n);
    search.run(steps, count);
    Ints fields[kRows] = {};
    search.for_codes(search.best, [&](int k, Floats own, Grid<kBits>) INLINE_LAMBDA {
      fields[k % kRows] |= __builtin_convertvector(own, Ints) << k / kRows * kBits;
    });
    for (int row = 0; row < kRows; ++row) store(codes[row] + n, __builtin_convertvector(fields[row], Halves));
    store(words + n, __builtin_convertvector(search.best >> 16, Halves));
  }
}

// From a matrix of whole groups to its codes and words.
extern "C" void pagedmoe_quantise(const Bf16* matrix, int64_t width, int64_t hidden, int64_t bits, const float* steps,
                                  int64_t count, Bf16* out) {
  const Matrix<Bf16> rows{out, hidden};
  const auto quantise = bits == 8 ? quantise_group<8> : quantise_group<4>;
  for (int64_t top = 0; top < width; top += kGroup) {
    Bf16* const words = rows[width * bits / 16 + top / kGroup];
    quantise(Operand{matrix, hidden}.from(top), steps, count, rows.from(top * bits / 16), words);
  }
}

}  // namespace pagedmoe
