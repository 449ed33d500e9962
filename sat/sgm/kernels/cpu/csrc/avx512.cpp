// The kernels for AVX-512: 32 registers of 16 floats.

#include <immintrin.h>

#include <cstdint>

constexpr int LANES = 16;
constexpr int PANEL_VECTORS = 4;  // times 6 tiles: 24 sums in registers

using Vector = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));

inline Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Halves narrow(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
inline Vector from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Halves to_float16(Vector x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Vector clamp(Vector x, float low, float high) {
  return _mm512_min_ps(_mm512_max_ps(x, _mm512_set1_ps(low)), _mm512_set1_ps(high));
}
inline float sum_of_lanes(Vector x) { return _mm512_reduce_add_ps(x); }

// Each round zips the upper half of the rows with the lower half.
inline void transpose(Vector (&rows)[LANES]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Vector zipped[LANES];
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      zipped[2 * row] = _mm512_permutex2var_ps(rows[row], low, rows[row + 8]);
      zipped[2 * row + 1] = _mm512_permutex2var_ps(rows[row], high, rows[row + 8]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < LANES; ++row) rows[row] = zipped[row];
  }
}

#include "kernels.h"
