// The kernels for AVX2: 16 registers of 8 floats.

#include <immintrin.h>

#include <cstdint>

constexpr int LANES = 8;
constexpr int PANEL_VECTORS = 2;  // times 6 tiles: 12 sums in registers

using Vector = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16)));

inline Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Halves narrow(Words x) {
  return Halves(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
inline Vector from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Halves to_float16(Vector x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Vector clamp(Vector x, float low, float high) {
  return _mm256_min_ps(_mm256_max_ps(x, _mm256_set1_ps(low)), _mm256_set1_ps(high));
}
inline float sum_of_lanes(Vector x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}

// Transposes the four 4x4 blocks, and then swaps the two off the diagonal.
inline void transpose(Vector (&rows)[LANES]) {
  Vector blocks[LANES];
#pragma GCC unroll 2
  for (int top = 0; top < LANES; top += 4) {
    const Vector upper_left = _mm256_unpacklo_ps(rows[top], rows[top + 1]);
    const Vector upper_right = _mm256_unpackhi_ps(rows[top], rows[top + 1]);
    const Vector lower_left = _mm256_unpacklo_ps(rows[top + 2], rows[top + 3]);
    const Vector lower_right = _mm256_unpackhi_ps(rows[top + 2], rows[top + 3]);
    blocks[top] = _mm256_shuffle_ps(upper_left, lower_left, 0x44);
    blocks[top + 1] = _mm256_shuffle_ps(upper_left, lower_left, 0xee);
    blocks[top + 2] = _mm256_shuffle_ps(upper_right, lower_right, 0x44);
    blocks[top + 3] = _mm256_shuffle_ps(upper_right, lower_right, 0xee);
  }
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) {
    rows[row] = _mm256_permute2f128_ps(blocks[row], blocks[row + 4], 0x20);
    rows[row + 4] = _mm256_permute2f128_ps(blocks[row], blocks[row + 4], 0x31);
  }
}

#include "kernels.h"
