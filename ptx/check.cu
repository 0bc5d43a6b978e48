// Debug mode adds this to a module, and passes the address of each global or generic access through it.
// rawcuda/debug/mode/watch.py fills these structs.
// nvrtc: -rdc=true

typedef unsigned long long u64;

// An access that begins in [low, high) must lie in [start, end). Reads and writes each have an end.
struct Range { u64 low, high, start, ends[2]; };
struct Table { const Range* ranges; u64 count; };

// In host memory, so that it can be read even after a fault.
struct Witness { u64 address, site; unsigned block[3], thread[3]; };

// As constexpr variables, these would become globals of the module.
enum : u64 { PASSED = 4, TABLES = 3, NEAR_NULL = 1ull << 20, BEYOND_ANY_MEMORY = 1ull << 57 };
enum Outcome { REFUSED, UNCHECKED };

struct __align__(32) Watch {
    u64 zeros[4], sink[4];  // what refused reads and writes get instead
    ulonglong2 passed[PASSED];  // the writable ranges that the arguments point into, which most accesses hit
    Table tables[TABLES];  // in order of precedence
    u64 counts[2];
    Witness* witnesses;
};

extern "C" {
__device__ Watch* __rawcuda_watch;
}

__device__ __forceinline__ void note(Watch* watch, Outcome outcome, u64 address, u64 site) {
    if (atomicAdd(&watch->counts[outcome], 1)) return;
    watch->witnesses[outcome] = {
        address, site, {blockIdx.x, blockIdx.y, blockIdx.z}, {threadIdx.x, threadIdx.y, threadIdx.z}};
    __threadfence_system();
}

__device__ __forceinline__ const Range* find(Table table, u64 address) {
    if (!table.count) return nullptr;
    const Range* range = table.ranges;
    for (unsigned count = table.count; count > 1; count -= count / 2)
        if (range[count / 2].low <= address) range += count / 2;
    return range->low <= address && address < range->high ? range : nullptr;
}

// Gives the address to use. The site's low byte is the alignment less one; then come two flags.
extern "C" __device__ u64 __rawcuda_check(u64 address, unsigned nbytes, u64 site) {
    bool writes = site & 0x100, is_generic = site & 0x200, is_aligned = !(address & site & 0xff);
    if (!nbytes || (is_generic && (__isShared((void*)address) || __isLocal((void*)address)))) return address;

    Watch* watch = __rawcuda_watch;
    if (is_aligned && address - NEAR_NULL < BEYOND_ANY_MEMORY) {
        for (int i = 0; i < PASSED; ++i) {
            ulonglong2 range = watch->passed[i];
            if (range.x <= address && address + nbytes <= range.y) return address;
        }
        const Range* range = nullptr;
#pragma unroll 1
        for (int i = 0; i < TABLES && !range; ++i) range = find(watch->tables[i], address);
        if (!range) {
            note(watch, UNCHECKED, address, site);
            return address;
        }
        if (range->start <= address && address + nbytes <= range->ends[writes]) return address;
    }
    note(watch, REFUSED, address, site);
    return (u64)(writes ? watch->sink : watch->zeros);
}
