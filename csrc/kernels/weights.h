// Packing a checkpoint's rows into a matrix, and reading them back.
#pragma once

#include "gguf.h"
#include "quantize.h"

namespace foredraft::FOREDRAFT_ISA {

inline Index panel_bytes(Format format, Index groups) {
  return visit(format, [&](auto f) { return decltype(f)::panel_bytes(groups); });
}

// Some outputs in one half of a panel. Its other lanes read the same rows again, and are not written.
struct HalfPanel {
  Index panel, half, first_lane, end_lane;
  SourceLanes source;
  Ints owned;

  // `rows` starts with `first_output`, and has `count` of them.
  HalfPanel(const SourceView& rows, Index first_output, Index count)
      : panel(first_output / kPanel),
        half(first_output % kPanel / kLanes),
        first_lane(first_output % kLanes),
        end_lane(first_lane + count) {
    for (Index lane = 0; lane < kLanes; lane++) {
      owned[lane] = -(lane >= first_lane && lane < end_lane);
      source.rows[lane] = rows.data + (owned[lane] ? lane - first_lane : 0) * rows.row_bytes;
    }
  }

  FOREDRAFT_INLINE void write(std::byte* to, Bits bits) const { store(to, owned ? bits : load<Bits>(to)); }

  // Into a line of F, or into one that has a `Value` for each output in order.
  template <class Value, class F = F32>
  FOREDRAFT_INLINE void write_line(std::byte* line, Bits bits) const {
    for (Index lane = first_lane; lane < end_lane; lane++)
      store(line + F::place(half * kLanes + lane) * sizeof(Value), Value(bits[lane]));
  }

