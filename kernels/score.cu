// Scores rows: the pairwise field-aware dot products. Oracle: ReferenceBackend.score.
#include "row_share.cuh"

// One block per row at a time. Reads the table; writes scores (n_rows).
extern "C" __global__ void __launch_bounds__(THREADS_PER_ROW, BLOCKS_PER_SM)
    score(Rows rows, i64 n_rows, const float4* table, int n_features, float* scores) {
  for (i64 position = blockIdx.x; position < n_rows; position += gridDim.x) {
    const Row row(rows, rows.row_at(position), nullptr);
    const float score = RowShare(row).score(table, n_features);
    if (threadIdx.x == 0) scores[position] = score;
  }
}
