// Adding to a slot, reading it and clearing it.
#pragma once
#include "step.cuh"

// The slot that this block adds the feature's gradient to, or NO_SLOT.
__device__ __forceinline__ int find_slot(const Step& step, int feature) {
  const Claim claim = step.claims[feature];
  if (claim.n_uses < 2) return NO_SLOT;
  return claim.copies ? claim.copies + blockIdx.x % HOT_COPIES : claim.slot;
}

#if DETERMINISTIC
// Terms are rounded to whole multiples of 2^-30. Doubles add those exactly, and so in any order,
// while a sum stays below 2^23. A slot holds all x, then all y, z and w, so that each of the
// four atomics is coalesced.
constexpr float QUANTA = 1 << 30;

__device__ __forceinline__ void add_to_slot(Sum* slots, int slot, int quad, float4 term) {
  Sum* sum = slots + 4 * quad_at(slot, 0) + quad;
  atomicAdd(sum, double(rintf(QUANTA * term.x)));
  atomicAdd(sum + RECORD_QUADS, double(rintf(QUANTA * term.y)));
  atomicAdd(sum + 2 * RECORD_QUADS, double(rintf(QUANTA * term.z)));
  atomicAdd(sum + 3 * RECORD_QUADS, double(rintf(QUANTA * term.w)));
}

template <int N_SLOTS>
__device__ __forceinline__ float4 sum_slots(const Sum* slots, int first_slot, int quad) {
  double total[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * N_SLOTS; ++i) {
    total[i % 4] += slots[4 * quad_at(first_slot, 0) + i * RECORD_QUADS + quad];
  }
  return (1 / QUANTA) * make_float4(total[0], total[1], total[2], total[3]);
}

__device__ __forceinline__ void clear_slot(Sum* slots, int slot, int quad) {
  for (int i = 0; i < 4; ++i) slots[4 * quad_at(slot, 0) + i * RECORD_QUADS + quad] = 0;
}
#else
__device__ __forceinline__ void add_to_slot(Sum* slots, int slot, int quad, float4 term) {
  float4* sum = reinterpret_cast<float4*>(slots) + quad_at(slot, quad);
#if __CUDA_ARCH__ >= 900
  atomicAdd(sum, term);
#else
  atomicAdd(&sum->x, term.x);
  atomicAdd(&sum->y, term.y);
  atomicAdd(&sum->z, term.z);
  atomicAdd(&sum->w, term.w);
#endif
}

template <int N_SLOTS>
__device__ __forceinline__ float4 sum_slots(const Sum* slots, int first_slot, int quad) {
  float4 total = zero_quad();
#pragma unroll
  for (int i = 0; i < N_SLOTS; ++i) {
    total = total + reinterpret_cast<const float4*>(slots)[quad_at(first_slot + i, quad)];
  }
  return total;
}

__device__ __forceinline__ void clear_slot(Sum* slots, int slot, int quad) {
  reinterpret_cast<float4*>(slots)[quad_at(slot, quad)] = zero_quad();
}
#endif
