// The step after the multiplications: products back to frames, plus bias and residual, in one pass.

#pragma once

#include "views.h"

// Where a convolution's result goes, as `Target` in library.py. The residual may be `out` itself.
struct Target {
  View bias;
  View residual;
  View out;

  void locate(Addresses addresses) {
    for (View* view : {&bias, &residual, &out}) view->locate(addresses);
  }
};

template <int PRODUCTS>
void finish_row(const View* products, const Transform time, const Target target, Index clip, Index tile,
                Index row) {
  const auto& [bias, residual, out] = target;
  const Index first = tile * time.step;
  const Index frames = std::min(time.step, out.frames - first);
  for (Index column = 0; column < out.columns; ++column) {
    const char* sources[PRODUCTS];
    UNROLL for (int each = 0; each < PRODUCTS; ++each) sources[each] =
        products[each].voxel(clip, tile, row, column);
    const char* added = residual ? residual.voxel(clip, first, row, column) : nullptr;
    char* result = out.voxel(clip, first, row, column);
    for (Index channel = 0; channel < out.channels; channel += LANES) {
      Vector values[PRODUCTS];
      UNROLL for (int each = 0; each < PRODUCTS; ++each) {
        products[each].prefetch_row(sources[each], channel);
        values[each] = products[each].load(sources[each], channel);
      }
      const Vector offset = bias ? bias.load(bias.data, channel) : Vector{};
      for (Index frame = 0; frame < frames; ++frame) {
        Vector sum = offset;
        UNROLL for (int each = 0; each < PRODUCTS; ++each) sum += values[each] * time.matrix[each][frame];
        if (added) sum += residual.load(added + frame * residual.frame_step, channel);
        out.prefetch_row(result + frame * out.frame_step, channel);
        out.store(result + frame * out.frame_step, channel, sum);
      }
    }
  }
}

// Each of `products` is [B, C, tiles, H, W], or larger. All threads of a team call this.
void finish(const View* products, const Transform& time, const Target& target) {
  const Index tiles = ceil_div(target.out.frames, time.step);
#pragma omp for collapse(3) schedule(guided)
  for (Index clip = 0; clip < target.out.batch; ++clip) {
    for (Index row = 0; row < target.out.rows; ++row) {
      for (Index tile = 0; tile < tiles; ++tile) {
        with_constant<MOST_PRODUCTS>(
            time.products, [&](auto count) { finish_row<count>(products, time, target, clip, tile, row); });
      }
    }
  }
}
