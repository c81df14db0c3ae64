// Products of whole-number codes with activations that are rounded to whole numbers, by the CPU's integer dot
// instructions. A group's products are summed exactly, and its scales applied once, so the bits depend on no tile's size.
#pragma once

#include "codes.h"

namespace pagedmoe {

// Activations are rounded to 8 bits, but for codes of 8 bits to 16, since that error would be as large as the weights'.
// Without VNNI it costs nothing, as two products of whole bytes overflow the instruction for bytes.
constexpr bool wants_words(int32_t codes) { return codes == kU8; }

// A unit of a row of activations: each is code * scale. A lane of a product takes one of `codes` in each step.
struct Rounded {
  float scale;
  float halves[2], whole;  // Sums of the rounded values, which a zero or an offset multiplies.
  uint32_t codes[16];      // 32 bytes in order; or 32 words, of which each four are in the order 0, 2, 1, 3.
};

template <int kHalf = kLanes / 2>
INLINE Ints greatest_lane(Ints x) {
  if constexpr (kHalf == 0) return x;
  else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    const Ints a = (Ints)halves<kHalf, 0>((Floats)x, (Floats)x, lanes);
    const Ints b = (Ints)halves<kHalf, kHalf>((Floats)x, (Floats)x, lanes);
    return greatest_lane<kHalf / 2>(a > b ? a : b);
  }
}

constexpr float kWhole = 0x1.8p23f;  // Added to a float, it leaves the nearest whole number in the low bits.

// The scale that makes the largest of a unit `most`. A NaN or an infinity stays one.
INLINE float choose_scale(const Bf16* unit, float most) {
  Ints largest = {};
  UNROLL for (int at = 0; at < kUnit; at += 2 * kLanes) {
    const Pairs sizes = load<Pairs>(unit + at) & 0x7fff7fff;
    for (const Ints size : {(Ints)evens(sizes), (Ints)odds(sizes)}) largest = size > largest ? size : largest;
  }
  return ((Floats)greatest_lane(largest))[0] / most;
}

INLINE float inverse_scale(const Rounded& out) { return out.scale > 1e-37f ? 1 / out.scale : 0; }

INLINE void round_to_bytes(const Bf16* unit, Rounded& out) {
  constexpr int kVectors = kUnit / kLanes;
  Floats values[kVectors], sums[2] = {};
  Ints codes[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) values[v] = widen(unit + v * kLanes);
  const float inverse = inverse_scale(out);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats shifted = values[v] * inverse + kWhole;
    codes[v] = (Ints)shifted & 255, sums[2 * v / kVectors] += shifted - kWhole;
  }
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32((__m256i)codes[0], (__m256i)codes[1]),
                                            _mm256_packus_epi32((__m256i)codes[2], (__m256i)codes[3]));
  store(out.codes, _mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  UNROLL for (int v = 0; v < kVectors; ++v) store(out.codes + v * kLanes / 4, __builtin_convertvector(codes[v], Bytes));
#endif
  sum_lanes<2>(sums);
  const float first = sums[0][0], second = sums[0][1];
  out.halves[0] = first * out.scale, out.halves[1] = second * out.scale, out.whole = (first + second) * out.scale;
}

INLINE void round_to_words(const Bf16* unit, Rounded& out) {
  typedef uint64_t Fours __attribute__((vector_size(4 * kLanes)));
  Floats values[kUnit / kLanes], sum = {};
  UNROLL for (int v = 0; v < kUnit / kLanes; v += 2) {
    const Pairs pairs = load<Pairs>(unit + v * kLanes);
    values[v] = evens(pairs), values[v + 1] = odds(pairs);
  }
  const float inverse = inverse_scale(out);
  UNROLL for (int v = 0; v < kUnit / kLanes; v += 2) {
    const Floats even = values[v] * inverse + kWhole, odd = values[v + 1] * inverse + kWhole;
    const Fours words = (Fours)((Pairs)even & 0xffff | (Pairs)odd << 16), middle = (words ^ words >> 16) & 0xffff0000;
    store(out.codes + v * kLanes / 2, words ^ middle ^ middle << 16);
    sum += (even - kWhole) + (odd - kWhole);
  }
  sum_lanes<1>(&sum);
  out.whole = sum[0] * out.scale;
}

inline void round_row(const Bf16* row, int64_t inputs, bool words, Rounded* out) {
  // In one loop, the two chains of dependent steps would be too long for a core to overlap those of several units.
  for (int64_t i = 0; i < inputs / kUnit; ++i) out[i].scale = choose_scale(row + i * kUnit, words ? 32767 : 127);
  for (; inputs; inputs -= kUnit, row += kUnit, ++out) words ? round_to_words(row, *out) : round_to_bytes(row, *out);
}

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)
#define X86(instruction, ...) _mm512_##instruction(__VA_ARGS__)
using X86Vector = __m512i;
#elif defined(__AVX2__)
#define X86(instruction, ...) _mm256_##instruction(__VA_ARGS__)
using X86Vector = __m256i;
#endif

