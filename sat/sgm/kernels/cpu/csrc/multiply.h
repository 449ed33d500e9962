// The multiplications: a 2-D convolution for each product in time, as a matrix product for each point of a
// tile.
//
// A transformed weight is 4 to 8 times the size of the parameter. Reading it from memory would take longer
// than making it, so it is made in the cache as it is needed, and nothing is kept that could go stale. Every
// sum runs over the input channels in order, so neither the blocks nor the threads change a result.

#pragma once

#include "filtering.h"
#include "products.h"
#include "views.h"

constexpr int MOST_TIME_TAPS = 3;

// Blocks that suit a second-level cache of 512 KiB to 2 MiB. The first two count tiles times their points.
constexpr Index BLOCK_BY_TILES = 24 * 36;
constexpr Index BLOCK_BY_PANELS = 96 * 36;
constexpr Index BLOCK_CHANNELS = 64;

// A matrix for each point of a tile.
struct Matrices {
  Vector* data;
  Index step;

  // An odd step spreads a tile's points over the sets of the cache.
  static Index step_for(Index vectors) { return vectors | 1; }

  Vector* operator[](Index point) const { return data + point * step; }
  Matrices operator+(Index vectors) const { return {data + vectors, step}; }
};

// One product in time.
struct Plane {
  const Vector* inputs;  // [frames, rows, columns, input vectors]
  Vector* outputs;       // [frames, rows, columns, output vectors]
  const float* taps;     // how much of each of the weight's taps in time it takes
};

// Some `values` of each of LANES filters from `filter` on, transposed so that each lane holds a filter.
// `turned` is written in whole blocks of LANES.
inline void turn_filters(const View& weight, Index filter, Span values, Vector* turned) {
  View flat = weight;
  flat.channels = values.start + values.count;
  flat.channel_step = size_of(flat.type);
  const Index filters = std::min<Index>(LANES, flat.batch - filter);
  const Index ahead = values.count * flat.channel_step;  // the next channels' values
  const char* first = flat.voxel(filter, 0, 0, 0);
  for (Index value = values.start; value < flat.channels; value += LANES, turned += LANES) {
    Vector rows[LANES];
    if (filters == LANES && value + LANES <= flat.channels) {
      const char* address = first + value * flat.channel_step;
      UNROLL for (int lane = 0; lane < LANES; ++lane, address += flat.batch_step) {
        prefetch(address + ahead);
        rows[lane] = load_vector(address, flat.type);
      }
    } else {
      UNROLL for (int lane = 0; lane < LANES; ++lane) {
        rows[lane] = lane < filters ? flat.load(first + lane * flat.batch_step, value) : Vector{};
      }
    }
    transpose(rows);
    UNROLL for (int lane = 0; lane < LANES; ++lane) turned[lane] = rows[lane];
  }
}

// Either the transformed weight or the transformed tiles must exist whole, and the team shares the smaller.
template <class F>
class Multiplication {
 public:
  // `weight` is contiguous. The planes hold `frames` frames of `tile_rows` by `tile_columns` whole tiles.
  Multiplication(const View& weight, Index frames, Index tile_rows, Index tile_columns, int threads)
      : weight_(weight),
        tile_rows_(tile_rows),
        tile_columns_(tile_columns),
        tiles_(frames * tile_rows * tile_columns),
        in_vectors_(ceil_div(weight.channels, LANES)),
        out_vectors_(ceil_div(weight.batch, LANES)),
        panels_(ceil_div(out_vectors_, PANEL_VECTORS)),
        by_tiles_(weight.channels * out_vectors_ <= tiles_ * in_vectors_) {
    const Index groups = ceil_div(tiles_, GROUP);
    const Index for_cache = ceil_div(tiles_ * F::POINTS, by_tiles_ ? BLOCK_BY_TILES : BLOCK_BY_PANELS);
    const Index for_threads = by_tiles_ ? threads : ceil_div(threads, panels_);
    blocks_ = std::min(groups, std::max(for_cache, for_threads));
    const Index block_tiles = GROUP * ceil_div(groups, blocks_);
    input_step_ = Matrices::step_for((by_tiles_ ? block_tiles : GROUP * groups) * in_vectors_);
    const Index panel_vectors = ceil_div(out_vectors_, panels_);
    const Index block_weights = std::min(BLOCK_CHANNELS, weight.channels) * panel_vectors;
    weight_step_ = Matrices::step_for(by_tiles_ ? weight.channels * out_vectors_ : block_weights);
    sum_step_ = Matrices::step_for(block_tiles * panel_vectors);
  }

