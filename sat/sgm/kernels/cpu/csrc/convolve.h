// A whole convolution at stride 1: prepare, multiply and finish, round one block of scratch memory.

#pragma once

#include <omp.h>

#include "finish.h"
#include "multiply.h"
#include "prepare.h"

// `Filtering` of transforms.py.
struct TimeFiltering {
  Transform inputs, weights, outputs;
};

// The planes are padded to whole tiles and whole vectors, so the multiplications meet no edges.
template <class F>
class Convolution {
 public:
  Convolution(const View& weight, const TimeFiltering& time, const View& out, int threads)
      : time_(time),
        count_(time.inputs.products),
        batch_(out.batch),
        tiles_(ceil_div(out.frames, time.outputs.step)),
        rows_(ceil_div(out.rows, F::TILE) * F::TILE),
        columns_(ceil_div(out.columns, F::TILE) * F::TILE),
        in_vectors_(ceil_div(weight.channels, LANES)),
        out_vectors_(ceil_div(out.channels, LANES)),
        multiplication_(weight, batch_ * tiles_, rows_ / F::TILE, columns_ / F::TILE, threads),
        threads_(std::min<Index>(threads, multiplication_.tasks())) {}

  // In vectors.
  Index scratch_size() const { return team_size() + threads_ * multiplication_.own_size(); }

  void run(const Source& source, const Target& target, Vector* scratch) const {
    Vector* const outputs = scratch;
    Vector* const shared = scratch + planes_size();
    Vector* const inputs = shared - count_ * input_size();
    const View planes =
        view_of(inputs, count_ * batch_, in_vectors_, tiles_, rows_ + MARGIN, columns_ + MARGIN);
    View products[MOST_PRODUCTS];
    for (Index each = 0; each < count_; ++each) {
      products[each] = view_of(outputs + each * output_size(), batch_, out_vectors_, tiles_, rows_, columns_);
    }
#pragma omp parallel num_threads(threads_)
    {
      Vector* const own = scratch + team_size() + omp_get_thread_num() * multiplication_.own_size();
      prepare(source, time_.inputs, planes);
      for (Index each = 0; each < count_; ++each) {
        const Plane plane = {inputs + each * input_size(), outputs + each * output_size(),
                             time_.weights.matrix[each]};
        multiplication_.run(plane, shared, own);
      }
      finish(products, time_.outputs, target);
    }
  }

 private:
  static constexpr int MARGIN = F::TAPS - 1;

  Index input_size() const { return batch_ * tiles_ * (rows_ + MARGIN) * (columns_ + MARGIN) * in_vectors_; }
  Index output_size() const { return batch_ * tiles_ * rows_ * columns_ * out_vectors_; }

  // The outputs grow from the front over the inputs that have been used, which are still in the cache.
  Index planes_size() const {
    return output_size() + (count_ - 1) * std::max(input_size(), output_size()) + input_size();
  }
  Index team_size() const { return planes_size() + multiplication_.shared_size(); }

  const TimeFiltering time_;
  const Index count_;  // of products in time
  const Index batch_, tiles_, rows_, columns_;
  const Index in_vectors_, out_vectors_;
  const Multiplication<F> multiplication_;
  const int threads_;
};

// Calls `function` with the convolution for this weight and `tile`, if there is one.
template <class Function>
void with_convolution(const View& weight, const TimeFiltering& time, int tile, const View& out, int threads,
                      Function function) {
  const auto offer = [&](auto filtering) {
    using F = decltype(filtering);
    if (tile == F::TILE && weight.rows == F::TAPS && weight.columns == F::TAPS &&
        weight.frames <= MOST_TIME_TAPS) {
      function(Convolution<F>(weight, time, out, threads));
    }
  };
  offer(Filtering<4, 3>());
  offer(Filtering<2, 3>());
  offer(Filtering<5, 2>());
  offer(Filtering<3, 2>());
  offer(Filtering<1, 1>());
}
