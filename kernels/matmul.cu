// The product of two matrices, for the recommender. It spares every user the download of cuBLAS.
//
// A block makes one tile of the product from one run of the inner dimension, and each thread holds
// CELLS x CELLS of its sums in registers. The blocks of several runs add theirs with atomics, so
// that a small product of long vectors keeps more than one block busy.
#include "common.cuh"

constexpr int CELLS = 4;
constexpr int SIDE_THREADS = PRODUCT_TILE / CELLS;
constexpr int THREADS = SIDE_THREADS * SIDE_THREADS;
constexpr int DEPTH = 16;  // of the inner dimension, that lies in shared memory at a time
static_assert(THREADS == FLAT_THREADS && PRODUCT_RUN % DEPTH == 0);

// Vectors whose inner products are taken: the rows of the left matrix, or the right one's columns.
struct Vectors {
  const float* numbers;
  i64 count;
  i64 vector_stride;
  i64 number_stride;
};

typedef float Stage[DEPTH][PRODUCT_TILE + 1];  // The spare column spreads writes over the banks.

// Copies DEPTH numbers of each of a tile's vectors, with zeros beyond the matrix. Neighbouring
// threads read neighbouring addresses, whichever way the matrix lies.
__device__ __forceinline__ void fill(Stage& stage, const Vectors& vectors, i64 first_vector,
                                     i64 first_number, i64 length) {
  const bool along_vectors = vectors.number_stride == 1;
#pragma unroll
  for (int done = 0; done < DEPTH * PRODUCT_TILE; done += THREADS) {
    const int cell = done + threadIdx.x;
    const int place = along_vectors ? cell / DEPTH : cell % PRODUCT_TILE;
    const int depth = along_vectors ? cell % DEPTH : cell / PRODUCT_TILE;
    const i64 vector = first_vector + place, number = first_number + depth;
    const i64 offset = vector * vectors.vector_stride + number * vectors.number_stride;
    stage[depth][place] = vector < vectors.count && number < length ? vectors.numbers[offset] : 0;
  }
}

// Oracle: numpy.matmul. If the vectors are longer than one run, `product` must start as zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
    matmul(Vectors rows, Vectors columns, i64 length, float* product) {
  __shared__ Stage row_stage, column_stage;
  const int n_down = (rows.count + PRODUCT_TILE - 1) / PRODUCT_TILE;
  const int n_across = (columns.count + PRODUCT_TILE - 1) / PRODUCT_TILE;
  const int block = blockIdx.x;
  const i64 first_row = i64(block % n_down) * PRODUCT_TILE;
  const i64 first_column = i64(block / n_down % n_across) * PRODUCT_TILE;
  const i64 begin = i64(block / n_down / n_across) * PRODUCT_RUN;
  const i64 end = min(begin + PRODUCT_RUN, length);
  // A thread's cells lie SIDE_THREADS apart, so that a warp writes runs of a row.
  const int own_row = threadIdx.x / SIDE_THREADS, own_column = threadIdx.x % SIDE_THREADS;

  float sums[CELLS][CELLS] = {};
  for (i64 first_number = begin; first_number < end; first_number += DEPTH) {
    fill(row_stage, rows, first_row, first_number, length);
    fill(column_stage, columns, first_column, first_number, length);
    __syncthreads();
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth) {
#pragma unroll
      for (int i = 0; i < CELLS; ++i) {
#pragma unroll
        for (int j = 0; j < CELLS; ++j) {
          sums[i][j] += row_stage[depth][own_row + i * SIDE_THREADS] *
                        column_stage[depth][own_column + j * SIDE_THREADS];
        }
      }
    }
    __syncthreads();  // The next numbers overwrite these.
  }

#pragma unroll
  for (int i = 0; i < CELLS; ++i) {
#pragma unroll
    for (int j = 0; j < CELLS; ++j) {
      const i64 row = first_row + own_row + i * SIDE_THREADS;
      const i64 column = first_column + own_column + j * SIDE_THREADS;
      if (row >= rows.count || column >= columns.count) continue;
      float* cell = product + row * columns.count + column;
      if (length > PRODUCT_RUN) {
        atomicAdd(cell, sums[i][j]);
      } else {
        *cell = sums[i][j];
      }
    }
  }
}
