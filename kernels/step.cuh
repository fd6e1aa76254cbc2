// The state of a training step, which runs in three phases:
//
//   claim.cu     gives a slot to each feature that the batch uses more than once
//   gradient.cu  scores each row and scatters its gradient into the slots
//   update.cu    applies the slots and clears them
//
// A feature that the batch uses once needs no slot: no other thread reads its weights, so
// gradient.cu updates them on the spot. Most distinct features of click data are of that kind.
// A hot feature gets HOT_COPIES slots, because atomics on one address queue behind each other.
#pragma once
#include "pairs.cuh"

constexpr int NO_SLOT = -1;

// What a batch knows about one feature. All zeros between steps.
struct __align__(16) Claim {
  int n_uses;  // exact up to 2, a lower bound beyond
  int slot;    // valid from 2 uses on
  int copies;  // the first of a hot feature's slots, which replace `slot`; else 0
  int n_rows;  // how many rows hold the feature; counted for SGD only
};

struct Counters {
  int n_slots, n_hot;  // handed out so far by claim.cu
  int n_filled;        // n_slots, kept for update.cu while the two above start again
};

// One block's sums over its rows.
struct __align__(16) Partial {
  double loss, slope;
};

#if DETERMINISTIC
typedef double Sum;
#else
typedef float Sum;
#endif

struct Step {
  const float* labels;
  const float* sample_weights;  // null for ones
  const bool* repeats;          // Rows.with_repeats; null if there are none
  float4* table;
  float4* squares;  // AdaGrad's state; null means SGD
  Claim* claims;    // one per feature
  int* owners;      // the feature of each slot
  Sum* slots;       // a record's worth of summed gradient each; all zeros between steps
  Counters* counters;
  Partial* partials;  // one per block of gradient.cu
  double* loss;       // summed over all steps
  int n_features;
  int first_copy;  // the slot at which hot features' copies begin
  int max_hot;
  int hot_uses;  // in the batch's first SAMPLE_ROWS rows, that make a feature hot
  float learning_rate;
  float l2;
  float factor_floor;
  float linear_floor;
  bool squared_loss;
  bool linear;
};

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

// One quad of the table, and of AdaGrad's state.
struct State {
  float4 weights, squares;
};

__device__ __forceinline__ State load_state(const Step& step, int record, int quad) {
  const i64 at = quad_at(record, quad);
  return {step.table[at], step.squares ? step.squares[at] : zero_quad()};
}

// Moves one quad against its gradient, summed over `n_rows` rows. Oracle: reference.apply_gradient.
__device__ __forceinline__ void descend(const Step& step, int record, int quad, State state,
                                        float4 gradient, float n_rows) {
  const i64 at = quad_at(record, quad);
  float4 direction;
  if (step.squares) {
    const float floor = quad == LINEAR_QUAD ? step.linear_floor : step.factor_floor;
    const float4 squares = state.squares + gradient * gradient;
    step.squares[at] = squares;
    direction = gradient * make_float4(rsqrtf(floor + squares.x), rsqrtf(floor + squares.y),
                                       rsqrtf(floor + squares.z), rsqrtf(floor + squares.w));
  } else {
    direction = (1 / n_rows) * gradient;
  }
  step.table[at] = state.weights + -step.learning_rate * direction;
}

// The slot that this block adds the feature's gradient to, or NO_SLOT.
__device__ __forceinline__ int find_slot(const Step& step, int feature) {
  const Claim claim = step.claims[feature];
  if (claim.n_uses < 2) return NO_SLOT;
  return claim.copies ? claim.copies + blockIdx.x % HOT_COPIES : claim.slot;
}

// Hands in one use of a quad, whose value is `weights`.
__device__ __forceinline__ void scatter(const Step& step, int feature, int slot, int quad,
                                        float4 weights, float4 gradient) {
  if (slot == NO_SLOT) {
    descend(step, feature, quad, {weights, load_state(step, feature, quad).squares}, gradient, 1);
  } else {
    add_to_slot(step.slots, slot, quad, gradient);
  }
}

// Hands in an entry's linear weight. The claim of a feature without a slot ends here; a thread
// that looks it up afterwards still finds NO_SLOT.
__device__ __forceinline__ void scatter_linear(const Step& step, int feature, int slot, float pull) {
  if (slot == NO_SLOT) step.claims[feature] = Claim{};
  if (!step.linear) return;
  const float4 weights = step.table[quad_at(feature, LINEAR_QUAD)];
  const float4 gradient = make_float4(pull + step.l2 * weights.x, 0, 0, 0);
  scatter(step, feature, slot, LINEAR_QUAD, weights, gradient);
}
