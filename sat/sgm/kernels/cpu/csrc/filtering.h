// Winograd's minimal filtering in space, y = Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A, as in transforms.py.
// The compiler works the matrices out, so their zeros and ones cost nothing.

#pragma once

#include <array>

#include "views.h"

template <size_t ROWS, size_t COLUMNS>
using Matrix = std::array<std::array<float, COLUMNS>, ROWS>;

// Point `index` of those beside infinity. Reciprocal pairs near 1 round far less than 0, ±1, ±2.
constexpr double point(int products, int index) {
  constexpr double OF_FOUR[] = {0, 1, -1};
  constexpr double OF_SIX[] = {0, 2. / 3, -2. / 3, 3. / 2, -3. / 2};
  return products == 6 ? OF_SIX[index] : OF_FOUR[index];
}

// The coefficients of the monic polynomial that is zero at every finite point but `index`.
template <int PRODUCTS>
constexpr std::array<double, PRODUCTS> basis(int index) {
  std::array<double, PRODUCTS> terms = {1};
  for (int other = 0; other < PRODUCTS - 1; ++other) {
    for (int power = PRODUCTS - 1; other != index && power >= 0; --power) {
      terms[power] = (power ? terms[power - 1] : 0) - point(PRODUCTS, other) * terms[power];
    }
  }
  return terms;
}

// 1, x, x², ... at a point. At infinity only the highest power is left.
constexpr double power_at(int products, int index, int power, int count) {
  if (index == products - 1) return power == count - 1;
  return power ? point(products, index) * power_at(products, index, power - 1, count) : 1;
}

template <int ROWS, int COLUMNS, class Entry>
constexpr Matrix<ROWS, COLUMNS> tabulate(Entry entry) {
  Matrix<ROWS, COLUMNS> matrix = {};
  for (int row = 0; row < ROWS; ++row) {
    for (int column = 0; column < COLUMNS; ++column) {
      const double value = entry(row, column);
      matrix[row][column] = -1e-12 < value && value < 1e-12 ? 0 : value;
    }
  }
  return matrix;
}

// F(TILE x TILE, TAPS x TAPS).
template <int TILE_, int TAPS_>
struct Filtering {
  static constexpr int TILE = TILE_;
  static constexpr int TAPS = TAPS_;
  static constexpr int SIDE = TILE + TAPS - 1;  // of a tile of inputs
  static constexpr int POINTS = SIDE * SIDE;

  static constexpr auto INPUTS =
      tabulate<SIDE, SIDE>([](int index, int line) { return basis<SIDE>(index)[line]; });
  static constexpr auto WEIGHTS = tabulate<SIDE, TAPS>([](int index, int tap) {
    double divisor = 0;
    for (int power = 0; power < SIDE; ++power) {
      divisor += basis<SIDE>(index)[power] * power_at(SIDE, index, power, SIDE);
    }
    return power_at(SIDE, index, tap, TAPS) / divisor;
  });
  static constexpr auto OUTPUTS =
      tabulate<TILE, SIDE>([](int line, int index) { return power_at(SIDE, index, line, TILE); });
};

template <size_t COUNT>
INLINE Vector dot(const std::array<float, COUNT>& weights, const Vector (&values)[COUNT]) {
  Vector sum = -Vector{};  // adding to -0 is no operation, whereas adding to 0 is one
  UNROLL for (int each = COUNT - 1; each >= 0; --each) {
    if (weights[each] != 0) sum += weights[each] * values[each];
  }
  return sum;
}

// `matrix` x `matrix`ᵀ, where `load(row, column)` gives x and `store(row, column, value)` takes the result.
template <size_t OUT, size_t IN, class Load, class Store>
INLINE void transform_tile(const Matrix<OUT, IN>& matrix, Load load, Store store) {
  Vector halfway[OUT][IN];
  UNROLL for (size_t column = 0; column < IN; ++column) {
    Vector values[IN];
    UNROLL for (size_t row = 0; row < IN; ++row) values[row] = load(row, column);
    UNROLL for (size_t row = 0; row < OUT; ++row) halfway[row][column] = dot(matrix[row], values);
  }
  UNROLL for (size_t row = 0; row < OUT; ++row) {
    UNROLL for (size_t column = 0; column < OUT; ++column)
        store(row, column, dot(matrix[column], halfway[row]));
  }
}
