// A driver library that has only cuInit, cuDriverGetVersion and cuMemAlloc.

#include <string.h>

int cuDriverGetVersion(int* version) {
    *version = VERSION;
    return STATUS;
}

static int init(unsigned flags) { return flags; }

static int alloc(unsigned long long* address, size_t size) {
    *address = size;
    return 0;
}

int cuGetProcAddress_v2(const char* symbol, void** function, int version, unsigned long long flags, int* found) {
    if (version > VERSION) return 1;
    *function = !strcmp(symbol, "cuInit") ? (void*)init
              : !strcmp(symbol, "cuDriverGetVersion") ? (void*)cuDriverGetVersion
              : !strcmp(symbol, "cuMemAlloc") && version == 3020 ? (void*)alloc
              : 0;
    return 0;
}
