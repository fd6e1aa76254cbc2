// Where a weight lies in the table, and how threads share the pairs of a row's fields.
#pragma once
#include "common.cuh"

#if STORED_LANES == 4
typedef float4 Stored;
#else
// A shard's vector of one or two factors. It is computed with as a quad that ends in zeros.
struct __align__(4 * STORED_LANES) Stored {
  float lanes[STORED_LANES];

  __device__ operator float4() const {
    return make_float4(lanes[0], STORED_LANES > 1 ? lanes[STORED_LANES - 1] : 0, 0, 0);
  }

  __device__ void operator=(float4 quad) {
    lanes[STORED_LANES - 1] = quad.y;
    lanes[0] = quad.x;
  }
};
#endif

// A shard pairs each of N_GROUPS groups of fields with one partner; ffm_gpu/backends/shards.py
// explains it. A whole model is one group.
constexpr int GROUP_SIZE = (N_FIELDS + N_GROUPS - 1) / N_GROUPS;

__device__ __forceinline__ bool are_partners(int a, int b) {
  return (a / GROUP_SIZE + b / GROUP_SIZE) % N_GROUPS == TURN;
}

// The first quad of a record's vector for `field`.
__device__ __forceinline__ int find_vector(int field) {
  return (N_GROUPS > 1 ? field % GROUP_SIZE : field) * VECTOR_QUADS;
}

constexpr int LINEAR_QUAD = GROUP_SIZE * VECTOR_QUADS;
constexpr int USED_QUADS = LINEAR_QUAD + 1;

// The index, in a table of quads, of quad number `quad` of a record.
__device__ __forceinline__ u64 quad_at(unsigned record, unsigned quad) {
  return u64(record) * RECORD_QUADS + quad;
}

// One thread's piece of a row: quad `quad` of the dot product between fields `a` and `b`.
struct Piece {
  int a, b, quad;
};

// A piece reads quad b of record a and quad a of record b, so no order of single pairs suits
// both reads. Neighbouring threads therefore take a square tile of TILE x TILE pairs, whose
// rows and columns are each whole 32-byte sectors. That coalesces both reads, and the
// atomics that mirror them, with no transpose through shared memory.
__device__ constexpr int count_tile_rows(int n_fields) { return (n_fields + TILE - 1) / TILE; }

__device__ constexpr int count_pieces(int n_fields) {
  const int n = count_tile_rows(n_fields);
  return n * (n + 1) / 2 * TILE * TILE * VECTOR_QUADS;
}

// Finds piece number `index`, and says whether there is one. Each unordered pair of fields comes
// once, a == b included: tile row r meets rows r, r + 1, ... round half of the circle.
__device__ __forceinline__ bool find_piece(int index, int n_fields, Piece& piece) {
  const unsigned n = count_tile_rows(max(n_fields, 1)), pair = unsigned(index) / VECTOR_QUADS;
  const unsigned tile = pair / (TILE * TILE), distance = tile / n, row = tile - distance * n;
  const unsigned column = row + distance < n ? row + distance : row + distance - n;
  piece.a = row * TILE + pair / TILE % TILE;
  piece.b = column * TILE + pair % TILE;
  piece.quad = unsigned(index) % VECTOR_QUADS;
  return index < count_pieces(n_fields) && piece.a < n_fields && piece.b < n_fields &&
         (distance > 0 || piece.a <= piece.b);
}

// The same for all N_FIELDS fields, where only partners pair. The groups lie on a circle, mirrored
// at TURN / 2: first come the squares between two groups, then any that are their own partners.
constexpr int N_SQUARES = (N_GROUPS - 1 + TURN % 2) / 2;
constexpr int SIDE = N_SQUARES ? count_tile_rows(GROUP_SIZE) : 1;
constexpr int SQUARE_PIECES = SIDE * SIDE * TILE * TILE * VECTOR_QUADS;
constexpr int OWN_PIECES = count_pieces(GROUP_SIZE);
constexpr int GRID_PIECES = N_SQUARES * SQUARE_PIECES + (N_GROUPS - 2 * N_SQUARES) * OWN_PIECES;

__device__ __forceinline__ bool find_grid_piece(int index, Piece& piece) {
  if (N_GROUPS == 1) return find_piece(index, N_FIELDS, piece);
  int distance;  // of the group of `piece.a` from the mirror
  bool exists;
  if (const int own = index - N_SQUARES * SQUARE_PIECES; own >= 0) {
    distance = own < OWN_PIECES && TURN % 2 == 0 ? 0 : N_SQUARES + 1;
    exists = find_piece(own % OWN_PIECES, GROUP_SIZE, piece) && index < GRID_PIECES;
  } else {
    const unsigned pair = unsigned(index) % SQUARE_PIECES / VECTOR_QUADS;
    const unsigned tile = pair / (TILE * TILE);
    distance = unsigned(index) / SQUARE_PIECES + 1;
    piece.a = tile / SIDE * TILE + pair / TILE % TILE;
    piece.b = tile % SIDE * TILE + pair % TILE;
    piece.quad = unsigned(index) % VECTOR_QUADS;
    exists = piece.a < GROUP_SIZE && piece.b < GROUP_SIZE;
  }
  const int group = (TURN / 2 + distance) % N_GROUPS;
  piece.a += group * GROUP_SIZE;
  piece.b += (TURN - group + N_GROUPS) % N_GROUPS * GROUP_SIZE;
  return exists && piece.a < N_FIELDS && piece.b < N_FIELDS;
}
