// The instructions of sm_90 that the kernels in asynchronous.cu and modern_libraries.cu are written with.

#include "pairs.h"

#define SHARED(pointer) "r"((unsigned)__cvta_generic_to_shared(pointer))
#define CHECK(condition) do { if (!(condition)) __trap(); } while (0)

typedef unsigned long long Barrier;

__device__ inline void init(Barrier* barrier, int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::SHARED(barrier), "r"(count) : "memory");
    PTX("fence.proxy.async;");
}

__device__ inline void arrive(Barrier* barrier, int bytes = 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::SHARED(barrier), "r"(bytes) : "memory");
}

__device__ inline void wait(Barrier* barrier, int phase = 0) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], %1;"
                 "@!done bra again; }" ::SHARED(barrier), "r"(phase & 1) : "memory");
}

__device__ inline void bulk_load(void* to, const void* from, int bytes, Barrier* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::SHARED(to), "l"(from), "r"(bytes), SHARED(barrier) : "memory");
}

__device__ inline void bulk_store(void* to, const void* from, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                 ::"l"(to), SHARED(from), "r"(bytes) : "memory");
}

__device__ inline void cluster_sync() { PTX("barrier.cluster.arrive; barrier.cluster.wait;"); }

template <class Item> __device__ Item* in_block(Item* pointer, int rank) {
    return (Item*)__cluster_map_shared_rank(pointer, rank);
}

// A whole warp makes the map of a matrix of 64 integers in each row, with boxes of 8 x 8.
__device__ inline void make_map(int* map, const int* matrix, int rows) {
    __shared__ alignas(128) int draft[32];
    draft[T] = 0;
    __syncwarp();
#define SET(field, operands) "tensormap.replace.tile." field " [%0], " operands ";"
#define SET32(field, operands) SET(field ".shared::cta.b1024.b32", operands)
    if (T == 0)
        asm volatile(SET("global_address.shared::cta.b1024.b64", "%1")
                     SET("global_stride.shared::cta.b1024.b64", "0, 256")
                     SET32("rank", "1") SET32("elemtype", "3") SET32("box_dim", "0, 8") SET32("box_dim", "1, 8")
                     SET32("global_dim", "0, 64") SET32("global_dim", "1, %2")
                     SET32("element_stride", "0, 1") SET32("element_stride", "1, 1")
                     ::SHARED(draft), "l"(matrix), "r"(rows) : "memory");
    __syncwarp();
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                 "[%0], [%1], 128; fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
                 ::"l"(map), SHARED(draft) : "memory");
}

__device__ inline void load_box(int* to, const int* map, int x, int y, Barrier* barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "[%0], [%1, {%2, %3}], [%4];" ::SHARED(to), "l"(map), "r"(x), "r"(y), SHARED(barrier) : "memory");
}

__device__ inline void add_box(const int* map, int x, int y, const int* from) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"l"(map), "r"(x), "r"(y), SHARED(from) : "memory");
}

__device__ inline void store_box(const int* map, int x, int y, const int* from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"l"(map), "r"(x), "r"(y), SHARED(from) : "memory");
}
