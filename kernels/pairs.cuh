// Where a weight lies in the table, and how threads share the pairs of a row's fields.
#pragma once
#include "common.cuh"

constexpr int LINEAR_QUAD = N_FIELDS * VECTOR_QUADS;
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