  // The float weights of `size` inputs from `first` on, times `factor`. Those past the row's `inputs` are zero.
  void read_floats(Format format, Index first, Index size, Index inputs, float factor, Floats* values) const {
    const auto from_f16 = [](Bits bits) FOREDRAFT_LAMBDA {
      const Shorts narrowed = __builtin_convertvector(bits, Shorts);
      return load_f16(&narrowed);
    };
    const Index count = min(size, inputs - first);
    for (Index i = 0; i < count; i += format == Format::kF32 ? 1 : 2) {
      if (format == Format::kF32) {
        values[i] = (Floats)source.word(4 * (first + i)) * factor;
        continue;
      }
      const Bits pair = i + 1 < count ? source.word(2 * (first + i)) : source.f16(2 * (first + i));
      values[i] = (format == Format::kBf16 ? (Floats)(pair << 16) : from_f16(pair)) * factor;
      values[i + 1] = (format == Format::kBf16 ? (Floats)(pair & 0xffff0000u) : from_f16(pair >> 16)) * factor;
    }
    for (Index i = count; i < size; i++) values[i] = Floats{};
  }
};

template <class F>
void pack_floats(const MatrixView& matrix, const HalfPanel& to) {
  using Value = typename F::Value;
  for (Index input = 0; input < matrix.inputs; input += kGroup) {
    std::byte* lines = F::locate(matrix, to.panel, input / kGroup).weights;
    for (Index lane = to.first_lane, count = min(kGroup, matrix.inputs - input); lane < to.end_lane; lane++) {
      std::byte* column = lines + F::place(to.half * kLanes + lane) * sizeof(Value);
      const std::byte* from = to.source.rows[lane] + input * sizeof(Value);
      _Pragma("GCC unroll 8") for (Index i = 0; i < count; i++)
          store(column + i * F::kLineBytes, load<Value>(from + i * sizeof(Value)));
    }
  }
}

inline void pack_fixed(const MatrixView& matrix, Format from, const HalfPanel& to) {
  for (Index group = 0; group < matrix.groups; group++) {
    Floats values[kFixed16Group], peak{}, poison{}, least{};
    to.read_floats(from, group * kFixed16Group, kFixed16Group, matrix.inputs, 1, values);
    for (const Floats& value : values) peak = max(abs(value), peak), poison += value * 0.f;
    const Floats unit = reciprocal_or_zero(peak);
    for (const Floats& value : values) least = multiply_add(value * unit, value * unit, least);
    for (Index lane = 0; lane < kLanes; lane++) least[lane] = __builtin_sqrtf(least[lane]);
    least *= peak / Fixed16::kWeightNorm;
    const Floats power = (Floats)(((Bits)least + 0x007fffffu) & 0x7f800000u) + poison;  // the next power of two
    const Floats scale = power == power ? power : splat(__builtin_nanf("")), inverse = reciprocal_or_zero(scale);

    const GroupPlace at = Fixed16::locate(matrix, to.panel, group);
    to.write_line<uint16_t, Bf16>(at.scales, (Bits)scale >> 16);
    const auto rounded = [&](Index i)
                             FOREDRAFT_LAMBDA { return (Bits)round_within(values[i] * inverse, -32767, 32767); };
    for (Index step = 0; step < Fixed16::kSteps; step++)
      to.write(at.weights + Fixed16::step_offset(at.plane_bytes, step, to.half),
               (rounded(2 * step) & 0xffff) | rounded(2 * step + 1) << 16);
  }
}

template <class F>
constexpr bool kHasQuantizer =
    std::is_same_v<F, Q8_0> || std::is_same_v<F, Q4K> || std::is_same_v<F, Q5K> || std::is_same_v<F, Q6K>;

template <class F>
void pack_blocks(const MatrixView& matrix, const SourceView& source, HalfPanel to) {
  for (Index first = 0; first < matrix.groups; first += F::kBlockGroups) {
    const Index groups = min(F::kBlockGroups, matrix.groups - first);
    Block<F> block;
    if (source.format == matrix.format) {
      to.source.offset = first / F::kBlockGroups * source.block_bytes;
      read(to.source, block);
    } else if constexpr (kHasQuantizer<F>) {
      Floats values[F::kBlockGroups * kGroup];
      to.read_floats(source.format, first * kGroup, groups * kGroup, matrix.inputs, 1 / matrix.unit, values);
      quantize(values, source.importance + first * kGroup, groups, block);
    } else {
      return;
    }

    const GroupPlace at = F::locate(matrix, to.panel, first);
    for (Index group = 0; group < groups; group++) {
      Bits words[F::Codes::kWords];
      F::Codes::pack(block.codes[group], words);
      for (Index word = 0; word < F::Codes::kWords; word++)
        to.write(at.weights + group * F::kPlaneBytes + F::code_offset(at.plane_bytes, word, to.half), words[word]);
    }
    to.write_line<std::conditional_t<F::kSpec.exponent, uint8_t, uint16_t>>(at.scales, block.scale);
    if constexpr (F::kSpec.minimum) to.write_line<uint16_t>(at.scales + F::kScaleBytes, block.minimum);
    if constexpr (F::kSpec.span != 0) {
      Bits words[F::Subscales::kWords];
      F::Subscales::pack(block.subscales, words);
      for (Index word = 0; word < F::Subscales::kWords; word++)
        to.write(at.scales + F::subscale_offset(word, to.half), words[word]);
    }
  }
}

// The source is in the matrix's own format, or in a float format that can be rounded to it.
inline void pack_weights(const MatrixView& matrix, const SourceView& source, Index first, Index count) {
  for (Index done = 0, some = 0; done < count; done += some) {
    some = min(count - done, kLanes - (first + done) % kLanes);
    SourceView rows = source;
    rows.data += done * source.row_bytes;
    const HalfPanel to(rows, first + done, some);
    visit(matrix.format, [&](auto format) {
      using F = decltype(format);
      if constexpr (F::kKind == Kind::kBlocks) {
        pack_blocks<F>(matrix, source, to);
      } else if constexpr (F::kKind == Kind::kFixed) {
        pack_fixed(matrix, source.format, to);
      } else {
        pack_floats<F>(matrix, to);
      }
    });
  }
}

// In the order in which GGUF's own decoders multiply, so that the floats are the same.
template <class F>
void read_group(const MatrixView& matrix, const GroupPlace& at, Index group, Index half, Index lane, float* out) {
  const Bits codebook = F::codebook(matrix);
  for (Index step = 0; step < kSteps; step++) {
    Floats scale = F::scale(at.scales, half) * matrix.unit, minimum{};
    if constexpr (F::kSpec.minimum) minimum = F::minimum(at.scales, half) * matrix.unit;
    if constexpr (F::kSpec.span != 0) {
      const Index span = group % F::kBlockGroups * F::kSpans + step * F::kSpans / kSteps;
      scale *= F::subscale(at.scales, span, half);
      if constexpr (F::kSpec.minimum) minimum *= F::subminimum(at.scales, span, half);
    }
    const uint32_t bytes = F::step(at.weights, at.plane_bytes, step, half, codebook)[lane];
    for (Index i = 0; i < 4; i++)
      out[4 * step + i] = scale[lane] * int8_t((bytes >> 8 * i) - F::kOffset) + minimum[lane];
  }
}

// One output's weights as floats, which lets an embedding table double as the output head.
inline void read_output(const MatrixView& matrix, Index output, float* out) {
  visit(matrix.format, [&](auto format) {
    using F = decltype(format);
    const Index half = output % kPanel / kLanes, lane = output % kLanes;
    for (Index group = 0; group < matrix.groups; group++) {
      const GroupPlace at = F::locate(matrix, output / kPanel, group);
      float values[F::kDepth];
      if constexpr (F::kKind == Kind::kBlocks) {
        read_group<F>(matrix, at, group, half, lane, values);
      } else if constexpr (F::kKind == Kind::kFixed) {
        const float scale = Bf16::widen(at.scales).half[half][lane];
        for (Index i = 0; i < F::kDepth; i++)
          values[i] =
              scale * load<int16_t>(at.weights + F::step_offset(at.plane_bytes, i / 2, half) + 4 * lane + i % 2 * 2);
      } else {
        for (Index i = 0; i < F::kDepth; i++) values[i] = F::widen(at.weights + i * F::kLineBytes).half[half][lane];
      }
      __builtin_memcpy(out + group * F::kDepth, values,
                       min(F::kDepth, matrix.inputs - group * F::kDepth) * sizeof(float));
    }
  });
}

}  // namespace foredraft::FOREDRAFT_ISA
