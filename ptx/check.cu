// The device functions that debug mode adds to a module. They run only when a check's fast test has failed.
// rawcuda/debug/mode/kernels/watch.py fills these structs, and rewrite/sites.py makes the codes of the sites.
// nvrtc: -rdc=true

typedef unsigned long long u64;

// As constexpr variables, these would become globals of the module.
enum : u64 { MAX_TABLES = 12, MAX_LEVELS = 4, NEAR_NULL = 1ull << 20, BEYOND_ANY_MEMORY = 1ull << 57 };
enum : u64 { ALIGNMENT_MASK = 0xff, KIND_SHIFT = 8, IS_GENERIC = 1 << 10, HAS_PARAMETER = 1 << 11 };
enum : u64 { WORD_SHIFT = 12, WORD_BITS = 7, PAGE_BITS = 15, PAGE_WORDS = (1 << PAGE_BITS) / 32, MAX_PROBES = 64 };
// A check returns one of these, or the address of a zone that allows the access.
enum : u64 { SKIP = 0, PROCEED = 1 };
// These stand in the place of a start or a size.
enum : u64 { UNKNOWN = ~0ull, IN_THE_HEAP = ~1ull };
enum Outcome { REFUSED, UNCHECKED };

// An access that begins in [key, high) must lie in [start, end). Reads and writes each have an end.
struct Zone { u64 key, high, start, ends[2]; };
// The object of a pointer argument. At each level of a view with gaps, the first `used` bytes of a row count.
struct Level { u64 pitch, used; };
struct Origin { u64 key, start, ends[2]; Level levels[MAX_LEVELS + 1]; };  // The last level has a pitch of 0.
template <class Entry> struct Table { const Entry* entries; u64 count; };

// This is in host memory, so that it can be read even after a fault.
struct Witness { u64 site, address, nbytes, origin, origin_bytes; unsigned block[3], thread[3]; };

// The shadow has a byte for each 16 of the heap: how many of them a block uses, or one of these marks.
enum : unsigned char { BEFORE_BLOCK = 0x20, AFTER_BLOCK = 0x40, FREED = 0x80 };
enum : u64 { GRANULE = 16, REDZONE_GRANULES = 2 };

struct Watch {
    // The device changes these.
    u64 counts[2], heap_low, heap_high, lost_accesses;
    // The host changes these.
    Witness* witnesses;
    volatile unsigned char* shadow;
    u64 shadow_mask;
    u64* page_keys;  // This hash table says which page and kind of access each bitmap is for.
    unsigned* page_bitmaps;
    u64 page_mask;
    Table<Origin> origins;
    u64 table_count;
    Table<Zone> tables[MAX_TABLES];  // The first table that knows an address decides.
};

extern "C" {
__device__ Watch* __rawcuda_watch;
}

// A kernel needs registers for these functions on top of its own, even if it never calls them, and more
// registers mean fewer resident threads. So they keep their arguments in local memory, and read every value
// through `volatile` at the moment when it is needed.
struct Arguments { u64 address, site, origin, size; unsigned nbytes; };
typedef volatile Arguments& Call;

// Hides where a pointer came from, or the compiler would put the arguments back into registers.
__device__ __forceinline__ Call in_memory(Arguments* arguments) {
    u64 address = __cvta_generic_to_local(arguments);
    asm volatile("" : "+l"(address)::"memory");
    return *(Arguments*)__cvta_local_to_generic(address);
}

__device__ __forceinline__ volatile Watch* watch() {
    volatile Watch* found = *(Watch* volatile*)&__rawcuda_watch;
    __builtin_assume(__isGlobal((void*)found));
    return found;
}

// Counts an access, and keeps the details of the first one.
__device__ __forceinline__ u64 note(Outcome outcome, Call call) {
    if (!atomicAdd((u64*)&watch()->counts[outcome], 1)) {
        volatile Witness* witness = &watch()->witnesses[outcome];
        witness->site = call.site, witness->address = call.address, witness->nbytes = call.nbytes;
        witness->origin = call.origin, witness->origin_bytes = call.size;
        witness->block[0] = blockIdx.x, witness->block[1] = blockIdx.y, witness->block[2] = blockIdx.z;
        witness->thread[0] = threadIdx.x, witness->thread[1] = threadIdx.y, witness->thread[2] = threadIdx.z;
        __threadfence_system();
    }
    return outcome == REFUSED ? SKIP : PROCEED;
}