  // The vectors of scratch that the team needs, and that each of its threads needs.
  Index shared_size() const { return F::POINTS * (by_tiles_ ? weight_step_ : input_step_); }
  Index own_size() const { return F::POINTS * (sum_step_ + (by_tiles_ ? input_step_ : weight_step_)); }

  // How many threads have anything to do.
  Index tasks() const { return by_tiles_ ? blocks_ : blocks_ * panels_; }

  // All threads of a team call this.
  void run(const Plane& plane, Vector* shared, Vector* own) const {
    const Matrices sums = {own, sum_step_};
    if (by_tiles_) {
      run_by_tiles(plane, {sums[F::POINTS], input_step_}, {shared, weight_step_}, sums);
    } else {
      run_by_panels(plane, {shared, input_step_}, {sums[F::POINTS], weight_step_}, sums);
    }
  }

 private:
  // The team transforms the weight, and then each thread takes blocks of tiles through all of it.
  void run_by_tiles(const Plane& plane, Matrices inputs, Matrices weights, Matrices sums) const {
    const Index channels = weight_.channels;
#pragma omp for collapse(2) schedule(guided)
    for (Index index = 0; index < panels_; ++index) {
      for (Index channel = 0; channel < channels; channel += LANES) {
        const Span panel = part_of(out_vectors_, panels_, index);
        const Span some = {channel, std::min<Index>(LANES, channels - channel)};
        transform_weights(plane, panel, some, weights + (panel.start * channels + channel * panel.count));
      }
    }
#pragma omp for schedule(dynamic)
    for (Index block = 0; block < blocks_; ++block) {
      const Span tiles = part_of(tiles_, blocks_, block, GROUP);
      transform_inputs(plane, tiles, inputs);
      for (Index index = 0; index < panels_; ++index) {
        const Span panel = part_of(out_vectors_, panels_, index);
        multiply(inputs, weights + panel.start * channels, sums, tiles, panel, {0, channels});
        transform_outputs(plane, tiles, panel, sums);
      }
    }
  }

  // The team transforms the tiles, and then each thread takes panels of output channels.
  void run_by_panels(const Plane& plane, Matrices inputs, Matrices weights, Matrices sums) const {
#pragma omp for schedule(guided)
    for (Index tile = 0; tile < tiles_; tile += GROUP) {
      transform_inputs(plane, {tile, std::min<Index>(GROUP, tiles_ - tile)}, inputs + tile * in_vectors_);
    }
#pragma omp for collapse(2) schedule(dynamic)
    for (Index block = 0; block < blocks_; ++block) {
      for (Index index = 0; index < panels_; ++index) {
        const Span tiles = part_of(tiles_, blocks_, block, GROUP);
        const Span panel = part_of(out_vectors_, panels_, index);
        for (Index channel = 0; channel < weight_.channels; channel += BLOCK_CHANNELS) {
          const Span channels = {channel, std::min(BLOCK_CHANNELS, weight_.channels - channel)};
          const Index skipped = tiles.start * in_vectors_ + channel / LANES * GROUP;
          transform_weights(plane, panel, channels, weights);
          multiply(inputs + skipped, weights, sums, tiles, panel, channels);
        }
        transform_outputs(plane, tiles, panel, sums);
      }
    }
  }

  void multiply(Matrices inputs, Matrices weights, Matrices sums, Span tiles, Span panel,
                Span channels) const {
    for (int point = 0; point < F::POINTS; ++point) {
      const Product product = {
          .inputs = inputs[point],
          .weights = weights[point],
          .sums = sums[point],
          .tiles = tiles.count,
          .channels = channels.count,
          .group_step = GROUP * in_vectors_,
          .next_step = inputs.step,
          .continues = channels.start > 0,
      };
      with_constant<PANEL_VECTORS>(panel.count, [&](auto vectors) { multiply_matrices<vectors>(product); });
    }
  }

