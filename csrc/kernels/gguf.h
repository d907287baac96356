// Reading the blocks of GGUF's types, one output in each lane. Codes and scales are only moved, so no value changes.
#pragma once

#include "blocks.h"

namespace foredraft::FOREDRAFT_ISA {

// The same place in kLanes rows of a source.
struct SourceLanes {
  const std::byte* rows[kLanes];
  Index offset = 0;

  template <class T>
  FOREDRAFT_INLINE Bits gather(Index at) const {
    Bits values{};
    FOREDRAFT_UNROLL
    for (Index lane = 0; lane < kLanes; lane++) values[lane] = load<T>(rows[lane] + offset + at);
    return values;
  }
  FOREDRAFT_INLINE Bits word(Index at) const { return gather<uint32_t>(at); }
  FOREDRAFT_INLINE Bits f16(Index at) const { return gather<uint16_t>(at); }
};

// `width` bits of each byte, from bit `first` up.
FOREDRAFT_INLINE Bits field(Bits bytes, Index first, int width) {
  return bytes >> uint32_t(first) & ((1u << width) - 1) * kEachByte;
}

// Six-bit bytes less 32, as signed bytes.
FOREDRAFT_INLINE Bits less_32(Bits bytes) { return (bytes + 0x60 * kEachByte) ^ 0x80 * kEachByte; }

// 16 bytes, whose low halves are a group's first 16 codes and whose high halves are the rest.
FOREDRAFT_INLINE void read_nibbles(const SourceLanes& source, Index at, Bits (&codes)[kSteps]) {
  for (Index i = 0; i < 4; i++) {
    const Bits word = source.word(at + 4 * i);
    codes[i] = field(word, 0, 4), codes[i + 4] = field(word, 4, 4);
  }
}

// A word with the fifth bit of each code, then the nibbles.
FOREDRAFT_INLINE void read_five_bits(const SourceLanes& source, Index at, Bits (&codes)[kSteps]) {
  const Bits high = source.word(at);
  read_nibbles(source, at + 4, codes);
  for (uint32_t i = 0; i < kSteps; i++) codes[i] |= ((high >> 4 * i & 15) * 0x00204081 & kEachByte) << 4;
}

// Runs of 32 bytes, each of which holds `width` bits of every code of several groups. They go in from bit `to` up.
template <class F>
FOREDRAFT_INLINE void read_planes(const SourceLanes& source, Index at, int width, uint32_t to, Block<F>& block) {
  const Index sharing = 8 / width;
  for (Index run = 0; run < width; run++)
    for (Index i = 0; i < kSteps; i++) {
      const Bits word = source.word(at + 32 * run + 4 * i);
      for (Index j = 0; j < sharing; j++) {
        Bits& codes = block.codes[run * sharing + j][i];
        codes = (to ? codes : Bits{}) | field(word, j * width, width) << to;
      }
    }
}

// Q4_K's and Q5_K's scale, minimum, and eight subscales and subminimums of six bits.
template <class F>
FOREDRAFT_INLINE void read_six_bit_header(const SourceLanes& source, Block<F>& block) {
  const Bits both = source.word(0), low = source.word(12);
  block.scale = both & 0xffff, block.minimum = both >> 16 ^ 0x8000;
  for (Index i = 0; i < 2; i++) {
    const Bits word = source.word(4 + 4 * i);
    block.subscales[2 * i] = field(word, 0, 6);
    block.subscales[2 * i + 1] = field(low, 4 * i, 4) | field(word, 6, 2) << 4;
  }
}

inline void read(const SourceLanes& source, Block<Q4_0>& block) {
  block.scale = source.f16(0);
  read_nibbles(source, 2, block.codes[0]);
}

inline void read(const SourceLanes& source, Block<Q4_1>& block) {
  block.scale = source.f16(0), block.minimum = source.f16(2);
  read_nibbles(source, 4, block.codes[0]);
}

inline void read(const SourceLanes& source, Block<Q5_0>& block) {
  block.scale = source.f16(0);
  read_five_bits(source, 2, block.codes[0]);
}

inline void read(const SourceLanes& source, Block<Q5_1>& block) {
  block.scale = source.f16(0), block.minimum = source.f16(2);
  read_five_bits(source, 4, block.codes[0]);
}

inline void read(const SourceLanes& source, Block<Q8_0>& block) {
  block.scale = source.f16(0);
  for (Index i = 0; i < kSteps; i++) block.codes[0][i] = source.word(2 + 4 * i) ^ kInt8Offset * kEachByte;
}

inline void read(const SourceLanes& source, Block<Q2K>& block) {
  for (Index i = 0; i < 4; i++) {
    const Bits word = source.word(4 * i);
    block.subscales[i] = field(word, 0, 4), block.subscales[i + 4] = field(word, 4, 4);
  }
  read_planes(source, 16, 2, 0, block);
  block.scale = source.f16(80), block.minimum = source.f16(82) ^ 0x8000;
}

inline void read(const SourceLanes& source, Block<Q3K>& block) {
  read_planes(source, 32, 2, 0, block);
  read_planes(source, 0, 1, 2, block);
  const Bits low[] = {source.word(96), source.word(100)}, high = source.word(104);
  for (Index i = 0; i < 4; i++)
    block.subscales[i] = less_32(field(low[i % 2], i / 2 * 4, 4) | field(high, 2 * i, 2) << 4);
  block.scale = source.f16(108);
}

inline void read(const SourceLanes& source, Block<Q4K>& block) {
  read_six_bit_header(source, block);
  read_planes(source, 16, 4, 0, block);
}

inline void read(const SourceLanes& source, Block<Q5K>& block) {
  read_six_bit_header(source, block);
  read_planes(source, 48, 4, 0, block);
  read_planes(source, 16, 1, 4, block);
}

inline void read(const SourceLanes& source, Block<Q6K>& block) {
  for (Index run = 0; run < 4; run++)
    for (Index i = 0; i < kSteps; i++) {
      const Bits word = source.word(32 * run + 4 * i);
      const Index group = run / 2 * 4 + run % 2;
      block.codes[group][i] = field(word, 0, 4), block.codes[group + 2][i] = field(word, 4, 4);
    }
  read_planes(source, 128, 2, 4, block);
  for (Index i = 0; i < 4; i++) block.subscales[i] = source.word(192 + 4 * i);
  block.scale = source.f16(208);
}

inline void read(const SourceLanes& source, Block<Iq4Nl>& block) {
  block.scale = source.f16(0);
  read_nibbles(source, 2, block.codes[0]);
}

inline void read(const SourceLanes& source, Block<Iq4Xs>& block) {
  const Bits high = source.f16(2), low = source.word(4);
  Bits subscales[2] = {};
  for (uint32_t group = 0; group < 8; group++) {
    subscales[group / 4] |= ((low >> 4 * group & 15) | (high >> 2 * group & 3) << 4) << group % 4 * 8;
    read_nibbles(source, 8 + 16 * group, block.codes[group]);
  }
  block.scale = source.f16(0), block.subscales[0] = less_32(subscales[0]), block.subscales[1] = less_32(subscales[1]);
}

inline void read(const SourceLanes& source, Block<Mxfp4>& block) {
  block.scale = source.gather<uint8_t>(0);
  read_nibbles(source, 1, block.codes[0]);
}

// Not one of GGUF's: an f16 scale, 16 signed subscales, and a byte for each code. Python widens the rare types to it.
inline void read(const SourceLanes& source, Block<Coded>& block) {
  block.scale = source.f16(0);
  for (Index i = 0; i < 4; i++) block.subscales[i] = source.word(2 + 4 * i);
  for (Index i = 0; i < 8 * kSteps; i++) block.codes[i / kSteps][i % kSteps] = source.word(18 + 4 * i);
}

}  // namespace foredraft::FOREDRAFT_ISA
