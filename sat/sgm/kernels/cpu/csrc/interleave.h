// Depth to space: each coarse voxel's channels are spread over a cell of fine voxels.

#pragma once

#include "views.h"

// Along one axis, as `Cells` in library.py.
struct Cells {
  Index size;
  Index phases;  // how many of a cell's positions the channels hold: all, or one that is repeated
  Index lead;    // of the first cell, before the fine tensor begins

  Index cell_of(Index position) const { return (position + lead) / size; }
  Index phase_of(Index position) const { return (position + lead) % size % phases; }
};

// All threads of a team call this.
void interleave(const View& coarse, const Cells* cells, const View fine) {
  const Cells time = cells[0], rows = cells[1], columns = cells[2];
  View phase = coarse;
  phase.channels = fine.channels;
#pragma omp for collapse(3) schedule(guided)
  for (Index clip = 0; clip < fine.batch; ++clip) {
    for (Index frame = 0; frame < fine.frames; ++frame) {
      for (Index row = 0; row < fine.rows; ++row) {
        const char* line = coarse.voxel(clip, time.cell_of(frame), rows.cell_of(row), 0);
        const Index first = (time.phase_of(frame) * rows.phases + rows.phase_of(row)) * columns.phases;
        for (Index column = 0; column < fine.columns; ++column) {
          const Index skipped = (first + columns.phase_of(column)) * fine.channels;
          const char* from =
              line + columns.cell_of(column) * coarse.column_step + skipped * coarse.channel_step;
          char* to = fine.voxel(clip, frame, row, column);
          for (Index channel = 0; channel < fine.channels; channel += LANES) {
            fine.store(to, channel, phase.load(from, channel));
          }
        }
      }
    }
  }
}
