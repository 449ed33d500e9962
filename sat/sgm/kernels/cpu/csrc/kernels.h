// What library.py calls. The file that includes this has defined the vectors of its instruction set.
// Nothing here depends on Python or PyTorch, so a build outlives their upgrades.

#pragma once

#include <new>

#include "convolve.h"
#include "fold.h"
#include "interleave.h"
#include "moments.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

enum class Status : int { done, out_of_memory, unsupported };

template <class Structure>
Structure located(Structure structure, Addresses addresses) {
  structure.locate(addresses);
  return structure;
}

// Raise this with any change to a function or structure that library.py knows. An editable install keeps its
// old build when the source is updated.
EXPORT int halo_interface() { return 1; }

EXPORT Status halo_prepare(Addresses addresses, int threads, const Source& source, const Transform& time,
                           const View& out) {
#pragma omp parallel num_threads(threads)
  prepare(located(source, addresses), time, located(out, addresses));
  return Status::done;
}

EXPORT Status halo_finish(Addresses addresses, int threads, const View* products, const Transform& time,
                          const Target& target) {
  View views[MOST_PRODUCTS];
  for (Index each = 0; each < time.products; ++each) views[each] = located(products[each], addresses);
#pragma omp parallel num_threads(threads)
  finish(views, time, located(target, addresses));
  return Status::done;
}

EXPORT Status halo_interleave(Addresses addresses, int threads, const View& coarse, const Cells* cells,
                              const View& fine) {
#pragma omp parallel num_threads(threads)
  interleave(located(coarse, addresses), cells, located(fine, addresses));
  return Status::done;
}

EXPORT Status halo_fold_enlargement(Addresses addresses, int threads, const View& weight, const View& out) {
#pragma omp parallel num_threads(threads)
  fold_enlargement(located(weight, addresses), located(out, addresses));
  return Status::done;
}

// `mean` and `variance` are slots.
EXPORT Status halo_frame_moments(Addresses addresses, int threads, const View& x, int groups, int mean,
                                 int variance) try {
  const auto floats = [&](int slot) { return reinterpret_cast<float*>(addresses[slot]); };
  frame_moments(located(x, addresses), groups, floats(mean), floats(variance), threads);
  return Status::done;
} catch (const std::bad_alloc&) {
  return Status::out_of_memory;
}

// The floats of scratch that `halo_convolve` needs for these shapes.
EXPORT Index halo_scratch_size(int threads, const View& weight, const TimeFiltering& time, int tile,
                               const View& out) {
  Index vectors = 0;
  with_convolution(weight, time, tile, out, threads,
                   [&](const auto& found) { vectors = found.scratch_size(); });
  return vectors * LANES;
}

// `scratch` holds those floats as its channels, aligned to a vector.
EXPORT Status halo_convolve(Addresses addresses, int threads, const Source& source, const View& weight,
                            const TimeFiltering& time, int tile, const Target& target, const View& scratch) {
  Status status = Status::unsupported;
  with_convolution(located(weight, addresses), time, tile, target.out, threads, [&](const auto& found) {
    if (scratch.channels < found.scratch_size() * LANES) return;
    found.run(located(source, addresses), located(target, addresses),
              reinterpret_cast<Vector*>(addresses[scratch.slot]));
    status = Status::done;
  });
  return status;
}
