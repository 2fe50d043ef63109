// out = a * b with CuTe's wgmma, once for each swizzle. CuTe supplies the layouts and the matrix descriptors.
//
// The matrices are row-major. A block of 128 threads computes 64x64 elements. n and k are multiples of 8.
// TMA copies a, which is K-major, and threads copy b, which is N-major. So TMA and wgmma must each agree with CuTe's
// layouts, and not merely with each other. The result leaves by bulk copies.
// It uses a bare MMA atom, because a tiled MMA makes the compile twice as slow.

#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>

using namespace cute;

using Barrier = cutlass::arch::ClusterTransactionBarrier;
using Mma = MMA_Atom<SM90_64x64x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::MN>>;

struct alignas(64) Map {
  char bytes[128];
};

// The descriptor of the 16 depths of a tile from `depth` on.
template <GMMA::Major MAJOR, class Tile>
__device__ auto describe(Tile tile, int depth) {
  auto slice = make_tensor(tile.data() + tile.layout()(0, depth), composition(tile.layout(), Shape<_64, _16>{}));
  auto descriptor = make_tensor<GmmaDescriptor>(_1{});
  descriptor(0) = GMMA::make_gmma_desc<MAJOR>(slice);
  return descriptor;
}

// The box of `a` is one AtomA.
template <class AtomA, class AtomB>
__device__ void multiply(const Map& a, const half_t* b, float* out, int m, int n, int k) {
  __shared__ alignas(1024) half_t memory_a[64 * 64], memory_b[64 * 64];
  __shared__ alignas(16) float tile_out[64][64];
  __shared__ uint64_t barrier;
  auto tile_a = make_tensor(make_smem_ptr(memory_a), tile_to_shape(AtomA{}, Shape<_64, _64>{}));
  // CuTe indexes b by (column, depth).
  auto tile_b = make_tensor(make_smem_ptr(memory_b), tile_to_shape(AtomB{}, Shape<_64, _64>{}));
  auto accumulator = make_tensor<float>(_32{});
  clear(accumulator);

  bool is_leader = elect_one_sync() && threadIdx.x < 32;
  if (is_leader) {
    prefetch_tma_descriptor(reinterpret_cast<const TmaDescriptor*>(&a));
    Barrier::init(&barrier, 1);
    cutlass::arch::fence_barrier_init();
  }
  int top = 64 * blockIdx.x, left = 64 * blockIdx.y;
  for (int depth = 0; depth < k; depth += 64) {
    if (is_leader) {
      Barrier::arrive_and_expect_tx(&barrier, sizeof memory_a);
      CUTE_NO_UNROLL
      for (int at = 0; at < 8 * 64; at += size<1>(AtomA{})) {
        int row = at / 64 * 8, column = at % 64;
        auto hint = static_cast<uint64_t>(TMA::CacheHintSm90::EVICT_NORMAL);
        SM90_TMA_LOAD_2D::copy(&a, &barrier, hint, memory_a + tile_a.layout()(row, column), depth + column, top + row);
      }
    }
    CUTE_NO_UNROLL
    for (int at = threadIdx.x; at < 64 * 64; at += blockDim.x) {
      int row = depth + at / 64, column = left + at % 64;
      tile_b(at % 64, at / 64) = row < k && column < n ? b[row * n + column] : half_t{};
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    Barrier::wait(&barrier, depth / 64 % 2);
    warpgroup_fence_operand(accumulator);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < 64; step += 16) {
      Mma{}.call(describe<GMMA::Major::K>(tile_a, step), describe<GMMA::Major::MN>(tile_b, step), accumulator);
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(accumulator);
    // There is no barrier here. As in CUTLASS's pipelines, one warp's wait is enough to free the tiles.
  }

  CUTE_UNROLL
  for (int i = 0; i < size(accumulator); ++i) {
    int at = Mma::LayoutC_TV{}(int(threadIdx.x), i);
    tile_out[at % 64][at / 64] = accumulator(i);
  }
  tma_store_fence();
  __syncthreads();
  if (int row = threadIdx.x; row < 64 && top + row < m) {
    SM90_BULK_COPY_S2G::copy(tile_out[row], out + (top + row) * n + left, sizeof(float) * cute::min(64, n - left));
    tma_store_arrive();
    tma_store_wait<0>();
  }
}

#define KERNEL(MODE)                                                                                                 \
  extern "C" __global__ void MODE(const __grid_constant__ Map a, const half_t* b, float* out, int m, int n, int k) { \
    multiply<GMMA::Layout_K_##MODE##_Atom<half_t>, GMMA::Layout_MN_##MODE##_Atom<half_t>>(a, b, out, m, n, k);       \
  }

KERNEL(INTER)
KERNEL(SW32)
KERNEL(SW64)
KERNEL(SW128)
