// Each field's most frequent feature, whose gradient a block sums in shared memory over all its
// rows before one round of atomics. The same thread serves a given field and quad in every row,
// so the sums need no atomics of their own. FAVOURITES is 0 where they would not fit.
#pragma once
#include "rows.cuh"
#include "slots.cuh"

class Favourites {
  static constexpr int N = FAVOURITES ? N_FIELDS : 1;
  static constexpr int STRIDE = FAVOURITES ? (USED_QUADS + 3) / 8 * 8 + 4 : 1;  // 4 mod 8: banks
  int features[N];
  float4 sums[N * STRIDE];

 public:
  __device__ static Favourites& of_block() {
    __shared__ Favourites favourites;
    return favourites;
  }

  // Now and then, as its uses are counted, a feature stands for its field. The most uses win.
  __device__ static void nominate(const Step& step, i64 entry, int feature, int n_uses) {
    if (!FAVOURITES || n_uses % 32 != 0) return;
    atomicMax(step.ballots + entry % N_FIELDS, u64(n_uses) << 32 | feature);
  }

  __device__ static void clear_ballots(const Step& step) {
    for (int field = threadIdx.x; FAVOURITES && field < N; field += blockDim.x) {
      step.ballots[field] = 0;
    }
  }

  // All threads of the block call `open` before its first row, and `close` after its last.
  __device__ void open(const Step& step, i64 n_rows) {
    if (!FAVOURITES) return;
    const bool worthwhile = n_rows >= 6;  // `close` costs a row's atomics; a row saves a fifth.
    for (int field = threadIdx.x; field < N; field += blockDim.x) {
      features[field] = worthwhile && step.ballots[field] ? int(step.ballots[field]) : HOLE;
    }
    for (int i = threadIdx.x; worthwhile && i < N * STRIDE; i += blockDim.x) sums[i] = zero_quad();
    __syncthreads();
  }

  __device__ void close(const Step& step) const {
    for (int i = threadIdx.x; FAVOURITES && i < N * USED_QUADS; i += blockDim.x) {
      const int field = i / USED_QUADS, quad = i % USED_QUADS, feature = features[field];
      if (feature == HOLE) continue;
      add_to_slot(step.slots, find_slot(step, feature), quad, sums[field * STRIDE + quad]);
    }
  }

  // Like find_slot, but below NO_SLOT for the field's favourite.
  __device__ int slot(const Step& step, int field, int feature) const {
    if (FAVOURITES && feature == features[field]) return NO_SLOT - 1 - field * STRIDE;
    return find_slot(step, feature);
  }

  __device__ void add(int slot, int quad, float4 term) {
    float4& sum = sums[NO_SLOT - 1 - slot + quad];
    sum = sum + term;
  }
};
