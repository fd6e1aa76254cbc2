// The last phase of a step: SGD or AdaGrad on the summed gradients.
#pragma once
#include "step.cuh"

constexpr int USED_QUADS = LINEAR_QUAD + 1;

// A block takes SLOTS_PER_TURN slots at a time, and its threads share their quads.
// Leaves the slots and their owners' claims zero.
__device__ __forceinline__ void apply_slots(const Step& step) {
  __shared__ int features[SLOTS_PER_TURN];
  __shared__ Claim claims[SLOTS_PER_TURN];
  const int n_filled = step.counters->n_filled;
  for (i64 first = blockIdx.x * SLOTS_PER_TURN; first < n_filled;
       first += gridDim.x * SLOTS_PER_TURN) {
    const int n_slots = min(SLOTS_PER_TURN, int(n_filled - first));
    for (int i = threadIdx.x; i < n_slots; i += blockDim.x) {
      features[i] = step.owners[first + i];
      claims[i] = step.claims[features[i]];
      step.claims[features[i]] = Claim{};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < n_slots * USED_QUADS; i += blockDim.x) {
      const int feature = features[i / USED_QUADS], quad = i % USED_QUADS;
      const Claim claim = claims[i / USED_QUADS];
      const State state = load_state(step, feature, quad);
      const float4 gradient = claim.copies ? sum_slots<HOT_COPIES>(step.slots, claim.copies, quad)
                                           : sum_slots<1>(step.slots, claim.slot, quad);
      descend(step, feature, quad, state, gradient, claim.n_rows);
      if (claim.copies) {
        for (int copy = 0; copy < HOT_COPIES; ++copy) {
          clear_slot(step.slots, claim.copies + copy, quad);
        }
      } else {
        clear_slot(step.slots, claim.slot, quad);
      }
    }
    __syncthreads();
  }
}

// One warp adds the partials up, in a fixed order, for the bias and the running loss.
__device__ __forceinline__ void apply_partials(const Step& step, int n_partials, i64 n_rows) {
  double loss = 0, slope = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < n_partials; i += WARP) {
    loss += step.partials[i].loss;
    slope += step.partials[i].slope;
  }
  loss = warp_sum(loss);
  slope = warp_sum(slope);
  if (threadIdx.x != 0) return;
  *step.loss += loss;
  if (!step.linear) return;
  const State bias = load_state(step, step.n_features, LINEAR_QUAD);
  descend(step, step.n_features, LINEAR_QUAD, bias, make_float4(slope, 0, 0, 0), n_rows);
}

__device__ __forceinline__ void apply_gradients(const Step& step, int n_partials, i64 n_rows) {
  // The last block has the fewest slots.
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x < WARP) apply_partials(step, n_partials, n_rows);
  apply_slots(step);
}

extern "C" __global__ void update(Step step, int n_partials, i64 n_rows) {
  apply_gradients(step, n_partials, n_rows);
}
