// Turns a row's bytes into vectors of floats, and floats into 16-bit outputs.
// Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_CODEC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_CODEC_INL_H
#undef SPARCH_KERNELS_CPU_CODEC_INL_H
#else
#define SPARCH_KERNELS_CPU_CODEC_INL_H
#endif

#include <cstring>

#include "hwy/highway.h"
#include "kernels/half.h"
#include "kernels/row_format.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using F32 = hn::ScalableTag<float>;
using I32 = hn::Rebind<int32_t, F32>;
using U32 = hn::Rebind<uint32_t, F32>;
using U16 = hn::Rebind<uint16_t, F32>;
using Floats = hn::Vec<F32>;
inline constexpr size_t kLanes = hn::MaxLanes(F32());

template <typename T>
HWY_INLINE T LoadScalar(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
HWY_INLINE auto LoadLanes(const std::byte* from) {
  return hn::LoadU(hn::Rebind<T, F32>(), reinterpret_cast<const T*>(from));
}

struct ScaleBias {
  float scale;
  float bias;
};

// Highway's fp16 conversions are exact only where the hardware does them.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

HWY_INLINE Floats WidenFp16(hn::Vec<U16> halves) {
  return hn::PromoteTo(F32(), hn::BitCast(hn::Rebind<hwy::float16_t, F32>(), halves));
}

HWY_INLINE hn::Vec<U16> NarrowToFp16(Floats floats) {
  return hn::BitCast(U16(), hn::DemoteTo(hn::Rebind<hwy::float16_t, F32>(), floats));
}

HWY_INLINE ScaleBias LoadScaleBias(const std::byte* row) {
  const hn::FixedTag<float, 4> d;
  const auto bytes = hn::LoadU(hn::FixedTag<uint8_t, 8>(), reinterpret_cast<const uint8_t*>(row));
  const auto both = hn::PromoteTo(d, hn::BitCast(hn::FixedTag<hwy::float16_t, 4>(), bytes));
  return {hn::GetLane(both), hn::GetLane(hn::Broadcast<1>(both))};
}

#else

HWY_INLINE Floats WidenFp16(hn::Vec<U16> halves) {
  const I32 d;
  const auto bits = hn::PromoteTo(d, halves);
  const auto magnitude = hn::And(bits, hn::Set(d, 0x7FFF));
  const auto rebias = hn::IfThenElse(hn::Gt(magnitude, hn::Set(d, 0x7BFF)),
                                     hn::Set(d, (255 - 31) << 23), hn::Set(d, (127 - 15) << 23));
  const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
  const auto subnormal =
      hn::BitCast(d, hn::Mul(hn::ConvertTo(F32(), magnitude), hn::Set(F32(), 0x1p-24F)));
  const auto absolute = hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, 0x400)), subnormal, normal);
  return hn::BitCast(F32(), hn::Or(absolute, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
}

HWY_INLINE hn::Vec<U16> NarrowToFp16(Floats floats) {
  float wide[kLanes];
  uint16_t narrow[kLanes];
  hn::StoreU(floats, F32(), wide);
  for (size_t i = 0; i < kLanes; ++i) narrow[i] = FloatToFp16(wide[i]);
  return hn::LoadU(U16(), narrow);
}

HWY_INLINE ScaleBias LoadScaleBias(const std::byte* row) {
  return {Fp16ToFloat(LoadScalar<uint16_t>(row)), Fp16ToFloat(LoadScalar<uint16_t>(row + 2))};
}

#endif

// Highway's own conversion truncates.
HWY_INLINE hn::Vec<U16> NarrowToBf16(Floats floats) {
  const U32 d;
  const auto bits = hn::BitCast(d, floats);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(d, 0x7FFF))));
  const auto is_number = hn::RebindMask(d, hn::Eq(floats, floats));
  const auto half = hn::IfThenElse(is_number, rounded, hn::Set(d, 0x7FC0));
  return hn::DemoteTo(U16(), hn::BitCast(I32(), half));
}

// Decodes kFormat. Load leaves out what Finish can do once per bag instead of once per row.
template <RowFormat kFormat>
class Codec {
 public:
  static constexpr size_t kVectorBits = kLanes * ElementBits(kFormat);

