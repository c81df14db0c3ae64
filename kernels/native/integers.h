// Products of whole-number codes with activations that are rounded to 8 bits, by the CPU's integer dot instructions.
//
// A group's products are summed exactly, and its scales applied once, so the bits depend on no tile's size.
#pragma once

#include "codes.h"

namespace pagedmoe {

// A unit of a row of activations: each is code * scale.
struct Rounded {
  int8_t codes[kUnit];
  float scale;
  float halves[2], whole;  // Sums of the rounded values, which a zero or an offset multiplies.
};

template <int kHalf = kLanes / 2>
INLINE Ints greatest_lane(Ints x) {
  if constexpr (kHalf == 0) return x;
  else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    const Ints a = (Ints)halves<kHalf, 0>((Floats)x, (Floats)x, lanes), b = (Ints)halves<kHalf, kHalf>((Floats)x, (Floats)x, lanes);
    return greatest_lane<kHalf / 2>(a > b ? a : b);
  }
}

// A NaN or an infinity makes its unit's scale one too.
inline void round_row(const Bf16* row, int64_t inputs, Rounded* out) {
  constexpr int kVectors = kUnit / kLanes;
  for (; inputs; inputs -= kUnit, row += kUnit, ++out) {
    Floats values[kVectors], sums[2] = {};
    Ints largest = {}, codes[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints size = (Ints)(values[v] = widen(row + v * kLanes)) & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    const float scale = ((Floats)greatest_lane(largest))[0] / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats shifted = values[v] * inverse + 0x1.8p23f;  // Its low byte is the nearest code.
      codes[v] = (Ints)shifted & 255;
      sums[2 * v / kVectors] += shifted - 0x1.8p23f;
    }
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m256i* const wide = (const __m256i*)codes;
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(wide[0], wide[1]), _mm256_packus_epi32(wide[2], wide[3]));
    store(out->codes, _mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#else
    typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
    UNROLL for (int v = 0; v < kVectors; ++v) store(out->codes + v * kLanes, __builtin_convertvector(codes[v], Bytes));
#endif
    sum_lanes<2>(sums);
    const float first = sums[0][0], second = sums[0][1];
    out->scale = scale, out->halves[0] = first * scale, out->halves[1] = second * scale;
    out->whole = (first + second) * scale;
  }
}

// `Dots` sums the products of each lane's four unsigned bytes with four signed ones. It holds sums up to kDotsLimit in
// each of two halves.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr int kDotsLimit = 1 << 30;

struct Dots {
  Ints sum;

  INLINE void start(Pairs codes, Pairs x) { sum = Ints{}, add(codes, x); }
  INLINE void add(Pairs codes, Pairs x) {
#if defined(__AVX512VNNI__)
    sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#else
    sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
#endif
  }
  INLINE Ints total(int) const { return sum; }
};

#else

constexpr int kDotsLimit = 32767;

struct Dots {
  typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
  Shorts sum;

  static INLINE Shorts pairs(Pairs codes, Pairs x) {
#if defined(__AVX512F__)
    return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif defined(__AVX2__)
    return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
    return (Shorts)(codes & 0x00ff00ff) * ((Shorts)(x << 8) >> 8) + (Shorts)(codes >> 8 & 0x00ff00ff) * ((Shorts)x >> 8);
#endif
  }

  INLINE void start(Pairs codes, Pairs x) { sum = pairs(codes, x), keep_order(); }
  INLINE void add(Pairs codes, Pairs x) { sum += pairs(codes, x), keep_order(); }
  INLINE Ints total(int16_t weight) const {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)sum, (__m512i)(Shorts{} + weight));
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)sum, (__m256i)(Shorts{} + weight));
#else
    return (((Ints)((Pairs)sum << 16) >> 16) + ((Ints)sum >> 16)) * weight;
#endif
  }

  // Left to itself, GCC makes all of a tile's products first, and spills them.
  INLINE void keep_order() {
#if defined(__AVX2__)
    Shorts value = sum;
    asm volatile("" : "+v"(value));
    sum = value;
#endif
  }
};

#endif

constexpr int kIntegerRows = kLanes == 4 ? 2 : 4, kTallRows = kLanes == 16 ? 8 : 6;

// Bytes to prefetch while a tile runs: `lines` of them for each unit.
struct Ahead {
  const char* next;
  int64_t lines;
};

// Where two products with a whole byte would overflow, its two digits of 4 bits are summed apart.
template <int kKind>
constexpr int kDigitsOf = kKind == kU8 && kDotsLimit < 2 * 255 * 127 ? 2 : 1;

template <int kKind>
INLINE Pairs digit_of(Pairs bytes, int digit) {
  return kDigitsOf<kKind> == 2 ? bytes >> 4 * digit & 0x0f0f0f0f : bytes;
}

// A panel's codes as bytes, in the order in which a tall tile reads them. They last until this thread's next call.
template <int kKind>
const Pairs* expand(const Panel& panel) {
  const int64_t units = panel.layout.inputs / kUnit;
  Pairs *const all = reinterpret_cast<Pairs*>(workspace<uint32_t, Dots>(1, units * kDigitsOf<kKind> * 8 * kPanel).data), *next = all;
  for (int first = 0; first < kPanelVectors; first += 2) {
    for (int64_t unit = 0; unit < units; ++unit) {
      const auto codes = panel.codes<kKind>().from(unit, first);
      UNROLL for (int i = 0; i < kDigitsOf<kKind> * 16; ++i) *next++ = digit_of<kKind>(codes.from(0, i % 2).bytes(i / 2 % 8), i / 16);
    }
  }
  return all;
}