// The sums of each two neighbouring products: of signed words, and of unsigned bytes with signed ones.
#if defined(X86)
INLINE Ints word_pairs(Pairs a, Pairs b) { return (Ints)X86(madd_epi16, (X86Vector)a, (X86Vector)b); }
INLINE Shorts byte_pairs(Pairs a, Pairs b) { return (Shorts)X86(maddubs_epi16, (X86Vector)a, (X86Vector)b); }
#else
INLINE Ints word_pairs(Pairs a, Pairs b) {
  return ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
INLINE Shorts byte_pairs(Pairs a, Pairs b) {
  return (Shorts)(a & 0x00ff00ff) * ((Shorts)(b << 8) >> 8) + (Shorts)(a >> 8 & 0x00ff00ff) * ((Shorts)b >> 8);
}
#endif

// Sums the products of each lane's codes and activations: two words, or four bytes.
template <bool kWords>
struct Dots {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  static constexpr int kLimit = 1 << 30;  // Of the sum of half of those.
  Ints sum = {};

  INLINE void add(Pairs codes, Pairs x) {
    const X86Vector own = (X86Vector)sum, a = (X86Vector)codes, b = (X86Vector)x;
#if defined(__AVX512VNNI__)
    sum = (Ints)(kWords ? X86(dpwssd_epi32, own, a, b) : X86(dpbusd_epi32, own, a, b));
#else
    sum = (Ints)(kWords ? X86(dpwssd_avx_epi32, own, a, b) : X86(dpbusd_avx_epi32, own, a, b));
#endif
  }
  INLINE Ints total() const { return sum; }
#else
  static constexpr int kLimit = kWords ? 1 << 30 : 32767;
  std::conditional_t<kWords, Ints, Shorts> sum = {};

  INLINE void add(Pairs codes, Pairs x) {
    auto value = sum;
    if constexpr (kWords) value += word_pairs(codes, x);
    else value += byte_pairs(codes, x);
#if defined(X86)
    asm volatile("" : "+v"(value));  // Left to itself, GCC makes all of a tile's products first, and spills them.
#endif
    sum = value;
  }
  INLINE Ints total() const { return kWords ? (Ints)sum : word_pairs((Pairs)sum, Pairs{} + 0x10001); }
#endif
};

constexpr int kIntegerRows = kLanes == 4 ? 2 : 4, kTallRows = kLanes == 16 ? 8 : 6;

template <int kKind>
constexpr int kStepsOf = wants_words(kKind) ? 16 : 8;  // In a unit.

// What multiplies `Rounded::codes[step]`.
template <int kKind>
INLINE Pairs codes_for(UnitCodes<kKind> unit, int step) {
  typedef uint16_t Words __attribute__((vector_size(4 * kLanes)));
  if constexpr (!wants_words(kKind)) return unit.bytes(step);
  return step % 2 ? (Pairs)((Words)unit.bytes(step / 2) >> 8) : unit.bytes(step / 2) & 0x00ff00ff;
}

// All of those for a panel, in the order in which a tall tile reads them. They last until this thread's next call.
template <int kKind>
const Pairs* expand(const Panel& panel) {
  const int64_t units = panel.layout.inputs / kUnit;
  Pairs* const all = reinterpret_cast<Pairs*>(workspace<uint32_t, Panel>(1, units * kStepsOf<kKind> * kPanel).data);
  Pairs* next = all;
  for (int first = 0; first < kPanelVectors; first += 2) {
    for (int64_t unit = 0; unit < units; ++unit) {
      const auto codes = panel.codes<kKind>().from(unit, first);
      UNROLL for (int i = 0; i < 2 * kStepsOf<kKind>; ++i) *next++ = codes_for(codes.from(0, i % 2), i / 2);
    }
  }
  return all;
}

// Sets `sums` [kRows, kPanel] to the products of the rows `x` with a panel. A tile of kTallRows reads it `expanded`.
// The panel has either `kOffsets` or a constant zero. `unit_lines` are prefetched for each unit.
template <int kKind, int kGroup, bool kOffsets, int kRows>
__attribute__((noinline)) void integer_tile(const Rounded* const* x, const Panel& panel, const Pairs* expanded,
                                            PanelGrid grid, Floats* sums, int64_t unit_lines) {
  using OwnDots = Dots<wants_words(kKind)>;
  constexpr int kVectors = kRows <= 2 ? std::min(kPanelVectors, 4) : 2, kSteps = kStepsOf<kKind> * kGroup / kUnit;
  constexpr int kLargestProduct = kKind == kU8 ? 255 * 32767 : 127 * (kKind == kU4 ? 15 : kKind == kU6 ? 63 : 31);
  constexpr int kRun = std::min(OwnDots::kLimit / (2 * kLargestProduct), kSteps);  // The steps that it can sum.
  const float minus_zero = kKind == kE2M1 ? -kE2M1Zero : -panel.layout.zero;
  const int64_t units = panel.layout.inputs / kUnit, lines = divide_up(unit_lines, kPanelVectors / kVectors);
  const char* next = panel.ahead;
  const Rounded* rows[kRows];
  UNROLL for (int m = 0; m < kRows; ++m) rows[m] = x[m];
  std::fill_n(sums, kRows * kPanelVectors, Floats{});

  for (int first = 0; first < kPanelVectors; first += kVectors) {
    auto codes = panel.codes<kKind>().from(0, first);
    int64_t at = first * kLanes;
    for (int64_t unit = 0; unit < units; ++unit, codes = codes.from(1), expanded += 2 * kStepsOf<kKind>) {
      for (int64_t line = 0; line < lines; ++line) prefetch(next);
      UNROLL for (int group = 0; group < kUnit / kGroup; ++group, at += kPanel) {
        Ints totals[kRows][kVectors];
        UNROLL for (int run = 0; run < kSteps / kRun; ++run) {
          OwnDots dots[kRows][kVectors];
          UNROLL for (int i = 0; i < kRun; ++i) {
            const int step = group * kSteps + run * kRun + i;
            Pairs own[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) {
              own[v] = kRows == kTallRows ? expanded[2 * step + v] : codes_for(codes.from(0, v), step);
            }
            UNROLL for (int m = 0; m < kRows; ++m) {
              const Pairs activations = Pairs{} + rows[m][unit].codes[step];
              UNROLL for (int v = 0; v < kVectors; ++v) dots[m][v].add(own[v], activations);
            }
            asm volatile("" ::: "memory");  // Loading again is cheaper than the spills that keeping a value costs.
          }
          UNROLL for (int m = 0; m < kRows; ++m) {
            UNROLL for (int v = 0; v < kVectors; ++v) totals[m][v] = (run ? totals[m][v] : Ints{}) + dots[m][v].total();
          }
        }
        // Each factor is read once, before any store that the compiler would have to think might change it.
        Floats scales[kVectors], offsets[kVectors];
        UNROLL for (int m = 0; m < kRows; ++m) {
          const Rounded& own = rows[m][unit];
          const Floats scale = own.scale - Floats{}, sum = (kGroup == kUnit ? own.whole : own.halves[group]) - Floats{};
          const Floats less = sum * minus_zero;
          UNROLL for (int v = 0; v < kVectors; ++v) {
            if (!m) scales[v] = load<Floats>(grid.scales + at + v * kLanes);
            if (!m && kOffsets) offsets[v] = load<Floats>(grid.offsets + at + v * kLanes);
            const Floats exact = __builtin_convertvector(totals[m][v], Floats);
            Floats unscaled = kOffsets ? exact * scale : less, total = sums[m * kPanelVectors + first + v];
            if (!kOffsets) accumulate(unscaled, exact, scale);
            accumulate(total, unscaled, scales[v]);
            if (kOffsets) accumulate(total, sum, offsets[v]);
            sums[m * kPanelVectors + first + v] = total;
          }
        }
      }
    }
  }
  panel.ahead = next;
  for (int i = 0; kKind == kE2M1 && i < kRows * kPanelVectors; ++i) sums[i] *= 0.5f;
}

// The functions for one kind of codes. They are null for codes that must be decoded to floats instead.
struct IntegerTiles {
  using Tile = void (*)(const Rounded* const*, const Panel&, const Pairs*, PanelGrid, Floats*, int64_t);

  Tile by_rows[kIntegerRows + 1] = {}, tall = nullptr;
  const Pairs* (*expand)(const Panel&) = nullptr;

  explicit IntegerTiles(const CodedLayout& layout) {
    const bool offsets = layout.zeros || layout.offsets;
    if (layout.group == 32 && !offsets) {
      with_kind<kU4, kU5, kU6, kU8, kE2M1>(layout.codes, [&](auto kind) { set<kind, 32, false>(); });
    } else if (!offsets) {
      with_kind<kU6, kE2M1>(layout.codes, [&](auto kind) { set<kind, 16, false>(); });
    } else if (layout.group == 32 && !layout.zero) {
      with_kind<kU4, kU5>(layout.codes, [&](auto kind) { set<kind, 32, true>(); });
    }
  }

  template <int kKind, int kGroup, bool kOffsets, int kRows = kIntegerRows>
  void set() {
    by_rows[kRows] = integer_tile<kKind, kGroup, kOffsets, kRows>;
    if constexpr (kRows > 1) set<kKind, kGroup, kOffsets, kRows - 1>();
    else tall = integer_tile<kKind, kGroup, kOffsets, kTallRows>, expand = pagedmoe::expand<kKind>;
  }
};

}  // namespace pagedmoe
