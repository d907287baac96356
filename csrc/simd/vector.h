// Vector types and operations for the instruction set being compiled. Each set supplies only what the compiler's
// vector extensions cannot say.
#pragma once

#include <type_traits>

#include "../kernels.h"

#if defined(FOREDRAFT_AVX512)
#define FOREDRAFT_VECTOR_BYTES 64
#elif defined(FOREDRAFT_AVX2)
#define FOREDRAFT_VECTOR_BYTES 32
#else
#define FOREDRAFT_VECTOR_BYTES 16
#endif

#define FOREDRAFT_INLINE inline __attribute__((always_inline))
#define FOREDRAFT_LAMBDA __attribute__((always_inline))
#define FOREDRAFT_UNROLL _Pragma("GCC unroll 16")

namespace foredraft::FOREDRAFT_ISA {

constexpr Index kVectorBytes = FOREDRAFT_VECTOR_BYTES;
constexpr Index kLanes = kVectorBytes / 4;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));
// Twice as many lanes.
using Halves = int16_t __attribute__((vector_size(kVectorBytes)));
using HalfBits = uint16_t __attribute__((vector_size(kVectorBytes)));
// As many lanes, narrower.
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <class T>
FOREDRAFT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FOREDRAFT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

FOREDRAFT_INLINE Floats splat(float value) { return value - Floats{}; }
FOREDRAFT_INLINE Ints splat(int32_t value) { return value - Ints{}; }
FOREDRAFT_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

struct Streaming {
  Index planes;  // the places that an integer matrix is read from at once
  Index ahead;   // bytes prefetched, over all of them
  int locality;  // 3 to prefetch into the first-level cache, 2 into the second
};

// The scalar conversion, for packing and for sets with no instruction for it.
inline float half_to_float(uint16_t half) {
  const uint32_t magnitude = uint32_t(half & 0x7fff) << 13;
  uint32_t bits = magnitude | 0x7f800000;
  if ((half & 0x7c00) != 0x7c00) {
    const float rescaled = load<float>(&magnitude) * 0x1p112f;
    bits = load<uint32_t>(&rescaled);
  }
  bits |= uint32_t(half & 0x8000) << 16;
  return load<float>(&bits);
}

}  // namespace foredraft::FOREDRAFT_ISA

// Each of these defines:
//   kFloatRows, kIntRows    the most rows whose sums fit in registers
//   multiply_add(a, b, c)   a * b + c
//   load_f16, load_i16      widening loads, as floats
//   load_u8                 a widening load, as integers
//   store_as_i8             a narrowing store
//   look_up(table, indices) each byte's entry in its 16 bytes of the table
//   dot_bytes               sum + the four byte products in each lane; `inputs` are signed and never -128
//   kNarrowByteSums         whether that sum is kept as two 16-bit halves, which wrap round
//   dot_i16                 sum + the two 16-bit products in each lane
//   kFixed16IsFaster        whether dot_i16 does more products a cycle than multiply_add
//   kInt8Offset             what is added to 8-bit weights, where dot_bytes takes them unsigned
//   kStreaming              how weights are best read from memory
//   pin(v)                  keeps v in a register, and keeps the compiler from bunching the prefetches around it
#if defined(FOREDRAFT_AVX512)
#include "avx512.h"
#elif defined(FOREDRAFT_AVX2)
#include "avx2.h"
#elif defined(FOREDRAFT_NEON)
#include "neon.h"
#else
#include "portable.h"
#endif

namespace foredraft::FOREDRAFT_ISA {

template <class T>
FOREDRAFT_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FOREDRAFT_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FOREDRAFT_INLINE Floats abs(Floats value) { return (Floats)((Bits)value & 0x7fffffffu); }

// Stops the compiler from holding these values in registers across this point.
FOREDRAFT_INLINE void keep_in_memory(void* values) { asm volatile("" : : "r"(values) : "memory"); }

// In every 16 bytes, the same pattern of byte numbers, moved along by each lane's place.
FOREDRAFT_INLINE Bits in_each_lane(uint32_t pattern, uint32_t step) {
  Bits indices{};
  FOREDRAFT_UNROLL
  for (Index lane = 0; lane < kLanes; lane++) indices[lane] = pattern + lane % 4 * step;
  return indices;
}

// Byte `index` of each lane, in both of its 16-bit halves. An index of 128 or more looks up zero.
template <bool Signed>
FOREDRAFT_INLINE Ints twice_as_i16(Bits bytes, Index index) {
  if constexpr (!Signed) return (Ints)look_up(bytes, in_each_lane(0x80008000 + index * 0x00010001, 0x00040004));
  return (Ints)((Halves)look_up(bytes, in_each_lane(0x00800080 + index * 0x01000100, 0x04000400)) >> 8);
}

// Of every four values, the first and third, and then the second and fourth: the even bytes of a lane, then the odd.
FOREDRAFT_INLINE void store_as_i16_pairs(int16_t* to, Ints values) {
  const Bits gathered = look_up((Bits)values, in_each_lane(0x09080100, 0x04040404));
  FOREDRAFT_UNROLL
  for (Index i = 0; i < kLanes; i += 4) store(to + i, uint64_t(gathered[i]) | uint64_t(gathered[i + 1]) << 32);
}

// The first `count` values, or a whole vector if there are more; the other lanes are zero.
FOREDRAFT_INLINE Floats load_some(const float* from, Index count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value{};
  for (Index lane = 0; lane < count; lane++) value[lane] = from[lane];
  return value;
}

FOREDRAFT_INLINE void store_some(float* to, Floats value, Index count) {
  if (count >= kLanes) return store(to, value);
  for (Index lane = 0; lane < count; lane++) to[lane] = value[lane];
}

using FourFloats = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

// Folds the lanes by halves, in a fixed order.
template <class Vector, class Combine>
FOREDRAFT_INLINE auto fold_to_four(Vector value, Combine combine) {
  std::conditional_t<std::is_same_v<Vector, Floats>, FourFloats, FourInts> parts[kLanes / 4];
  store(parts, value);
  for (Index half = kLanes / 8; half > 0; half /= 2)
    for (Index i = 0; i < half; i++) parts[i] = combine(parts[i], parts[i + half]);
  return parts[0];
}

template <class Vector, class Combine>
FOREDRAFT_INLINE auto fold(Vector value, Combine combine) {
  const auto four = fold_to_four(value, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

FOREDRAFT_INLINE float sum_lanes(Floats value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

FOREDRAFT_INLINE float max_lanes(Floats value) {
  return fold(value, [](auto a, auto b) { return max(a, b); });
}

// Rounds to nearest within [low, high]. NaN gives `low`, so the result is always safe to narrow.
FOREDRAFT_INLINE Ints round_within(Floats value, float low, float high) {
  const Floats shift = splat(0x1.8p23f);  // adding it leaves the integer in the low bits
  return (Ints)(min(max(value, splat(low)), splat(high)) + shift) - (Ints)shift;
}

// Within two units in the last place. Exactly zero below -87, so no denormal appears; saturates above 88.
FOREDRAFT_INLINE Floats exp(Floats x) {
  const Floats bounded = min(splat(88.f), max(splat(-88.f), x));  // in this order, NaN passes through
  const Ints exponent = round_within(bounded * 1.44269504f, -126.f, 127.f);
  const Floats whole = to_floats(exponent);
  const Floats rest = multiply_add(whole, splat(-1.42860677e-6f), multiply_add(whole, splat(-0.693145752f), bounded));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  return (x < -87.f ? Floats{} : series) * (Floats)((exponent + 127) << 23);
}

}  // namespace foredraft::FOREDRAFT_ISA