// Sets `sums` [kRows, kPanel] to the products of the rows `x` with a panel. A tile of kTallRows reads it `expanded`.
template <int kKind, int kGroup, int kRows>
__attribute__((noinline)) void integer_tile(const Rounded* const* x, const Panel& panel, const Pairs* expanded,
                                            PanelGrid grid, Floats* sums, Ahead& ahead) {
  constexpr int kVectors = kRows <= 2 ? std::min(kPanelVectors, 4) : 2, kSteps = kGroup / 4, kDigits = kDigitsOf<kKind>;
  constexpr int kLargest = kKind == kU4 || kDigits == 2 ? 15 : kKind == kU6 ? 63 : kKind == kU8 ? 255 : 31;
  constexpr int kRun = std::min(kDotsLimit / (2 * kLargest * 127), kSteps);
  const float minus_zero = kKind == kE2M1 ? -kE2M1Zero : -panel.layout.zero;
  const int64_t units = panel.layout.inputs / kUnit, lines = divide_up(ahead.lines, kPanelVectors / kVectors);
  const char* next = ahead.next;
  const Rounded* rows[kRows];
  UNROLL for (int m = 0; m < kRows; ++m) rows[m] = x[m];
  std::fill_n(sums, kRows * kPanelVectors, Floats{});

  for (int first = 0; first < kPanelVectors; first += kVectors) {
    auto codes = panel.codes<kKind>().from(0, first);
    int64_t at = first * kLanes;
    for (int64_t unit = 0; unit < units; ++unit, codes = codes.from(1), expanded += 16 * kDigits) {
      for (int64_t line = 0; line < lines; ++line, next += 64) __builtin_prefetch(next);
      UNROLL for (int group = 0; group < kUnit / kGroup; ++group, at += kPanel) {
        Ints totals[kRows][kVectors];
        UNROLL for (int run = 0; run < kDigits * kSteps / kRun; ++run) {
          const int digit = run * kRun / kSteps;
          Dots dots[kRows][kVectors];
          UNROLL for (int i = 0; i < kRun; ++i) {
            const int step = group * kSteps + (run * kRun + i) % kSteps;
            Pairs bytes[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) {
              if constexpr (kRows == kTallRows) bytes[v] = expanded[(8 * digit + step) * 2 + v];
              else bytes[v] = digit_of<kKind>(codes.from(0, v).bytes(step), digit);
            }
            UNROLL for (int m = 0; m < kRows; ++m) {
              const Pairs four = Pairs{} + load<uint32_t>(rows[m][unit].codes + 4 * step);
              UNROLL for (int v = 0; v < kVectors; ++v) i ? dots[m][v].add(bytes[v], four) : dots[m][v].start(bytes[v], four);
            }
            asm volatile("" ::: "memory");  // Loading again is cheaper than the spills that keeping a value costs.
          }
          UNROLL for (int m = 0; m < kRows; ++m) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              totals[m][v] = (run ? totals[m][v] : Ints{}) + dots[m][v].total(digit ? 16 : 1);
            }
          }
        }
        UNROLL for (int m = 0; m < kRows; ++m) {
          const Rounded& own = rows[m][unit];
          const Floats sum = (kGroup == kUnit ? own.whole : own.halves[group]) - Floats{}, less = sum * minus_zero;
          UNROLL for (int v = 0; v < kVectors; ++v) {
            Floats unscaled = less;
            accumulate(unscaled, __builtin_convertvector(totals[m][v], Floats), own.scale - Floats{});
            accumulate(sums[m * kPanelVectors + first + v], unscaled, load<Floats>(grid.scales + at + v * kLanes));
          }
        }
        if (!grid.offsets) continue;
        UNROLL for (int m = 0; m < kRows; ++m) {
          const Floats sum = (kGroup == kUnit ? rows[m][unit].whole : rows[m][unit].halves[group]) - Floats{};
          UNROLL for (int v = 0; v < kVectors; ++v) {
            accumulate(sums[m * kPanelVectors + first + v], sum, load<Floats>(grid.offsets + at + v * kLanes));
          }
        }
      }
    }
  }
  ahead.next = next;
  for (int i = 0; kKind == kE2M1 && i < kRows * kPanelVectors; ++i) sums[i] *= 0.5f;
}

// The functions for one kind of codes. They are null for codes that must be decoded to floats instead.
struct IntegerTiles {
  using Tile = void (*)(const Rounded* const*, const Panel&, const Pairs*, PanelGrid, Floats*, Ahead&);

  Tile by_rows[kIntegerRows + 1] = {}, tall = nullptr;
  const Pairs* (*expand)(const Panel&) = nullptr;

  explicit IntegerTiles(const CodedLayout& layout) {
    if (layout.group == 32) with_kind<kU4, kU5, kU6, kU8, kE2M1>(layout.codes, [&](auto kind) { set<kind, 32>(); });
    else with_kind<kU6, kE2M1>(layout.codes, [&](auto kind) { set<kind, 16>(); });
  }

  template <int kKind, int kGroup, int kRows = kIntegerRows>
  void set() {
    by_rows[kRows] = integer_tile<kKind, kGroup, kRows>;
    if constexpr (kRows > 1) set<kKind, kGroup, kRows - 1>();
    else tall = integer_tile<kKind, kGroup, kTallRows>, expand = pagedmoe::expand<kKind>;
  }
};

}  // namespace pagedmoe
