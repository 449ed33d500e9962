// The mean and variance of each group of channels in each frame, in one pass over memory.

#pragma once

#include <omp.h>

#include <vector>

#include "views.h"

struct Moments {
  double count = 0, mean = 0, squares = 0;  // the last is the sum of squares about the mean

  // Chan's rule.
  void add(const Moments& other) {
    const double difference = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + difference * difference * count * share;
    mean += difference * share;
    count += other.count;
  }
};

// Sums over a strip of pixels for each channel. They are taken about a first estimate of the mean, so that a
// large mean cancels nothing. The second reading finds the strip in the cache.
struct StripSums {
  Vector centre, offsets, squares;
};

template <class Visit>
INLINE void for_each_vector(const View& x, Index clip, Index frame, Span rows, StripSums* sums, Visit visit) {
  for (Index row = rows.start; row < rows.start + rows.count; ++row) {
    for (Index column = 0; column < x.columns; ++column) {
      const char* voxel = x.voxel(clip, frame, row, column);
      for (Index channel = 0; channel < x.channels; channel += LANES)
        visit(sums[channel / LANES], x.load(voxel, channel));
    }
  }
}

void strip_moments(const View x, Index clip, Index frame, Span rows, StripSums* sums, Moments* groups,
                   Index group_size) {
  const Index vectors = ceil_div(x.channels, LANES);
  const float pixels = rows.count * x.columns;
  std::fill_n(sums, vectors, StripSums{});
  for_each_vector(x, clip, frame, rows, sums, [](StripSums& sum, Vector values) { sum.centre += values; });
  for (Index each = 0; each < vectors; ++each) sums[each].centre /= pixels;
  for_each_vector(x, clip, frame, rows, sums, [](StripSums& sum, Vector values) {
    const Vector offset = values - sum.centre;
    sum.offsets += offset;
    sum.squares += offset * offset;
  });
  for (Index channel = 0; channel < x.channels; ++channel) {
    const StripSums& sum = sums[channel / LANES];
    const int lane = channel % LANES;
    const double offset = double(sum.offsets[lane]) / pixels;
    const double squares = std::max(sum.squares[lane] - offset * offset * pixels, 0.);
    groups[channel / group_size].add({pixels, sum.centre[lane] + offset, squares});
  }
}

constexpr Index STRIP_PIXELS = 256;  // at least, in whole rows

// `mean` and `variance` are contiguous [B, T, groups]. Throws `std::bad_alloc`.
void frame_moments(const View& x, Index groups, float* mean, float* variance, int threads) {
  const Index frames = x.batch * x.frames;
  const Index strips = ceil_div(x.rows, ceil_div(STRIP_PIXELS, x.columns));
  const Index vectors = ceil_div(x.channels, LANES);
  std::vector<Moments> parts(frames * strips * groups);
  std::vector<StripSums> sums(threads * vectors);
#pragma omp parallel num_threads(threads)
  {
    StripSums* own = &sums[omp_get_thread_num() * vectors];
#pragma omp for collapse(2) schedule(guided)
    for (Index frame = 0; frame < frames; ++frame) {
      for (Index strip = 0; strip < strips; ++strip) {
        Moments* part = &parts[(frame * strips + strip) * groups];
        strip_moments(x, frame / x.frames, frame % x.frames, part_of(x.rows, strips, strip), own, part,
                      x.channels / groups);
      }
    }
#pragma omp for collapse(2) schedule(guided)
    for (Index frame = 0; frame < frames; ++frame) {
      for (Index group = 0; group < groups; ++group) {
        Moments total;
        for (Index strip = 0; strip < strips; ++strip)
          total.add(parts[(frame * strips + strip) * groups + group]);
        mean[frame * groups + group] = total.mean;
        variance[frame * groups + group] = total.squares / total.count;
      }
    }
  }
}
