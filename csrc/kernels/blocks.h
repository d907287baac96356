// The block formats: integer codes, times a scale, less a minimum. Each holds one of GGUF's types exactly.
//
// A group is kGroup inputs of one panel. It has eight steps, and a step has a vector for each half of the panel, whose
// lanes hold four consecutive inputs' codes, a byte each. A block is one or eight groups that share a header.
#pragma once

#include "formats.h"

namespace foredraft::FOREDRAFT_ISA {

constexpr Index kSteps = kGroup / 4;
constexpr Index kWordBytes = 2 * kVectorBytes;  // 32 bits for each output of a panel
constexpr uint32_t kEachByte = 0x01010101;

// Packs `Count` vectors of `Width`-bit bytes into as few words as hold them. The first take a word's low bits each, and
// the rest fill the high bits in order, so most cost one mask to read.
template <int Width, Index Count>
struct BitPacking {
  static constexpr Index kWords = Count * Width / 8;

  struct Piece {
    int word = 0;
    uint32_t shift = 0, mask = 0;  // the value has (word >> shift) & mask
  };
  struct Pieces {
    Piece of[Count][3];
  };
  static constexpr Pieces kPieces = [] {
    Pieces pieces;
    for (int index = 0, word = 0, bit = Width; index < Count; index++) {
      if (index < kWords) pieces.of[index][0] = {index, 0, ((1u << Width) - 1) * kEachByte};
      for (int done = 0, piece = 0; index >= kWords && done < Width; piece++) {
        const int taken = Width - done < 8 - bit ? Width - done : 8 - bit;
        pieces.of[index][piece] = {word, uint32_t(bit - done), (((1u << taken) - 1) << done) * kEachByte};
        done += taken, bit += taken;
        if (bit == 8) word++, bit = Width;
      }
    }
    return pieces;
  }();

  template <class ReadWord>
  static FOREDRAFT_INLINE Bits unpack(Index index, ReadWord read_word) {
    Bits value{};
    FOREDRAFT_UNROLL
    for (const Piece& piece : kPieces.of[index])
      if (piece.mask) value |= read_word(piece.word) >> piece.shift & piece.mask;
    return value;
  }

  static FOREDRAFT_INLINE void pack(const Bits (&values)[Count], Bits (&words)[kWords]) {
    for (Bits& word : words) word = Bits{};
    FOREDRAFT_UNROLL
    for (Index index = 0; index < Count; index++) {
      FOREDRAFT_UNROLL
      for (const Piece& piece : kPieces.of[index]) words[piece.word] |= (values[index] & piece.mask) << piece.shift;
    }
  }
};

// Byte `index` of each lane.
FOREDRAFT_INLINE Ints signed_byte(Bits bytes, Index index) { return (Ints)(bytes << uint32_t(24 - 8 * index)) >> 24; }
FOREDRAFT_INLINE Ints unsigned_byte(Bits bytes, Index index) { return (Ints)(bytes >> uint32_t(8 * index) & 0xff); }

// A weight is its block's scale times its subscale times its code's value, less its block's minimum times its
// subminimum. A block of one group has no subscale or subminimum.
struct BlockSpec {
  int bits;
  int zero = 0;           // a code's value is the code less this,
  int codebook_peak = 0;  // or else is looked up in the matrix's codebook, which has nothing larger than this
  Index span = 0;         // the inputs that share a subscale, if there are subscales
  int subscale_bits = 8;  // signed if 8
  bool minimum = false;
  bool exponent = false;  // whether the scale is a byte's power of two, rather than an f16
};

template <BlockSpec Spec>
struct BlockFormat {
  static constexpr Kind kKind = Kind::kBlocks;
  static constexpr BlockSpec kSpec = Spec;
  static constexpr int kMaxRows = kIntRows;
  static constexpr Index kDepth = kGroup, kBlockGroups = Spec.span ? 8 : 1;
  static constexpr Index kSpans = Spec.span ? kGroup / Spec.span : 1;  // in a group

  // The products take unsigned weights, except on Arm. The offset that makes them so is cancelled once for each run.
  static constexpr int kPeak = Spec.codebook_peak ? Spec.codebook_peak : Spec.zero ? Spec.zero : (1 << Spec.bits) - 1;
  static constexpr bool kFullBytes = kPeak > 63;
  static constexpr int kOffset = kFullBytes ? kInt8Offset : Spec.codebook_peak + Spec.zero;

