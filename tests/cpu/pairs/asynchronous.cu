// Mistakes with mbarriers, bulk copies, tensor maps and clusters. A name may end in the kind of its report.

#include "sm90.h"

#define BARRIER(name, count) __shared__ Barrier name; if (T == 0) init(&name, count); __syncthreads()
#define TILE(name, length) __shared__ alignas(128) int name[length]

// 2 x 64: races with another thread's write
KERNEL(use_before_the_init_is_seen) {
    __shared__ Barrier barrier;
    if (T == 0) init(&barrier, 64);
    FIX(__syncthreads());
    arrive(&barrier);
    wait(&barrier);
}

// 2 x 96: races with another thread's write
KERNEL(read_between_arrival_and_wait) {
    TILE(tile, 96);
    BARRIER(barrier, 96);
    tile[T] = T;
    arrive(&barrier);
    FIX(wait(&barrier));
    CHECK(tile[95 - T] == 95 - T);
}

// 1 x 64: races with another thread's write
KERNEL(write_after_the_arrival) {
    TILE(tile, 64);
    BARRIER(barrier, 64);
    FIX(tile[T] = T);
    arrive(&barrier);
    EITHER(tile[T] = T, );
    wait(&barrier);
    data[T] = tile[63 - T];
}

// 1 x 64: races with another thread's write
KERNEL(one_thread_arrives_for_its_warp) {
    TILE(tile, 32);
    BARRIER(barrier, 1);
    if (T < 32) {
        tile[T] = T;
        FIX(__syncwarp());
        if (T == 0) arrive(&barrier);
    } else {
        wait(&barrier);
        CHECK(tile[T - 32] == T - 32);
    }
}

// 2 x 64: this thread must first wait for the mbarrier that it signals
KERNEL(bulk_load_without_a_wait) {
    TILE(tile, 64);
    BARRIER(barrier, 1);
    if (T == 0) arrive(&barrier, 256), bulk_load(tile, data, 256, &barrier);
    FIX(if (T == 63) wait(&barrier));
    __syncthreads();
    fresh[ID] = tile[T];
}

// 1 x 64: this thread has not waited for that phase of it
KERNEL(only_the_producer_waits) {
    TILE(tile, 64);
    BARRIER(barrier, 1);
    if (T == 0) arrive(&barrier, 256), bulk_load(tile, data, 256, &barrier), wait(&barrier);
    FIX(wait(&barrier));
    fresh[T] = tile[T];
}

// 3 x 96: the other thread must arrive after its access
KERNEL(stage_refilled_too_soon) {
    __shared__ alignas(128) int stages[2][64];
    __shared__ Barrier full[2], empty[2];
    if (T < 2) init(&full[T], 1), init(&empty[T], 64);
    for (int i = T; i < 512; i += 96) data[512 * B + i] = i;
    PTX("fence.proxy.async;");
    __syncthreads();
    for (int round = 0; round < 8; round++) {
        int stage = round % 2;
        if (T == 64) {
            if (round >= 2) wait(&empty[stage], round / 2 - 1);
            arrive(&full[stage], 256);
            bulk_load(stages[stage], data + 512 * B + 64 * round, 256, &full[stage]);
        } else if (T < 64) {
            wait(&full[stage], round / 2);
            EITHER(arrive(&empty[stage]), );
            CHECK(stages[stage][63 - T] == 64 * round + 63 - T);
            FIX(arrive(&empty[stage]));
        }
    }
}

// 1 x 64: it needs a cp.async.bulk.wait_group that covers it
KERNEL(source_reused_during_a_bulk_store) {
    TILE(tile, 64);
    for (int round = 0; round < 3; round++) {
        tile[T] = round + T;
        PTX("fence.proxy.async;");
        __syncthreads();
        if (T == 0) bulk_store(fresh + 64 * round, tile, 256);
        if (T == 0) PTX("cp.async.bulk.wait_group.read " EITHER("1;", "0;"));
        __syncthreads();
    }
}

// 2 x 64: the other is the 16-byte write of block (0, 0, 0)
KERNEL(overlapping_bulk_stores) {
    TILE(tile, 64);
    tile[T] = ID;
    PTX("fence.proxy.async;");
    __syncthreads();
    if (T == 0) bulk_store(fresh + EITHER(60, 64) * B, tile, 256);
    PTX("cp.async.bulk.wait_group 0;");
}

// 1 x 32: 0 bytes past the end of shared variable
KERNEL(bulk_load_is_out_of_bounds) {
    TILE(tile, 32);
    BARRIER(barrier, 1);
    if (T == 0) arrive(&barrier, EITHER(144, 128)), bulk_load(tile, data, EITHER(144, 128), &barrier);
    wait(&barrier);
}

// 1 x 32: 16-byte read
KERNEL(bulk_source_is_out_of_bounds) {
    TILE(tile, 32);
    BARRIER(barrier, 1);
    if (T == 0) arrive(&barrier, 128), bulk_load(tile, data + 65536 - EITHER(28, 32), 128, &barrier);
    wait(&barrier);
}

// 1 x 32: stores an uninitialised value
KERNEL(what_was_loaded_is_uninitialized) {
    TILE(tile, 64);
    BARRIER(barrier, 1);
    fresh[T] = T;
    PTX("fence.proxy.async;");
    __syncthreads();
    if (T == 0) arrive(&barrier, 256), bulk_load(tile, fresh, 256, &barrier);
    wait(&barrier);
    data[T] = tile[T + EITHER(1, 0)];
}

// 1 x 32: stores an uninitialised value
KERNEL(what_is_stored_is_uninitialized) {
    TILE(tile, 64);
    tile[T] = T;
    PTX("fence.proxy.async;");
    __syncthreads();
    if (T == 0) bulk_store(data, tile, EITHER(256, 128));
    PTX("cp.async.bulk.wait_group 0;");
}

