#pragma once

#include <arm_neon.h>

namespace foredraft::FOREDRAFT_ISA {

constexpr int kFloatRows = 10;
constexpr int kIntRows = 8;
constexpr int kInt8Offset = 0;
constexpr bool kNarrowByteSums = false;
constexpr Streaming kStreaming{.planes = 1, .ahead = 8192, .locality = 3};
constexpr bool kFixed16IsFaster = false;

FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
FOREDRAFT_INLINE Floats load_f16(const void* from) { return (Floats)vcvt_f32_f16(load<float16x4_t>(from)); }
FOREDRAFT_INLINE Floats load_i16(const void* from) { return to_floats((Ints)vmovl_s16(load<int16x4_t>(from))); }
FOREDRAFT_INLINE Ints load_u8(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints) & 0xff; }
FOREDRAFT_INLINE void store_as_i8(void* to, Ints values) { store(to, __builtin_convertvector(values, Bytes)); }
FOREDRAFT_INLINE Bits look_up(Bits table, Bits indices) {
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

FOREDRAFT_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  const auto w = (int8x16_t)weights, x = (int8x16_t)inputs;
#if defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, w, x);
#else
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
  return (Ints)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
FOREDRAFT_INLINE Ints dot_i16(Ints sum, Ints weights, Ints inputs) {
  const auto w = (int16x8_t)weights, x = (int16x8_t)inputs;
  return sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)), vmull_high_s16(w, x));
}

template <class T>
FOREDRAFT_INLINE void pin(T& value) {
  asm volatile("" : "+w"(value));
}

}  // namespace foredraft::FOREDRAFT_ISA
