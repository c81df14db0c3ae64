// Vectors as wide as the instruction set that this is compiled for, and bfloat16 arithmetic on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif
#if defined(__AVX512BF16__)
constexpr bool kPairInstruction = true;
#else
constexpr bool kPairInstruction = false;  // Pairs are split into floats.
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace pagedmoe {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Bf16 = uint16_t;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Pairs __attribute__((vector_size(4 * kLanes)));  // Two bfloat16 in each lane, the first one low.
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kHigh = 0xffff0000;

template <typename V>
INLINE V load(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <typename V>
INLINE void store(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

INLINE Ints counting_from(int64_t first) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes + int32_t(first);
}

// sum += a * b, in place and in this order. Left to itself, GCC reorders a tile's arithmetic and spills its sums.
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__FMA__)
  Floats value = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  sum = value;
#else
  sum += a * b;
#endif
}

// For a loaded value that is shifted, which GCC 12 would otherwise pass through the stack.
INLINE Pairs in_register(Pairs x) {
#if defined(__AVX512F__)
  asm("" : "+v"(x));
#endif
  return x;
}

// With AVX2, GCC would convert each half of the lanes by itself, here and in `narrow`.
INLINE Floats widen(const Bf16* source) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Floats)((Pairs)_mm256_cvtepu16_epi32(load<__m128i>(source)) << 16);
#else
  return (Floats)(__builtin_convertvector(load<Halves>(source), Pairs) << 16);
#endif
}

// To the nearest bfloat16, ties to even, in the high half of each lane.
INLINE Pairs rounded(Floats x) { return ((Pairs)x + 0x7fff + (((Pairs)x >> 16) & 1)) & kHigh; }

INLINE void narrow(Bf16* target, Floats x) {
  const Pairs low = rounded(x) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  store(target, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)low), _mm256_extracti128_si256((__m256i)low, 1)));
#else
  store(target, __builtin_convertvector(low, Halves));
#endif
}

// The first and the second bfloat16 of each lane.
INLINE Floats evens(Pairs x) { return (Floats)(x << 16); }
INLINE Floats odds(Pairs x) { return (Floats)(x & kHigh); }

// Pairs that are already apart, as floats with nothing in their low halves.
struct Split {
  Floats even, odd;
};
INLINE Floats evens(Split x) { return x.even; }
INLINE Floats odds(Split x) { return x.odd; }
INLINE Pairs paired(Split x) { return (Pairs)x.even >> 16 | (Pairs)x.odd; }
INLINE Pairs paired(Pairs x) { return x; }

#if defined(__AVX512BF16__)
// Adds both products of each lane's pairs.
INLINE Floats dot_pairs(Floats sum, Pairs a, Pairs b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

// Of a and b seen as groups of 2 * kHalf lanes: the first half of every group, or with kOffset = kHalf the second.
template <int kHalf, int kOffset, int... kLane>
INLINE Floats halves(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kLane / kHalf * 2 * kHalf + kLane % kHalf + kOffset)...);
#else
  return __builtin_shuffle(a, b, Ints{(kLane / kHalf * 2 * kHalf + kLane % kHalf + kOffset)...});
#endif
}

// Sums the lanes of each of kCount vectors, into the first kCount floats. The order of a sum does not depend on kCount.
template <int kCount, int kHalf = kLanes / 2>
INLINE void sum_lanes(Floats* vectors) {
  if constexpr (kHalf > 0) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    UNROLL for (int i = 0; i < kCount; i += 2) {
      Floats a = vectors[i], b = vectors[i + 1 < kCount ? i + 1 : i];
      vectors[i / 2] = halves<kHalf, 0>(a, b, lanes) + halves<kHalf, kHalf>(a, b, lanes);
    }
    sum_lanes<(kCount + 1) / 2, kHalf / 2>(vectors);
  }
}

// Within 4e-6 of e^x. It is zero below -87, stops growing at 88, and keeps NaN.
INLINE Floats exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2 = 0.69314718f, kRounder = 0x1.8p23f;
  Floats bounded = x > 88.f ? Floats{} + 88.f : x;
  Floats shifted = bounded * kLog2E + kRounder;  // Its low bits are the nearest power of two.
  Floats rest = bounded - (shifted - kRounder) * kLn2;
  Floats series = Floats{} + 1.f / 720;
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * rest + term;
  return x < -87.f ? Floats{} : series * (Floats)(((Pairs)shifted + 127) << 23);
}

}  // namespace pagedmoe
