// `fold_enlargement` of refine.py: the four 2x2 kernels that a 3x3 one amounts to on an enlarged picture.

#pragma once

#include "views.h"

// Along one axis, phase 0 has the taps (w0 + w1, w2) and phase 1 has (w0, w1 + w2).
INLINE float folded_tap(const float* taps, int phase, int tap) {
  return phase == tap ? taps[2 * tap] + taps[1] : taps[2 * tap];
}

INLINE void fold_kernel(const float* taps, int row_phase, int column_phase, float* folded) {
  UNROLL for (int column = 0; column < 2; ++column) {
    float lines[3];
    UNROLL for (int row = 0; row < 3; ++row) lines[row] = folded_tap(taps + 3 * row, column_phase, column);
    UNROLL for (int row = 0; row < 2; ++row) folded[2 * row + column] = folded_tap(lines, row_phase, row);
  }
}

// `weight` is [1, kernels * 9, 1, 1, 1] and `out` is [phases, kernels * 4, 1, 1, 1].
// All threads of a team call this.
void fold_enlargement(const View weight, const View out) {
#pragma omp for schedule(guided)
  for (Index first = 0; first < weight.channels / 9; first += LANES) {
    Vector taps[9];
    for (int each = 0; each < 9; ++each) taps[each] = weight.load(weight.data, 9 * first + each * LANES);
    UNROLL for (int phase = 0; phase < 4; ++phase) {
      Vector folded[4];
      for (int kernel = 0; kernel < LANES; ++kernel) {
        fold_kernel(reinterpret_cast<float*>(taps) + 9 * kernel, phase / 2, phase % 2,
                    reinterpret_cast<float*>(folded) + 4 * kernel);
      }
      for (int each = 0; each < 4; ++each)
        out.store(out.voxel(phase, 0, 0, 0), 4 * first + each * LANES, folded[each]);
    }
  }
}
