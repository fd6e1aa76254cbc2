// A row with at most one entry per field, as one block sees it. The twin of sparse_row.cuh.
#pragma once
#include "rows.cuh"
#include "step.cuh"

class Row {
  struct Entries {
    int features[N_FIELDS];
    float values[N_FIELDS];
    int slots[N_FIELDS];
  };
  Entries& entries;

  __device__ static Entries& shared_entries() {
    __shared__ Entries entries;
    return entries;
  }

 public:
  // What a piece's gradient needs from its score: V[j_a, b] and V[j_b, a].
  struct Operands {
    float4 a, b;
  };

  // All threads of the block read the row into shared memory. `step` is null for scoring.
  __device__ Row(const Rows& rows, i64 row, const Step* step) : entries(shared_entries()) {
    for (int field = threadIdx.x; field < N_FIELDS; field += blockDim.x) {
      const i64 entry = row * N_FIELDS + field;
      const int feature = rows.features[entry];
      entries.features[field] = feature;
      entries.values[field] = feature == HOLE ? 0 : rows.values ? rows.values[entry] : rows.unit;
      if (step && feature != HOLE) entries.slots[field] = find_slot(*step, feature);
    }
    __syncthreads();
  }

  __device__ int n_fields() const { return N_FIELDS; }

  // Calls visit(entry, feature, value) for this thread's share of the entries.
  template <class Visit>
  __device__ void share_entries(Visit visit) const {
    for (int field = threadIdx.x; field < N_FIELDS; field += blockDim.x) {
      const int feature = entries.features[field];
      if (feature != HOLE) visit(field, feature, entries.values[field]);
    }
  }

  __device__ int slot(const Step&, int entry) const { return entries.slots[entry]; }

  __device__ bool has(Piece piece) const {
    return piece.a != piece.b && (entries.features[piece.a] | entries.features[piece.b]) >= 0;
  }

  __device__ Operands gather(const float4* table, Piece piece) const {
    return {table[quad_at(entries.features[piece.a], piece.b * VECTOR_QUADS + piece.quad)],
            table[quad_at(entries.features[piece.b], piece.a * VECTOR_QUADS + piece.quad)]};
  }

  __device__ float score(Piece piece, Operands operands) const {
    return entries.values[piece.a] * entries.values[piece.b] * dot(operands.a, operands.b);
  }

  __device__ void scatter_piece(const Step& step, Piece piece, Operands operands,
                                float slope) const {
    const int a = piece.a, b = piece.b;
    const float pull = slope * entries.values[a] * entries.values[b];
    scatter(step, entries.features[a], entries.slots[a], b * VECTOR_QUADS + piece.quad, operands.a,
            pull * operands.b + step.l2 * operands.a);
    scatter(step, entries.features[b], entries.slots[b], a * VECTOR_QUADS + piece.quad, operands.b,
            pull * operands.a + step.l2 * operands.b);
  }
};