// Returns the last entry whose key is at most `key`, or else the first entry. The table must not be empty.
template <class Entry> __device__ __forceinline__ const Entry* find(const Table<Entry>* table, u64 key) {
    const Entry* entry = table->entries;
    __builtin_assume(__isGlobal(entry));
#pragma unroll 1
    for (unsigned count = table->count; count > 1; count -= count / 2)
        if (entry[count / 2].key <= key) entry += count / 2;
    return entry;
}

// Returns value % divisor. The compiler's own 64-bit division needs many registers.
__device__ __forceinline__ u64 remainder_of(u64 value, u64 divisor) {
#pragma unroll 1
    for (int shift = __clzll(divisor) - __clzll(value); shift >= 0; --shift)
        if (value >= divisor << shift) value -= divisor << shift;
    return value;
}

template <class Entry> __device__ __forceinline__ bool is_inside(const Entry* entry, Call call) {
    if (call.address < entry->start) return false;
    return call.address + call.nbytes <= entry->ends[bool(call.site >> KIND_SHIFT & 3)];
}

__device__ __forceinline__ bool is_in_gap(const Origin* origin, Call call) {
    u64 offset = call.address - origin->start;
#pragma unroll 1
    for (const Level* level = origin->levels; level->pitch; ++level) {
        offset = remainder_of(offset, level->pitch);
        if (offset + call.nbytes > level->used) return true;
    }
    return false;
}

__device__ __forceinline__ volatile unsigned char& shadow_of(u64 address) {
    return watch()->shadow[address / GRANULE & watch()->shadow_mask];
}

// Returns the shadow of an address, or 0 if it is not known to be in the heap.
__device__ __forceinline__ unsigned heap_state(u64 address) {
    if (address < watch()->heap_low || address >= watch()->heap_high) return 0;
    return (watch()->heap_high - watch()->heap_low) / GRANULE <= watch()->shadow_mask ? shadow_of(address) : 0;
}

// Returns the zone of an address, or null. One that is UNKNOWN hides the older tables, but never the last one.
__device__ __forceinline__ const Zone* zone_of(u64 address) {
#pragma unroll 1
    for (unsigned i = 0; i < (unsigned)__rawcuda_watch->table_count; ++i) {
        const Zone* zone = find(&__rawcuda_watch->tables[i], address);
        if (address < zone->key || address >= zone->high) continue;
        if (zone->start != UNKNOWN) return zone;
        i = max(i, (unsigned)__rawcuda_watch->table_count - 2);
    }
    return nullptr;
}

// Checks an access to a variable, whose bounds the caller knows.
extern "C" __device__ u64 __rawcuda_check_range(u64 address, unsigned nbytes, u64 site, u64 start, u64 size) {
    u64 offset = address - start;
    if (!nbytes || (!(address & site & ALIGNMENT_MASK) && offset < size && offset + nbytes <= size)) return PROCEED;
    Arguments arguments = {address, site, start, size, nbytes};
    Call call = in_memory(&arguments);
    return note(REFUSED, call);
}

// Returns what __rawcuda_check does, except that SKIP has yet to be noted, and UNKNOWN means an unknown address.
__device__ __forceinline__ u64 decide(Call call) {
    if (!call.nbytes) return PROCEED;
    bool is_shared = call.site & IS_GENERIC && __isShared((void*)call.address);
    if (is_shared) call.size = 0;
    if (call.address & call.site & ALIGNMENT_MASK) return SKIP;
    if (is_shared) return call.site & HAS_PARAMETER || call.address + call.nbytes <= call.origin ? PROCEED : SKIP;
    if (call.site & IS_GENERIC && __isLocal((void*)call.address)) return PROCEED;
    if (call.address - NEAR_NULL >= BEYOND_ANY_MEMORY) return SKIP;

    if (call.site & HAS_PARAMETER && __rawcuda_watch->origins.count) {
        u64 key = call.origin << WORD_BITS | (call.site >> WORD_SHIFT & (1 << WORD_BITS) - 1);
        const Origin* origin = find(&__rawcuda_watch->origins, key);
        if (origin->key == key) return is_inside(origin, call) && !is_in_gap(origin, call) ? PROCEED : SKIP;
    }
    if (const Zone* zone = zone_of(call.address)) return is_inside(zone, call) ? (u64)zone : SKIP;

    unsigned state = heap_state(call.address);
    if (!state) return UNKNOWN;
    call.size = IN_THE_HEAP;
    if (state > GRANULE) return SKIP;
    state = heap_state(call.address + call.nbytes - 1);
    return state <= GRANULE && (call.address + call.nbytes - 1) % GRANULE < state ? PROCEED : SKIP;
}

