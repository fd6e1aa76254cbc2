// Scores rows: the pairwise field-aware dot products. Oracle: ReferenceBackend.score.
#include "row_share.cuh"

// A block takes a run of rows, one at a time. Reads the table; writes scores (n_rows).
extern "C" __global__ void __launch_bounds__(THREADS_PER_ROW, BLOCKS_PER_SM)
    score(Rows rows, i64 n_rows, const Stored* table, int n_features, float* scores) {
  const i64 end = block_end(n_rows);
  for (i64 position = block_begin(n_rows); position < end; position += STAGED_ROWS) {
    const int n_staged = min(i64(STAGED_ROWS), end - position);
    Row::stage(rows, position, n_staged, nullptr);
#pragma unroll 1
    for (int i = 0; i < n_staged; ++i) {
      const float score = RowShare(rows, i).score(table, n_features);
      if (threadIdx.x == 0) scores[position + i] = score;
    }
  }
}
