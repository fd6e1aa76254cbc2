// Each warp adds 512 bytes to lines drawn at random from the first `mask` + 1, `n_turns` times.
extern "C" __global__ void add_at_random(float4* lines, int mask, int n_turns) {
  unsigned state = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  for (int turn = 0; turn < n_turns; ++turn) {
    state = state * 1664525u + 1013904223u;
    float4* sum = lines + (state >> 8 & mask) * 32 + threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
    atomicAdd(sum, make_float4(1, 2, 3, 4));
#else
    for (int i = 0; i < 4; ++i) atomicAdd(&sum->x + i, float(i + 1));
#endif
  }
}
