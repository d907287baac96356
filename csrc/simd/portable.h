#pragma once

namespace foredraft::FOREDRAFT_ISA {

constexpr int kFloatRows = 5;
constexpr int kIntRows = 3;
constexpr int kInt8Offset = 0;
constexpr bool kNarrowByteSums = false;
constexpr Streaming kStreaming{.planes = 1, .ahead = 8192, .locality = 3};
constexpr bool kFixed16IsFaster = false;

// Two roundings: a fused one would be emulated, slowly, on the processors that need this path.
FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

FOREDRAFT_INLINE Floats load_f16(const void* from) {
  Floats value{};
  for (Index lane = 0; lane < kLanes; lane++)
    value[lane] = half_to_float(load<uint16_t>(static_cast<const std::byte*>(from) + 2 * lane));
  return value;
}

FOREDRAFT_INLINE Floats load_i16(const void* from) {
  return to_floats(__builtin_convertvector(load<Shorts>(from), Ints));
}

FOREDRAFT_INLINE Ints load_u8(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints) & 0xff; }
FOREDRAFT_INLINE void store_as_i8(void* to, Ints values) { store(to, __builtin_convertvector(values, Bytes)); }

inline Bits look_up(Bits table, Bits indices) {
  uint8_t entries[16], bytes[16];
  store(entries, table), store(bytes, indices);
  for (uint8_t& byte : bytes) byte = byte < 16 ? entries[byte] : 0;
  return load<Bits>(bytes);
}

FOREDRAFT_INLINE Ints low_halves(Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; }

FOREDRAFT_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  const auto low_bytes = [](Ints bytes) { return (Halves)((HalfBits)bytes << 8) >> 8; };
  const Halves pairs = low_bytes(weights) * low_bytes(inputs) + ((Halves)weights >> 8) * ((Halves)inputs >> 8);
  return sum + low_halves((Ints)pairs) + ((Ints)pairs >> 16);
}
FOREDRAFT_INLINE Ints dot_i16(Ints sum, Ints weights, Ints inputs) {
  return sum + low_halves(weights) * low_halves(inputs) + (weights >> 16) * (inputs >> 16);
}

template <class T>
FOREDRAFT_INLINE void pin(T&) {}

}  // namespace foredraft::FOREDRAFT_ISA
