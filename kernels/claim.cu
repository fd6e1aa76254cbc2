// The first phase of a step: finds the features that the batch uses more than once.
#pragma once
#include "rows.cuh"
#include "step.cuh"

// A feature is hot once HOT_USES of its uses are counted. Only the batch's first SAMPLE_ROWS
// rows count that far, or the counting would queue on the very addresses that it looks for.
constexpr int HOT_USES = 64;

// Threads share the entries. A feature's second use takes its slot.
__device__ __forceinline__ void claim_slots(const Rows& rows, const Step& step, i64 first,
                                            i64 n_rows) {
  for_each_entry(rows, first, n_rows, [&](i64 i, i64 entry, int feature) {
    Claim& claim = step.claims[feature];
    if (!step.squares && !(step.repeats && step.repeats[entry])) atomicAdd(&claim.n_rows, 1);
    // A stale count is too low, which costs one atomic and does no harm.
#if STALE
    if (claim.n_uses >= (i < SAMPLE_ROWS ? HOT_USES : 2)) return;
#else
    if (*(volatile int*)&claim.n_uses >= (i < SAMPLE_ROWS ? HOT_USES : 2)) return;
#endif
    const int n_uses = atomicAdd(&claim.n_uses, 1) + 1;
    if (n_uses == 2) {
      const int slot = atomicAdd(&step.counters->n_slots, 1);
      claim.slot = slot;
      step.owners[slot] = feature;
    } else if (n_uses == HOT_USES) {
      const int hot = atomicAdd(&step.counters->n_hot, 1);
      if (hot < step.max_hot) claim.copies = step.first_copy + hot * HOT_COPIES;
    }
  });
}

extern "C" __global__ void claim(Rows rows, Step step, i64 first, i64 n_rows) {
  claim_slots(rows, step, first, n_rows);
}
