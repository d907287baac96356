#pragma once

#include <immintrin.h>

namespace foredraft::FOREDRAFT_ISA {

constexpr int kFloatRows = 12;
constexpr int kInt8Offset = 128;
// On Ice Lake, four planes are read a fifth faster than one. On Zen 5, prefetching only into the second level slows 5
// to 8 rows by a fifth.
constexpr Streaming kStreaming{.planes = 4, .ahead = 8192, .locality = 3};
constexpr bool kFixed16IsFaster = true;

FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FOREDRAFT_INLINE Floats load_f16(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
FOREDRAFT_INLINE Floats load_i16(const void* from) {
  return to_floats((Ints)_mm512_maskz_cvtepi16_epi32(0xffff, load<__m256i>(from)));
}
FOREDRAFT_INLINE Ints load_u8(const void* from) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
}
FOREDRAFT_INLINE void store_as_i8(void* to, Ints values) { store(to, __builtin_convertvector(values, Bytes)); }
FOREDRAFT_INLINE Bits look_up(Bits table, Bits indices) {
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

#if defined(__AVX512VNNI__)
constexpr int kIntRows = 12;
constexpr bool kNarrowByteSums = false;

FOREDRAFT_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
}
FOREDRAFT_INLINE Ints dot_i16(Ints sum, Ints weights, Ints inputs) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
}
#else
constexpr int kIntRows = 8;
constexpr bool kNarrowByteSums = true;

FOREDRAFT_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  return (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
}
FOREDRAFT_INLINE Ints dot_i16(Ints sum, Ints weights, Ints inputs) {
  return sum + (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs);
}
#endif

template <class T>
FOREDRAFT_INLINE void pin(T& value) {
  asm volatile("" : "+v"(value));
}

}  // namespace foredraft::FOREDRAFT_ISA
