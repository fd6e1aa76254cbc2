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

// One feature of the row at `position` for each of the block's last threads, which have the
// least else to do; HOLE for the others.
__device__ __forceinline__ int peek(const Rows& rows, i64 position) {
  const int column = THREADS_PER_ROW - 1 - threadIdx.x;
  if (SPARSE || column >= N_FIELDS) return HOLE;
  return rows.features[rows.order[position] * N_FIELDS + column];
}

// A feature without a slot will need its squares, which are in no cache, while its block waits.
__device__ __forceinline__ void prefetch_squares(const Step& step, int feature) {
  constexpr int LINE_QUADS = 8;
  if (feature == HOLE || !step.squares || find_slot(step, feature) != NO_SLOT) return;
  for (int quad = 0; quad < RECORD_QUADS; quad += LINE_QUADS) {
    asm("prefetch.global.L2 [%0];" ::"l"(step.squares + quad_at(feature, quad)));
  }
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
    const int upcoming = i + gridDim.x < n_rows ? peek(rows, first + i + gridDim.x) : HOLE;
    const float score = share.score(step.table, step.n_features);
    prefetch_squares(step, upcoming);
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
