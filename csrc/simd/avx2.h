#pragma once

#include <immintrin.h>

namespace foredraft::FOREDRAFT_ISA {

constexpr int kFloatRows = 6;
constexpr int kIntRows = 6;
constexpr int kInt8Offset = 128;
constexpr bool kNarrowByteSums = true;
// On Zen 3, four planes are read a fifth faster than one, and prefetching into the first level slows many rows by a
// seventh.
constexpr Streaming kStreaming{.planes = 4, .ahead = 2048, .locality = 2};
constexpr bool kFixed16IsFaster = true;

FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FOREDRAFT_INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
FOREDRAFT_INLINE Floats load_i16(const void* from) {
  return to_floats((Ints)_mm256_cvtepi16_epi32(load<__m128i>(from)));
}
FOREDRAFT_INLINE Ints load_u8(const void* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
FOREDRAFT_INLINE void store_as_i8(void* to, Ints values) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
}
FOREDRAFT_INLINE Bits look_up(Bits table, Bits indices) {
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

FOREDRAFT_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
}
FOREDRAFT_INLINE Ints dot_i16(Ints sum, Ints weights, Ints inputs) {
  return sum + (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
}

template <class T>
FOREDRAFT_INLINE void pin(T& value) {
  asm volatile("" : "+x"(value));
}

}  // namespace foredraft::FOREDRAFT_ISA
