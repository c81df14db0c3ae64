// Reads the panels of a coded matrix, in the CPU's layout of `formats/coded`.
#pragma once

#include "products.h"

namespace pagedmoe {

constexpr int kPanel = 32;  // The outputs in a panel, and so the words in each of its rows.
constexpr int kUnit = 32;   // Inputs come in multiples of this.
constexpr int kPanelVectors = kPanel / kLanes;

enum Kind : int32_t { kU4, kU5, kU6, kU8, kI8, kE2M1, kE4M3, kE8M0, kF16, kBf16, kF32 };

struct FactorPlane {
  int32_t kind, span, first_row;
};

// As `formats/coded/native.py` writes it.
struct CodedLayout {
  int32_t first_row, panel_rows, outputs, inputs, codes, code_row, high_row, zero;
  int32_t zeros, scales, offsets;  // How many of `factors` are each.
  int32_t group;                   // The inputs, 16 or 32, across which no factor changes.
  FactorPlane factors[4];
};

// Calls `function` with `kind`, which is one of kKinds, as a constant.
template <int... kKinds, typename Function>
INLINE void with_kind(int32_t kind, Function function) {
  ((kind == kKinds && (function(std::integral_constant<int, kKinds>()), true)) || ...);
}

template <int kExponent, int kMantissa>
INLINE Floats small_floats(Pairs bits) {
  constexpr int kBias = (1 << kExponent - 1) - 1, kWidth = kExponent + kMantissa;
  const Pairs size = bits & (1 << kWidth) - 1;
  const Floats normal = (Floats)((size << 23 - kMantissa) + (127 - kBias << 23));
  const Floats value = (Ints)size < 1 << kMantissa ? 2 * normal - 2.f / (1 << kBias) : normal;
  return (Floats)((Pairs)value | bits >> kWidth << 31);
}

// The number in the low bits of each lane.
template <int kKind>
INLINE Floats numbers(Pairs bits) {
  if constexpr (kKind == kU8) return __builtin_convertvector((Ints)(bits & 255), Floats);
  if constexpr (kKind == kI8) return __builtin_convertvector((Ints)(bits << 24) >> 24, Floats);
  if constexpr (kKind == kE4M3) return small_floats<4, 3>(bits);
  if constexpr (kKind == kE8M0) return (Floats)((bits & 255) << 23);
  if constexpr (kKind == kBf16) return (Floats)(bits << 16);
  if constexpr (kKind == kF32) return (Floats)bits;
#if defined(__AVX512F__)
  return (Floats)_mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits));
#elif defined(__F16C__)
  const __m256i low = (__m256i)(bits & 0xffff);
  return (Floats)_mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(_mm256_packus_epi32(low, low), 8)));
#else
  return small_floats<5, 10>(bits);
#endif
}

// Twice an e2m1 is a whole number, so with this added it is read as any other unsigned code.
constexpr int kE2M1Zero = 12;

INLINE Pairs e2m1_codes(Pairs nibbles) {
  alignas(16) static constexpr uint8_t kCodes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512F__)
  return (Pairs)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(kCodes)), (__m512i)nibbles);
#elif defined(__AVX2__)
  return (Pairs)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(kCodes)), (__m256i)nibbles);
#else
  uint8_t bytes[sizeof nibbles];
  store(bytes, nibbles);
  for (uint8_t& byte : bytes) byte = kCodes[byte];
  return load<Pairs>(bytes);
#endif
}

// The codes of one unit of inputs, for kLanes outputs.
template <int kKind>
struct UnitCodes {
  static constexpr int kRows = kKind == kBf16 ? 16 : kKind == kU8 || kKind == kE4M3 ? 8 : 4;
  static constexpr int kHighRows = kKind == kU5 ? 1 : kKind == kU6 ? 2 : 0;

  const uint32_t *low, *high;

  UnitCodes from(int64_t units, int64_t vectors = 0) const {
    return {low + units * kRows * kPanel + vectors * kLanes, high + units * kHighRows * kPanel + vectors * kLanes};
  }

  // Those of the four inputs from 4 * step on, as the bytes of each lane.
  INLINE Pairs bytes(int step) const {
    if constexpr (kRows == 8) return load<Pairs>(low + step * kPanel);
    const Pairs nibbles = load<Pairs>(low + step / 2 * kPanel) >> step % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kHighRows > 0) {
      const Pairs bits = load<Pairs>(high + step * kHighRows / 8 * kPanel);
      const int at = step * kHighRows % 8;
      return nibbles | (at < 4 ? bits << 4 - at : bits >> at - 4) & (kHighRows == 1 ? 0x10101010 : 0x30303030);
    }
    return kKind == kE2M1 ? e2m1_codes(nibbles) : nibbles;
  }

  INLINE Floats values(int input) const {
    if constexpr (kKind == kBf16) return numbers<kBf16>(load<Pairs>(low + input / 2 * kPanel) >> input % 2 * 16);
    const Floats codes = numbers<kKind == kE4M3 ? kE4M3 : kU8>(bytes(input / 4) >> input % 4 * 8);
    return kKind == kE2M1 ? (codes - kE2M1Zero) * 0.5f : codes;
  }
};

