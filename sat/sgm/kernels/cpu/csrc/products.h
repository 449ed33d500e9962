// The matrix product at the heart of a convolution: [tiles, input channels] by [input channels, a panel].

#pragma once

#include "views.h"

constexpr int GROUP = 6;  // tiles whose sums are in registers together
constexpr int CACHE_LINE = 64;

// A panel is up to PANEL_VECTORS vectors of output channels.
struct Product {
  const Vector* inputs;   // [groups, input vectors, GROUP], in which each lane is an input channel
  const Vector* weights;  // [channels, the panel's vectors]
  Vector* sums;           // [tiles, the panel's vectors]
  Index tiles, channels;
  Index group_step;  // of the inputs
  Index next_step;   // from these inputs to the next product's, which are fetched meanwhile
  bool continues;    // whether the sums hold those of earlier channels
};

template <int TILES, int VECTORS>
INLINE void multiply_group(const Product& product, const Vector* inputs, Vector* sums) {
  Vector totals[TILES][VECTORS];
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    UNROLL for (int each = 0; each < VECTORS; ++each) {
      totals[tile][each] = product.continues ? sums[tile * VECTORS + each] : Vector{};
    }
  }
  const Vector* weights = product.weights;
  for (Index left = product.channels; left > 0; left -= LANES, inputs += GROUP) {
    const char* next = reinterpret_cast<const char*>(inputs + product.next_step);
    UNROLL for (size_t byte = 0; byte < GROUP * sizeof(Vector); byte += CACHE_LINE) prefetch(next + byte);
    const float* values = reinterpret_cast<const float*>(inputs);
    for (const float* end = values + std::min<Index>(left, LANES); values < end;
         ++values, weights += VECTORS) {
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        UNROLL for (int each = 0; each < VECTORS; ++each) totals[tile][each] +=
            values[tile * LANES] * weights[each];
      }
    }
  }
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    UNROLL for (int each = 0; each < VECTORS; ++each) sums[tile * VECTORS + each] = totals[tile][each];
  }
}

// sums[tile] (+)= Σ inputs[tile, channel] * weights[channel], over the channels in order.
template <int VECTORS>
NOINLINE void multiply_matrices(const Product product) {
  const Vector* inputs = product.inputs;
  Vector* sums = product.sums;
  Index left = product.tiles;
  for (; left >= GROUP; left -= GROUP, inputs += product.group_step, sums += GROUP * VECTORS) {
    multiply_group<GROUP, VECTORS>(product, inputs, sums);
  }
  with_constant<GROUP - 1>(left, [&](auto tiles) { multiply_group<tiles, VECTORS>(product, inputs, sums); });
}
