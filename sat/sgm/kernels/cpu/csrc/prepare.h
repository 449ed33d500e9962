// The step before the multiplications: norm, SiLU, history, borders and a transform along time, in one pass.

#pragma once

#include <cmath>

#include "views.h"

enum class Border : Index { zeros, replicate, reflect };

// What a convolution reads, as `Source` in library.py.
struct Source {
  View x;
  View earlier;  // the frames before x, already normalised
  View scale;    // one voxel for each cell of x
  View shift;
  Index first_frame, first_row, first_column;  // where x lies within its borders
  Border border;
  Index cell_rows, cell_columns;
  Index lead_rows, lead_columns;  // of the first cell, before x begins
  Index unit_length;              // whether each voxel is first scaled to length 1
  Index silu;
  float eps;  // added to a voxel's squared length

  void locate(Addresses addresses) {
    for (View* view : {&x, &earlier, &scale, &shift}) view->locate(addresses);
  }
};

// e^x = 2^n e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r. It is infinite from 88.4 on.
INLINE Vector exponential(Vector x) {
  constexpr float ROUNDER = 12582912 + 127;  // 1.5 * 2^23 leaves the sum's whole part in the lowest bits
  x = clamp(x, -87, 89);
  const Vector biased = x * 1.44269504f + ROUNDER;
  const Vector n = biased - ROUNDER;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact
  Vector series = r * (1.f / 720) + 1.f / 120;
  UNROLL for (float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  return series * Vector(Words(biased) << 23);
}

INLINE Vector silu(Vector x) { return x / (1 + exponential(-x)); }

// The line of x that stands at `line`, or -1 for zeros.
INLINE Index bordered(Index line, Index length, Border border) {
  if (0 <= line && line < length) return line;
  if (border == Border::zeros) return -1;
  if (border == Border::reflect) line = line < 0 ? -line : 2 * (length - 1) - line;
  return std::min(std::max<Index>(line, 0), length - 1);
}

INLINE float inverse_length(const View& x, const char* voxel, float eps) {
  Vector squares = {};
  for (Index channel = 0; channel < x.channels; channel += LANES) {
    const Vector values = x.load(voxel, channel);
    squares += values * values;
  }
  return 1 / std::max(std::sqrt(sum_of_lanes(squares) + eps), 1e-12f);  // this order keeps a NaN
}

// One voxel of a source. With neither `x` nor `earlier`, it is zeros.
struct Sample {
  const char* x = nullptr;
  const char* earlier = nullptr;
  const char* scale = nullptr;
  const char* shift = nullptr;
  float factor = 1;

  Sample() = default;

  // `frame` counts from the start of the borders. `row` and `column` are x's own.
  INLINE Sample(const Source& source, Index clip, Index frame, Index row, Index column) {
    const Index own_frame = frame - source.first_frame;
    if (own_frame < 0 && source.earlier) earlier = source.earlier.voxel(clip, frame, row, column);
    if (own_frame < 0 || own_frame >= source.x.frames) return;
    x = source.x.voxel(clip, own_frame, row, column);
    if (source.unit_length) factor = inverse_length(source.x, x, source.eps);
    if (!source.scale) return;
    const Index cell_row = source.scale.rows > 1 ? (row + source.lead_rows) / source.cell_rows : 0;
    const Index cell_column =
        source.scale.columns > 1 ? (column + source.lead_columns) / source.cell_columns : 0;
    scale = source.scale.voxel(clip, own_frame, cell_row, cell_column);
    if (source.shift) shift = source.shift.voxel(clip, own_frame, cell_row, cell_column);
  }

  INLINE Vector load(const Source& source, Index channel) const {
    if (!x) return earlier ? source.earlier.load(earlier, channel) : Vector{};
    Vector values = source.x.load(x, channel) * factor;
    if (scale) values *= source.scale.load(scale, channel);
    if (shift) values += source.shift.load(shift, channel);
    return source.silu ? silu(values) : values;
  }
};

template <int WINDOW>
void prepare_row(const Source source, const Transform time, const View out, Index clip, Index tile,
                 Index row) {
  const Index x_row = bordered(row - source.first_row, source.x.rows, source.border);
  const Index product_step = source.x.batch * out.batch_step;
  for (Index column = 0; column < out.columns; ++column) {
    const Index x_column = bordered(column - source.first_column, source.x.columns, source.border);
    Sample window[WINDOW];
    if (x_row >= 0 && x_column >= 0) {
      for (int frame = 0; frame < WINDOW; ++frame) {
        window[frame] = Sample(source, clip, tile * time.step + frame, x_row, x_column);
      }
    }
    char* target = out.voxel(clip, tile, row, column);
    for (Index channel = 0; channel < out.channels; channel += LANES) {
      Vector values[WINDOW];
      UNROLL for (int frame = 0; frame < WINDOW; ++frame) values[frame] = window[frame].load(source, channel);
      for (Index product = 0; product < time.products; ++product) {
        Vector sum = values[0] * time.matrix[product][0];
        UNROLL for (int frame = 1; frame < WINDOW; ++frame) sum +=
            values[frame] * time.matrix[product][frame];
        out.store(target + product * product_step, channel, sum);
      }
    }
  }
}

// `out` is [products * B, C, tiles, H, W]. All threads of a team call this.
void prepare(const Source& source, const Transform& time, const View& out) {
#pragma omp for collapse(3) schedule(guided)
  for (Index clip = 0; clip < source.x.batch; ++clip) {
    for (Index row = 0; row < out.rows; ++row) {
      for (Index tile = 0; tile < out.frames;
           ++tile) {  // innermost, so that overlapping tiles meet in the cache
        with_constant<MOST_PRODUCTS>(
            time.window, [&](auto window) { prepare_row<window>(source, time, out, clip, tile, row); });
      }
    }
  }
}