  // Where byte products are summed in 16 bits, full bytes would overflow at once, so they take 16-bit inputs instead.
  // Other codes are summed in runs that are short enough.
  static constexpr bool kWideInputs = kFullBytes && kNarrowByteSums, kNarrowSums = !kFullBytes && kNarrowByteSums;
  static constexpr Index kRuns = kNarrowSums && kGroup / 2 * kPeak * 127 > INT16_MAX ? 2 : kSpans;
  static_assert(!kNarrowSums || kGroup / 2 / kRuns * kPeak * 127 <= INT16_MAX);

  // One group of one input row.
  struct Input {
    std::conditional_t<kWideInputs, int16_t, int8_t> values[kGroup];
    float scale;
    int32_t corrections[kRuns];
    float sums[kSpans];  // which the minimums multiply
  };

  using Codes = BitPacking<Spec.bits, kSteps>;
  // Four to a lane: the subscales, then any subminimums.
  static constexpr Index kSubscaleVectors = kBlockGroups * kSpans / 4;
  static constexpr Index kHeaderVectors = Spec.span ? kSubscaleVectors * (1 + Spec.minimum) : 1;
  using Subscales = BitPacking<Spec.subscale_bits, kHeaderVectors>;

  static constexpr Index kScaleBytes = kPanel * (Spec.exponent ? 1 : 2),
                         kSubscalesAt = kScaleBytes * (1 + Spec.minimum);
  static constexpr Index kHeaderBytes = kSubscalesAt + (Spec.span ? Subscales::kWords * kWordBytes : 0);
  static constexpr Index kPlanes = kStreaming.planes == 1 ? 1
                                   : Spec.bits % 4 == 0   ? 4
                                   : Spec.bits % 3 == 0   ? 3
                                                          : Spec.bits;
  static constexpr Index kPlaneBytes = Spec.bits / kPlanes * kWordBytes;
  static constexpr Index kGroupBytes = kPlanes * kPlaneBytes + kHeaderBytes / kBlockGroups;

  // The last block of a panel may have fewer groups than the others.
  static constexpr Index blocks(Index groups) { return (groups + kBlockGroups - 1) / kBlockGroups; }
  static constexpr Index panel_bytes(Index groups) {
    return groups * kPlanes * kPlaneBytes + blocks(groups) * kHeaderBytes;
  }
  static FOREDRAFT_INLINE GroupPlace locate(const MatrixView& matrix, Index panel, Index group) {
    const Index plane_bytes = (matrix.outputs + kPanel - 1) / kPanel * matrix.groups * kPlaneBytes;
    const Index block = panel * blocks(matrix.groups) + group / kBlockGroups;
    return {matrix.data + (panel * matrix.groups + group) * kPlaneBytes,
            matrix.data + kPlanes * plane_bytes + block * kHeaderBytes, plane_bytes};
  }
  static FOREDRAFT_INLINE Index code_offset(Index plane_bytes, Index word, Index half) {
    return word % kPlanes * plane_bytes + word / kPlanes * kWordBytes + half * kVectorBytes;
  }
  static FOREDRAFT_INLINE Index subscale_offset(Index word, Index half) {
    return kSubscalesAt + word * kWordBytes + half * kVectorBytes;
  }

  // The matrix's codebook plus kOffset, in every 16 bytes.
  static FOREDRAFT_INLINE Bits codebook(const MatrixView& matrix) {
    uint8_t bytes[kVectorBytes];
    for (Index i = 0; i < kVectorBytes; i++) bytes[i] = uint8_t(matrix.codebook[i % 16] + kOffset);
    return load<Bits>(bytes);
  }
  // The values of one step's codes, plus kOffset.
  static FOREDRAFT_INLINE Bits step(const std::byte* codes, Index plane_bytes, Index index, Index half, Bits codebook) {
    const Bits bytes =
        Codes::unpack(index, [&](Index word) { return load<Bits>(codes + code_offset(plane_bytes, word, half)); });
    if constexpr (Spec.codebook_peak) return look_up(codebook, bytes);
    return bytes;
  }