// For some groups of a panel, a row of kPanel floats each: weight = (code - the layout's zero) * scale + offset.
struct PanelGrid {
  float* scales;
  float* offsets;  // Null if there are none.
};

// Into the second cache, since a panel would fill the first.
INLINE void prefetch(const char*& line) { __builtin_prefetch(line, 0, 2), line += 64; }

struct Panel {
  const uint32_t* words;
  const CodedLayout& layout;
  // The next panel is prefetched at an even pace while this one is worked on.
  mutable const char* ahead = reinterpret_cast<const char*>(words + layout.panel_rows * kPanel);

  template <int kKind>
  UnitCodes<kKind> codes() const {
    return {words + layout.code_row * kPanel, words + layout.high_row * kPanel};
  }

  // Of `count` groups from `first` on. It lasts until this thread's next call.
  PanelGrid grid(int64_t first, int64_t count) const {
    const Matrix<float> memory = workspace<float, PanelGrid>(3, count * kPanel);
    const FactorPlane* const scales = layout.factors + layout.zeros;
    const auto product = [&](const FactorPlane* planes, int factors, float* out) {
      const int32_t repeats = planes[0].span / layout.group;
      if (factors == 1) return spread(planes[0], repeats, first, count, {}, out);
      // The first has the longer runs, and is decoded once for each.
      spread(planes[0], 1, first / repeats, (first + count - 1) / repeats - first / repeats + 1, {}, memory[2]);
      const Multipliers by{memory[2], repeats, repeats - int32_t(first % repeats)};
      spread(planes[1], planes[1].span / layout.group, first, count, by, out);
    };
    layout.scales ? product(scales, layout.scales, memory[0]) : (void)std::fill_n(memory[0], count * kPanel, 1.f);
    if (layout.offsets) product(scales + layout.scales, layout.offsets, memory[1]);
    if (layout.zeros) product(layout.factors, 1, memory[1]);
    for (int64_t at = 0; layout.zeros && at < count * kPanel; at += kLanes) {
      store(memory[1] + at, -load<Floats>(memory[1] + at) * load<Floats>(memory[0] + at));
    }
    return {memory[0], layout.zeros || layout.offsets ? memory[1] : nullptr};
  }

  // Rounds the weights of `inputs` from `first` on, both whole units, into `out` [inputs, kPanel].
  __attribute__((noinline)) void decode(int64_t first, int64_t inputs, Matrix<Bf16> out) const {
    const PanelGrid own = grid(first / layout.group, inputs / layout.group);
    const float zero = layout.zero;
    with_kind<kU4, kU5, kU6, kU8, kE2M1, kE4M3, kBf16>(layout.codes, [&](auto kind) {
      for (int64_t k = 0; k < inputs; k += 4) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const auto unit = codes<kind>().from((first + k) / kUnit, v);
          const int at = (layout.group == 16 ? k / 16 : k / 32) * kPanel + v * kLanes, step = k % kUnit / 4;
          const Floats scale = load<Floats>(own.scales + at);
          const Floats offset = own.offsets ? load<Floats>(own.offsets + at) : Floats{};
          __builtin_prefetch(unit.from(inputs / kUnit).low + step * unit.kRows / 8 * kPanel);
          UNROLL for (int i = 0; i < 4; ++i) {
            narrow(out[k + i] + v * kLanes, (unit.values(4 * step + i) - zero) * scale + offset);
          }
        }
      }
    });
  }

 private:
  // Rows of kPanel floats that each serve `repeats` groups, the first of them only `left`.
  struct Multipliers {
    const float* values;
    int32_t repeats, left;
  };

  // A row of `out` for each group: the plane's number, of which each serves `repeats` groups, times `by` if it is given.
  __attribute__((noinline)) void spread(FactorPlane plane, uint32_t repeats, uint32_t first, int64_t count,
                                        Multipliers by, float* out) const {
    with_kind<kF16, kU8, kI8, kE4M3, kE8M0, kBf16, kF32>(plane.kind, [&](auto kind) INLINE_LAMBDA {
      constexpr uint32_t kBits = kind == kF32 ? 32 : kind == kF16 || kind == kBf16 ? 16 : 8, kFields = 32 / kBits;
      const uint32_t* const rows = words + plane.first_row * kPanel;
      for (uint32_t number = first / repeats, left = repeats - first % repeats; count--; out += kPanel) {
        prefetch(ahead);
        UNROLL for (int at = 0; at < kPanel; at += kLanes) {
          const Pairs word = load<Pairs>(rows + number / kFields * kPanel + at);
          const Floats values = numbers<kind>(word >> number % kFields * kBits);
          store(out + at, by.values ? values * load<Floats>(by.values + at) : values);
        }
        if (!--left) left = repeats, ++number;
        if (by.values && !--by.left) by.left = by.repeats, by.values += kPanel;
      }
    });
  }
};

}  // namespace pagedmoe