  // Elements [vector * kLanes, (vector + 1) * kLanes) of `row`, without scale and bias.
  HWY_INLINE static Floats Load(const std::byte* row, size_t vector) {
    const std::byte* from = row + Offset(vector);
    if constexpr (kFormat == RowFormat::kFp32) {
      return LoadLanes<float>(from);
    } else if constexpr (kFormat == RowFormat::kFp16) {
      return WidenFp16(LoadLanes<uint16_t>(from));
    } else if constexpr (kFormat == RowFormat::kBf16) {
      return hn::BitCast(F32(), hn::ShiftLeft<16>(hn::PromoteTo(U32(), LoadLanes<uint16_t>(from))));
    } else if constexpr (kFormat == RowFormat::kFp8) {
      // The same sign, exponent and mantissa make an fp16 of 1/256 the value, subnormals too.
      const auto extended = hn::PromoteTo(hn::Rebind<int16_t, F32>(), LoadLanes<int8_t>(from));
      const auto shifted = hn::ShiftLeft<7>(hn::BitCast(U16(), extended));
      return WidenFp16(hn::And(shifted, hn::Set(U16(), 0xBF80)));
    } else if constexpr (kFormat == RowFormat::kInt8) {
      return hn::ConvertTo(F32(), hn::PromoteTo(I32(), LoadLanes<uint8_t>(from)));
    } else {
      return LowestCodes(ShiftCodes(from, vector));
    }
  }

  // Turns a sum of what Load returned into the sum of the elements.
  HWY_INLINE static Floats Finish(Floats sum) {
    if constexpr (kFormat == RowFormat::kFp8) {
      return hn::Mul(sum, hn::Set(F32(), 256.0F));
    } else if constexpr (kTwoWords) {
      static constexpr int32_t kOrder[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
      return hn::TableLookupLanes(sum, hn::SetTableIndices(F32(), kOrder));
    } else {
      return sum;
    }
  }

  // Where in a row `vector` starts.
  static constexpr size_t Offset(size_t vector) {
    return HeaderBytes(kFormat) +
           (kVectorBits >= 8 ? vector * (kVectorBits / 8) : vector * kVectorBits / 8);
  }

 private:
  static constexpr uint32_t kBits = ElementBits(kFormat);
  static constexpr bool kTwoWords = kBits < 8 && kVectorBits == 64;

  HWY_INLINE static Floats LowestCodes(hn::Vec<U32> words) {
    const auto convert = [](hn::Vec<U32> bits) HWY_ATTR {
      const auto codes = hn::And(bits, hn::Set(U32(), (1U << kBits) - 1));
      return hn::ConvertTo(F32(), hn::BitCast(I32(), codes));
    };
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    // A permutation reads only the low bits of each index, so it masks and converts in one step.
    if constexpr (kLanes >= 1U << kBits) {
      using Indices = decltype(hn::IndicesFromVec(F32(), words));
      return hn::TableLookupLanes(convert(hn::Iota(U32(), 0)), Indices{words.raw});
    }
#endif
    return convert(words);
  }

  // Gives every lane the packed word, shifted so that the lane's own code is lowest.
  HWY_INLINE static hn::Vec<U32> ShiftCodes(const std::byte* from, size_t vector) {
    const U32 d;
    if constexpr (kTwoWords) {
      // Even lanes get the first word and odd lanes the second; Finish restores the order.
      const hn::Repartition<hwy::UnsignedFromSize<kVectorBits / 8>, U32> words;
      const auto shifts = hn::ShiftLeft<2>(hn::ShiftRight<1>(hn::Iota(d, 0)));
      return hn::Shr(hn::BitCast(d, hn::Set(words, LoadScalar<uint64_t>(from))), shifts);
    } else if constexpr (kLanes == 1) {
      return hn::Set(d, LoadScalar<uint32_t>(from) >> (vector * kBits % 8));
    } else {
      const auto shifts = hn::ShiftLeft<kBits / 2>(hn::Iota(d, 0));
      return hn::Shr(hn::Set(d, LoadScalar<uint32_t>(from)), shifts);
    }
  }
};

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