  static FOREDRAFT_INLINE Floats scale(const std::byte* header, Index half) {
    if constexpr (!Spec.exponent) return load_f16(header + half * kScaleBytes / 2);
    return (Floats)max(load_u8(header + half * kLanes) << 23, splat(0x00400000));  // an exponent of 0 is 2^-127
  }
  // Negated, as it is added.
  static FOREDRAFT_INLINE Floats minimum(const std::byte* header, Index half) {
    return load_f16(header + kScaleBytes + half * kScaleBytes / 2);
  }
  static FOREDRAFT_INLINE Bits subscales(const std::byte* header, Index index, Index half) {
    return Subscales::unpack(index, [&](Index word) { return load<Bits>(header + subscale_offset(word, half)); });
  }
  static FOREDRAFT_INLINE Floats subscale(const std::byte* header, Index span, Index half) {
    return to_floats(signed_byte(subscales(header, span / 4, half), span % 4));
  }
  static FOREDRAFT_INLINE Floats subminimum(const std::byte* header, Index span, Index half) {
    return to_floats(unsigned_byte(subscales(header, kSubscaleVectors + span / 4, half), span % 4));
  }
};

using Q4_0 = BlockFormat<BlockSpec{.bits = 4, .zero = 8}>;
using Q4_1 = BlockFormat<BlockSpec{.bits = 4, .minimum = true}>;
using Q5_0 = BlockFormat<BlockSpec{.bits = 5, .zero = 16}>;
using Q5_1 = BlockFormat<BlockSpec{.bits = 5, .minimum = true}>;
using Q8_0 = BlockFormat<BlockSpec{.bits = 8, .zero = 128}>;
using Q2K = BlockFormat<BlockSpec{.bits = 2, .span = 16, .subscale_bits = 4, .minimum = true}>;
using Q3K = BlockFormat<BlockSpec{.bits = 3, .zero = 4, .span = 16}>;
using Q4K = BlockFormat<BlockSpec{.bits = 4, .span = 32, .subscale_bits = 6, .minimum = true}>;
using Q5K = BlockFormat<BlockSpec{.bits = 5, .span = 32, .subscale_bits = 6, .minimum = true}>;
using Q6K = BlockFormat<BlockSpec{.bits = 6, .zero = 32, .span = 16}>;
using Iq4Nl = BlockFormat<BlockSpec{.bits = 4, .codebook_peak = 128}>;
using Iq4Xs = BlockFormat<BlockSpec{.bits = 4, .codebook_peak = 128, .span = 32}>;
using Mxfp4 = BlockFormat<BlockSpec{.bits = 4, .codebook_peak = 12, .exponent = true}>;
using Coded = BlockFormat<BlockSpec{.bits = 4, .codebook_peak = 128, .span = 16}>;

// One block of half a panel, unpacked, on its way into a matrix.
template <class F>
struct Block {
  Bits codes[F::kBlockGroups][kSteps];
  Bits subscales[F::kHeaderVectors];
  Bits scale, minimum;  // as they are stored
};

template <class Visitor>
FOREDRAFT_INLINE auto visit(Format format, Visitor visitor) {
  // clang-format off
  switch (format) {
    case Format::kF32: return visitor(F32{});
    case Format::kBf16: return visitor(Bf16{});
    case Format::kF16: return visitor(F16{});
    case Format::kFixed16: return visitor(Fixed16{});
    case Format::kQ4_0: return visitor(Q4_0{});
    case Format::kQ4_1: return visitor(Q4_1{});
    case Format::kQ5_0: return visitor(Q5_0{});
    case Format::kQ5_1: return visitor(Q5_1{});
    case Format::kQ8_0: return visitor(Q8_0{});
    case Format::kQ2K: return visitor(Q2K{});
    case Format::kQ3K: return visitor(Q3K{});
    case Format::kQ4K: return visitor(Q4K{});
    case Format::kQ5K: return visitor(Q5K{});
    case Format::kQ6K: return visitor(Q6K{});
    case Format::kIq4Nl: return visitor(Iq4Nl{});
    case Format::kIq4Xs: return visitor(Iq4Xs{});
    case Format::kMxfp4: return visitor(Mxfp4{});
    default: return visitor(Coded{});
  }
  // clang-format on
}

}  // namespace foredraft::FOREDRAFT_ISA
