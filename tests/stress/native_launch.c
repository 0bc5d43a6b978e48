/* Stands in for the two driver functions that the accelerator calls itself. It runs no kernel. */

#include <stdatomic.h>
#include <string.h>

/* This has the layout of the start of CUlaunchConfig. */
typedef struct {
    unsigned sizes[7];
    void* stream;
} Config;

/* The test sets these. `argument_bytes` ends with a zero. */
unsigned long long context_id;
int argument_bytes[257], next_status;

/* Each launch sets these. The arguments lie one after another. */
atomic_llong launches;
_Thread_local Config last_config;
_Thread_local char last_arguments[4096];

const Config* get_last_config(void) { return &last_config; }
const char* get_last_arguments(void) { return last_arguments; }

int cuCtxGetId(void* context, unsigned long long* id) {
    *id = context_id;
    return !context;
}

int cuLaunchKernelEx(const Config* config, void* function, void** arguments, void** extra) {
    int status = next_status, offset = 0;
    if (status) {
        next_status = 0;
        return status;
    }
    last_config = *config;
    for (int i = 0; argument_bytes[i]; offset += argument_bytes[i++])
        memcpy(last_arguments + offset, arguments[i], (size_t)argument_bytes[i]);
    launches++;
    return !function || extra;
}