  // The first voxel of a tile, in frames that have `margin` rows and columns beside their tiles.
  Index corner_of(Index tile, Index margin) const {
    const Index line = tile / tile_columns_;
    const Index row = line * F::TILE + line / tile_rows_ * margin;
    return row * (tile_columns_ * F::TILE + margin) + tile % tile_columns_ * F::TILE;
  }

  // Bᵀ x B, as [points, groups, input vectors, GROUP].
  NOINLINE void transform_inputs(const Plane& plane, Span tiles, Matrices inputs) const {
    const Index vectors = in_vectors_;
    const Index row_step = (tile_columns_ * F::TILE + F::TAPS - 1) * vectors;
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Vector* from = plane.inputs + corner_of(tiles.start + tile, F::TAPS - 1) * vectors;
      Matrices to = inputs + (tile / GROUP * GROUP * vectors + tile % GROUP);
      const auto load = [&](int row, int column) {
        const Vector* address = from + row * row_step + column * vectors;
        if (column >= F::TAPS - 1) prefetch(address + F::TILE * vectors);  // what the next tile adds
        return *address;
      };
      const auto store = [&](int row, int column, Vector value) { *to[row * F::SIDE + column] = value; };
      for (Index each = 0; each < vectors; ++each, ++from, to = to + GROUP)
        transform_tile(F::INPUTS, load, store);
    }
  }

  // Aᵀ m A, from [points, tiles, the panel's vectors].
  NOINLINE void transform_outputs(const Plane& plane, Span tiles, Span panel, Matrices sums) const {
    const Index vectors = out_vectors_;
    const Index row_step = tile_columns_ * F::TILE * vectors;
    for (Index tile = 0; tile < tiles.count; ++tile) {
      Vector* to = plane.outputs + corner_of(tiles.start + tile, 0) * vectors + panel.start;
      const auto load = [&](int row, int column) { return *sums[row * F::SIDE + column]; };
      const auto store = [&](int row, int column, Vector value) {
        to[row * row_step + column * vectors] = value;
      };
      for (Index each = 0; each < panel.count; ++each, ++to, sums = sums + 1)
        transform_tile(F::OUTPUTS, load, store);
    }
  }

  // G w Gᵀ of the plane's sum of the taps in time, as [points, channels, the panel's vectors].
  NOINLINE void transform_weights(const Plane& plane, Span panel, Span channels, Matrices weights) const {
    constexpr int AREA = F::TAPS * F::TAPS;
    const Index volume = weight_.frames * AREA;
    Vector turned[LANES * MOST_TIME_TAPS * AREA];  // [channels, time, rows, columns]
    for (Index each = 0; each < panel.count; ++each) {
      for (Index first = 0; first < channels.count; first += LANES) {
        const Index count = std::min<Index>(LANES, channels.count - first);
        const Span values = {(channels.start + first) * volume, count * volume};
        turn_filters(weight_, (panel.start + each) * LANES, values, turned);
        for (Index channel = 0; channel < count; ++channel) {
          const Vector* from = turned + channel * volume;
          Vector taps[AREA];
          UNROLL for (int tap = 0; tap < AREA; ++tap) taps[tap] = from[tap] * plane.taps[0];
          for (Index time = 1; time < weight_.frames; ++time) {
            UNROLL for (int tap = 0; tap < AREA; ++tap) taps[tap] +=
                from[time * AREA + tap] * plane.taps[time];
          }
          const Matrices to = weights + ((first + channel) * panel.count + each);
          const auto load = [&](int row, int column) { return taps[row * F::TAPS + column]; };
          const auto store = [&](int row, int column, Vector value) { *to[row * F::SIDE + column] = value; };
          transform_tile(F::WEIGHTS, load, store);
        }
      }
    }
  }

  const View weight_;  // [out, in, time, rows, columns]
  const Index tile_rows_, tile_columns_, tiles_;
  const Index in_vectors_, out_vectors_;
  const Index panels_;  // of output channels
  const bool by_tiles_;
  Index blocks_;  // of tiles
  Index input_step_, weight_step_, sum_step_;
};