// Checks an access to global memory, or a generic one. If the pointer came from a parameter, `origin` is that
// parameter's value. Otherwise it is the generic address at which the block's shared memory ends.
extern "C" __device__ u64 __rawcuda_check(u64 address, unsigned nbytes, u64 site, u64 origin) {
    Arguments arguments = {address, site, origin, UNKNOWN, nbytes};
    Call call = in_memory(&arguments);
    u64 result = decide(call);
    return result == SKIP || result == UNKNOWN ? note(result == SKIP ? REFUSED : UNCHECKED, call) : result;
}

// Marks the bytes of an access in the launch's footprint, which has a bitmap for each page and kind of access.
extern "C" __device__ void __rawcuda_record(u64 address, unsigned nbytes, u64 site) {
    Watch* watch = __rawcuda_watch;
    if (!watch->page_keys || (site & IS_GENERIC && !__isGlobal((void*)address))) return;
    u64 kind = site >> KIND_SHIFT & 3, mask = watch->page_mask;
#pragma unroll 1
    for (u64 end = address + nbytes; address < end; address = (address | 31) + 1) {
        // Neighbouring pages get neighbouring bitmaps, so that the host can fetch them in a few copies.
        u64 page = address >> PAGE_BITS, key = page << 2 | kind, slot = page + kind * (mask / 3), found = 0;
#pragma unroll 1
        for (unsigned probe = 0; probe < MAX_PROBES && found != key; ++probe) {
            slot = (slot + probe * 0x9e3779b1ull) & mask;
            found = ((volatile u64*)watch->page_keys)[slot];
            if (!found && !(found = atomicCAS(&watch->page_keys[slot], 0, key))) found = key;
        }
        if (found != key) {
            watch->lost_accesses = 1;
            return;
        }
        unsigned count = min(end - address, 32ull), bits = ~0u >> (32 - count) << address % 32;
        unsigned* word = &watch->page_bitmaps[slot * PAGE_WORDS + address / 32 % PAGE_WORDS];
        if (bits & ~*word) atomicOr(word, bits);
    }
}

// A block starts where the system's malloc put it, so that code without checks can free it.
extern "C" __device__ void* __rawcuda_malloc(u64 nbytes) {
    Watch* watch = __rawcuda_watch;
    if (!watch->shadow || nbytes - 1 >= BEYOND_ANY_MEMORY) return malloc(nbytes);
    u64 padded = ((nbytes - 1) / GRANULE + 1 + REDZONE_GRANULES) * GRANULE, block = (u64)malloc(padded);
    if (!block) return nullptr;
    shadow_of(block - 1) = BEFORE_BLOCK;
#pragma unroll 1
    for (u64 offset = 0; offset < padded; offset += GRANULE)
        shadow_of(block + offset) = offset < nbytes ? min(nbytes - offset, (u64)GRANULE) : AFTER_BLOCK;
    atomicMin(&watch->heap_low, block - GRANULE);
    atomicMax(&watch->heap_high, block + padded);
    __threadfence();
    return (void*)block;
}

extern "C" __device__ void __rawcuda_free(u64 block, u64 site) {
    if (unsigned state = heap_state(block)) {
        bool is_start = block % GRANULE == 0 && shadow_of(block - 1) & (BEFORE_BLOCK | AFTER_BLOCK);
        if (state > GRANULE || !is_start) {
            Arguments arguments = {block, site, 0, IN_THE_HEAP, 0};
            Call call = in_memory(&arguments);
            note(REFUSED, call);
            return;
        }
#pragma unroll 1
        for (u64 address = block; shadow_of(address) - 1u < GRANULE; address += GRANULE)
            shadow_of(address) |= FREED;
        __threadfence();
    }
    free((void*)block);
}