// 1 x 32: 16-byte read
KERNEL(tensor_is_out_of_bounds) {
    TILE(tile, 64);
    BARRIER(barrier, 1);
    make_map(flags, data, EITHER(1025, 1024));
    if (T == 5) arrive(&barrier, 256), load_box(tile, flags, 60, 1020, &barrier);
    wait(&barrier);
    CHECK(tile[T] == 0);
}

// 2 x 32: stores an uninitialised value
KERNEL(row_inside_the_tensor_is_uninitialized) {
    TILE(tile, 64);
    make_map(flags + 32 * B, data, EITHER(5, 4));
    tile[T] = T;
    PTX("fence.proxy.async;");
    __syncthreads();
    if (T == 0) add_box(flags + 32 * B, 0, 0, tile);
}

// 4 x 32: races with another thread's write
KERNEL(overlapping_boxes) {
    TILE(tile, 64);
    make_map(flags + 32 * B, fresh, 1024);
    tile[T] = tile[T + 32] = B + 1;
    PTX("fence.proxy.async;");
    __syncthreads();
    if (T == 0) store_box(flags + 32 * B, 0, EITHER(7, 8) * B, tile);
}

// 4 x 64: the threads are in different blocks of a cluster
KERNEL(block_barrier_for_a_cluster, __cluster_dims__(2, 1, 1)) {
    TILE(tile, 64);
    tile[T] = ID;
    EITHER(__syncthreads(), cluster_sync());
    CHECK(*in_block(tile + T, ~B & 1) == (ID ^ 64));
    cluster_sync();
}

// 8 x 32: races with that block's exit
KERNEL(no_sync_before_the_exit, __cluster_dims__(4, 1, 1)) {
    TILE(counts, 4);
    if (T < 4) counts[T] = 0;
    cluster_sync();
    atomicAdd(in_block(counts + T / 8, T % 4), 1);
    FIX(cluster_sync(); CHECK(counts[T % 4] == 8));
}

// 4 x 32: the threads are in different blocks, and nothing orders the accesses
KERNEL(cluster_sync_for_a_grid, __cluster_dims__(2, 1, 1)) {
    data[ID] = ID;
    cluster_sync();
    fresh[ID] = data[ID ^ EITHER(64, 32)];
}

// 2 x 32: past the end of shared variable 'remote_tile_is_out_of_bounds::tile' in the block of rank 1
KERNEL(remote_tile_is_out_of_bounds, __cluster_dims__(2, 1, 1)) {
    TILE(tile, 32);
    cluster_sync();
    in_block(tile, ~B & 1)[T + EITHER(1, 0)] = T;
    cluster_sync();
}

// 2 x 32: is in the block of rank 2, and its cluster has only 2 blocks
KERNEL(rank_is_out_of_bounds, __cluster_dims__(2, 1, 1)) {
    TILE(tile, 32);
    cluster_sync();
    in_block(tile, EITHER(B + 1, ~B & 1))[T] = T;
    cluster_sync();
}

// 2 x 32: and that block has exited
KERNEL(remote_tile_is_freed, __cluster_dims__(2, 1, 1)) {
    TILE(tile, 32);
    tile[T] = T;
    EITHER(if (B == 1) return, );
    cluster_sync();
    CHECK(in_block(tile, 1)[T] == T);
    FIX(cluster_sync());
}

// 2 x 32: not all threads of its cluster reach this barrier: block (1, 0, 0), thread (0, 0, 0) never arrives
KERNEL(skipped_cluster_barrier, __cluster_dims__(2, 1, 1)) {
    if (EITHER(ID != 32, true)) PTX("barrier.cluster.arrive;");
    PTX("barrier.cluster.wait;");
}

// 1 x 32: the mbarrier was never initialised
KERNEL(forgotten_barrier) {
    __shared__ Barrier barrier;
    FIX(if (T == 0) init(&barrier, 32));
    __syncthreads();
    arrive(&barrier);
}

// 1 x 64: phase never ends: it waits for 1 arrival and 0 bytes
KERNEL(too_few_arrive_at_the_barrier) {
    BARRIER(barrier, EITHER(65, 64));
    arrive(&barrier);
    wait(&barrier);
}

// 1 x 32: it waits for 0 arrivals, and got 96 bytes more than it expects
KERNEL(elements_instead_of_bytes_at_the_barrier) {
    TILE(tile, 32);
    BARRIER(barrier, 1);
    if (T == 0) arrive(&barrier, EITHER(32, 128)), bulk_load(tile, data, 128, &barrier);
    wait(&barrier);
}

// 1 x 32: it makes 1 arrival at an mbarrier that waits for 0 arrivals and 128 bytes
KERNEL(too_many_arrive_at_the_barrier) {
    TILE(tile, 32);
    BARRIER(barrier, EITHER(1, 2));
    if (T == 0) arrive(&barrier, 128), arrive(&barrier), bulk_load(tile, data, 128, &barrier);
    wait(&barrier);
}

// 1 x 32: the 16-byte read at 0x
KERNEL(bulk_source_is_misaligned) {
    TILE(tile, 32);
    BARRIER(barrier, 1);
    if (T == 0) arrive(&barrier, 128), bulk_load(tile, data + EITHER(2, 4), 128, &barrier);
    wait(&barrier);
}

// 1 x 32: it needs a multiple of 128
KERNEL(box_is_misaligned) {
    TILE(tile, 96);
    BARRIER(barrier, 1);
    make_map(flags, data, 1024);
    if (T == 0) arrive(&barrier, 256), load_box(tile + EITHER(16, 32), flags, 0, 0, &barrier);
    wait(&barrier);
}
