// Tensors as the kernels see them: any strides, any of three types, read and written as float32 vectors.

#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// A run of tiles, rows, channels or vectors.
struct Span {
  Index start, count;
};

// Part `index` of `parts` that differ by at most one `multiple`.
inline Span part_of(Index length, Index parts, Index index, Index multiple = 1) {
  const Index steps = ceil_div(length, multiple);
  const Index start = steps * index / parts * multiple;
  return {start, std::min(length, steps * (index + 1) / parts * multiple) - start};
}

// Into the second level of the cache. Any address will do: a prefetch never faults.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Calls `function` with `value`, from 1 to MOST, as a constant that templates accept.
template <int MOST, class Function>
INLINE void with_constant(Index value, Function&& function) {
  if (value == MOST) {
    function(std::integral_constant<int, MOST>());
  } else if constexpr (MOST > 1) {
    with_constant<MOST - 1>(value, function);
  }
}

enum class Type : Index { float32, bfloat16, float16 };

constexpr Index size_of(Type type) { return type == Type::float32 ? 4 : 2; }

INLINE Vector from_bfloat16(Halves x) { return Vector(widen(x) << 16); }

// Rounds to the nearest, and ties to even. The carry could turn a NaN into a number.
INLINE Halves to_bfloat16(Vector x) {
  const Words bits = Words(x);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(x == x ? rounded : Words{} + 0x7fc0);
}

INLINE Vector load_vector(const char* address, Type type) {
  if (type == Type::float32) {
    Vector values;
    std::memcpy(&values, address, sizeof values);
    return values;
  }
  Halves halves;
  std::memcpy(&halves, address, sizeof halves);
  return type == Type::bfloat16 ? from_bfloat16(halves) : from_float16(halves);
}

INLINE void store_vector(char* address, Type type, Vector values) {
  if (type == Type::float32) {
    std::memcpy(address, &values, sizeof values);
    return;
  }
  const Halves halves = type == Type::bfloat16 ? to_bfloat16(values) : to_float16(values);
  std::memcpy(address, &halves, sizeof halves);
}

inline void copy_values(char* to, Index to_step, const char* from, Index from_step, Index count, Type type) {
  for (; count > 0; --count, to += to_step, from += from_step) {
    type == Type::float32 ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2);
  }
}

// The tensors of one call. They come apart from its structures, which can then serve many calls.
using Addresses = char* const*;

// A [B, C, T, H, W] tensor, as `View` in library.py.
struct View {
  char* data;  // null if there is no such tensor
  Index slot;  // among the addresses
  Type type;
  Index batch, channels, frames, rows, columns;
  // In bytes. An axis of length 1 has a step of 0, and so broadcasts.
  Index batch_step, channel_step, frame_step, row_step, column_step;

  explicit operator bool() const { return data != nullptr; }

  void locate(Addresses addresses) { data = addresses[slot]; }

  char* voxel(Index clip, Index frame, Index row, Index column) const {
    return data + clip * batch_step + frame * frame_step + row * row_step + column * column_step;
  }

  // The voxel's channels from `channel` on, with zeros past the last.
  INLINE Vector load(const char* voxel, Index channel) const {
    const char* address = voxel + channel * channel_step;
    return is_whole(channel) ? load_vector(address, type) : gather(address, channels - channel);
  }

  INLINE void store(char* voxel, Index channel, Vector values) const {
    char* address = voxel + channel * channel_step;
    is_whole(channel) ? store_vector(address, type, values) : scatter(address, channels - channel, values);
  }

  // For a loop along a row, which reads too many rows at once for the hardware to foresee.
  INLINE void prefetch_row(const char* voxel, Index channel) const {
    prefetch(voxel + channel * channel_step + 2048);
  }

 private:
  INLINE bool is_whole(Index channel) const {
    return __builtin_expect(channel + LANES <= channels && channel_step == size_of(type), true);
  }

  NOINLINE Vector gather(const char* address, Index count) const {
    char packed[sizeof(Vector)] = {};
    copy_values(packed, size_of(type), address, channel_step, std::min<Index>(count, LANES), type);
    return load_vector(packed, type);
  }

  NOINLINE void scatter(char* address, Index count, Vector values) const {
    char packed[sizeof(Vector)];
    store_vector(packed, type, values);
    copy_values(address, channel_step, packed, size_of(type), std::min<Index>(count, LANES), type);
  }
};

// A channels-last float32 view of `data`, with whole vectors in each voxel.
inline View view_of(Vector* data, Index batch, Index vectors, Index frames, Index rows, Index columns) {
  const Index column_step = vectors * sizeof(Vector);
  const Index row_step = columns * column_step;
  const Index frame_step = rows * row_step;
  return View{
      .data = reinterpret_cast<char*>(data),
      .slot = 0,
      .type = Type::float32,
      .batch = batch,
      .channels = vectors * LANES,
      .frames = frames,
      .rows = rows,
      .columns = columns,
      .batch_step = frames * frame_step,
      .channel_step = sizeof(float),
      .frame_step = frame_step,
      .row_step = row_step,
      .column_step = column_step,
  };
}

constexpr int MOST_PRODUCTS = 6;  // along one axis

// `Transform` of transforms.py: a [products, window] matrix for windows of frames that start `step` apart.
struct Transform {
  Index products, window, step;
  float matrix[MOST_PRODUCTS][MOST_PRODUCTS];
};
