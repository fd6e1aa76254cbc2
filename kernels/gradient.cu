// The second phase of a step: scores each row and scatters its gradient.
#pragma once
#include "row_share.cuh"

// The loss and its derivative by the score. Oracle: reference.loss_and_slope.
__device__ __forceinline__ float loss_of(const Step& step, float score, float label) {
  if (step.squared_loss) return (score - label) * (score - label) / 2;
  return ((score > 0) - label) * score + log1pf(expf(-fabsf(score)));
}

__device__ __forceinline__ float slope_of(const Step& step, float score, float label) {
  return step.squared_loss ? score - label : 1 / (1 + expf(-score)) - label;
}

// One block per row at a time. Writes the slots, the weights of features without one, and this
// block's Partial.
__device__ __forceinline__ void scatter_gradients(const Rows& rows, const Step& step, i64 first,
                                                  i64 n_rows) {
  if (grid_thread() == 0) *step.counters = Counters{0, 0, step.counters->n_slots};
  __shared__ Partial partial;  // Thread 0's own; it would cost every thread registers.
  if (threadIdx.x == 0) partial = Partial{};

  for (i64 i = blockIdx.x; i < n_rows; i += gridDim.x) {
    const i64 index = rows.order[first + i];
    const float label = step.labels[index];
    const float weight = step.sample_weights ? step.sample_weights[index] : 1;
    const Row row(rows, index, &step);
    RowShare share(row);
#if PREFETCH & 2
    int next = HOLE;
    if (!SPARSE && threadIdx.x >= THREADS_PER_ROW - N_FIELDS && i + gridDim.x < n_rows) next = rows.features[rows.order[first + i + gridDim.x] * N_FIELDS + THREADS_PER_ROW - 1 - threadIdx.x];
#endif
    const float score = share.score(step.table, step.n_features);
#if PREFETCH & 2
    if (next != HOLE && step.claims[next].n_uses < 4) prefetch_record(step.table, next);
#endif
    const float slope = weight * slope_of(step, score, label);
    share.scatter(step, slope);
    if (threadIdx.x == 0) {
      partial.loss += weight * loss_of(step, score, label);
      partial.slope += slope;
    }
    __syncthreads();  // The next row overwrites this one in shared memory.
  }
  if (threadIdx.x == 0) step.partials[blockIdx.x] = partial;
}

extern "C" __global__ void __launch_bounds__(THREADS_PER_ROW, BLOCKS_PER_SM)
    gradient(Rows rows, Step step, i64 first, i64 n_rows) {
  scatter_gradients(rows, step, first, n_rows);
}
