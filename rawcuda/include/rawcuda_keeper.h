/* Maps an entry of rawcuda's keeper into a C, C++ or CUDA program, or a MEX file. Linux only. Link with -lcuda.
 *
 *     rawcuda_entry matrix;
 *     if (rawcuda_attach(&matrix, "weights", RAWCUDA_READ_ONLY)) fail(matrix.error);
 *     kernel<<<grid, block>>>((const float*)matrix.data, matrix.shape[0]);
 *     rawcuda_detach(&matrix);
 *
 * This header uses the device's primary context, so it can be mixed with the runtime API. An entry has the same
 * address everywhere, so a process can have it attached only once at a time. The header speaks version 1 of the
 * keeper's protocol.
 */
#ifndef RAWCUDA_KEEPER_H
#define RAWCUDA_KEEPER_H

#include <cuda.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>
#ifndef SO_PEERCRED /* <sys/socket.h> hides this in strict C. */
#include <asm/socket.h>
#endif

enum { RAWCUDA_WRITABLE = 0, RAWCUDA_READ_ONLY = 1 };

/* An attached entry. */
typedef struct {
    void* data;       /* The device address of the array, or of the root of a tree. */
    size_t nbytes;    /* The size of the array, or of all nodes of a tree. */
    int ndim;
    size_t shape[64];
    char dtype[64];   /* The type as in a .npy header, such as "<f4", or "record" for a struct. */
    char order;       /* 'C' for row-major, or 'F' for column-major. */
    int is_tree;
    int device;       /* The device's ordinal in this process. */
    char error[512];  /* The reason why rawcuda_attach failed. */

    /* The remaining members are private. */
    int channel_, range_locks_;
    CUcontext context_;
    CUdevice handle_;
    CUdeviceptr reserved_;
    size_t reserved_bytes_, mapped_bytes_;
} rawcuda_entry;

/* Maps the named entry and fills in `entry`. `access` is RAWCUDA_WRITABLE or RAWCUDA_READ_ONLY.
 * Returns 0 on success. On failure it returns -1 and sets `entry->error`, and there is nothing to detach. */
static inline int rawcuda_attach(rawcuda_entry* entry, const char* name, int access);

/* Waits for the work of the primary context and of the current one, and then unmaps the entry, which stays kept.
 * A second call does nothing. */
static inline void rawcuda_detach(rawcuda_entry* entry);

/* ---- What follows is the implementation. ---- */

enum { RAWCUDA_MESSAGE_BYTES_ = 65536, RAWCUDA_SPARE_TRIES_ = 16, RAWCUDA_TIMEOUT_SECONDS_ = 30 };

static inline int rawcuda_fail_(rawcuda_entry* entry, const char* what, const char* why) {
    snprintf(entry->error, sizeof entry->error, "%.200s: %.300s", what, why);
    return -1;
}

static inline int rawcuda_check_(rawcuda_entry* entry, const char* call, CUresult status) {
    const char* name = "an unknown status";
    if (status == CUDA_SUCCESS) return 0;
    cuGetErrorName(status, &name);
    return rawcuda_fail_(entry, call, name ? name : "an unknown status");
}

/* Returns the text after a key in a JSON reply, or "" if the key is absent. A plain search is enough, because
 * quotes inside JSON strings are escaped, so an entry's name cannot be mistaken for a key. */
static inline const char* rawcuda_field_(const char* reply, const char* key) {
    char pattern[32];
    const char* found;
    snprintf(pattern, sizeof pattern, "\"%s\":", key);
    found = strstr(reply, pattern);
    return found ? found + strlen(pattern) : "";
}

static inline size_t rawcuda_number_(const char* reply, const char* key) {
    return (size_t)strtoull(rawcuda_field_(reply, key), NULL, 10);
}

static inline void rawcuda_text_(const char* reply, const char* key, char* text, size_t room) {
    const char* at = rawcuda_field_(reply, key);
    size_t length = 0;
    if (*at == '"') {
        for (++at; *at && *at != '"' && length + 1 < room; ++at) {
            if (*at == '\\' && (at[1] == '"' || at[1] == '\\')) ++at;
            text[length++] = *at;
        }
    }
    text[length] = 0;
}

/* Connects to the daemon and checks that it belongs to this user. Returns 0 or -1. */
static inline int rawcuda_connect_(rawcuda_entry* entry) {
    struct { int32_t process; uint32_t user, group; } peer;
    socklen_t length = sizeof peer;
    struct timeval timeout = {RAWCUDA_TIMEOUT_SECONDS_, 0};
    struct sockaddr_un address;
    const char* given = getenv("RAWCUDA_KEEPER");

    memset(&address, 0, sizeof address);
    address.sun_family = AF_UNIX;
    if (!given || !*given)
        snprintf(address.sun_path, sizeof address.sun_path, "/tmp/rawcuda-%u/keeper", (unsigned)geteuid());
    else if (strlen(given) < sizeof address.sun_path)
        strcpy(address.sun_path, given);
    else
        return rawcuda_fail_(entry, "RAWCUDA_KEEPER", "a socket's path has at most 107 bytes");

    entry->channel_ = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (entry->channel_ < 0) return rawcuda_fail_(entry, "socket", strerror(errno));
    /* Linux applies the send timeout to connect too. */
    setsockopt(entry->channel_, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (connect(entry->channel_, (struct sockaddr*)&address, sizeof address))
        return rawcuda_fail_(entry, address.sun_path,
                             errno == ENOENT || errno == ECONNREFUSED ? "no keeper is running" : strerror(errno));
    setsockopt(entry->channel_, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    if (getsockopt(entry->channel_, SOL_SOCKET, SO_PEERCRED, &peer, &length) || peer.user != geteuid())
        return rawcuda_fail_(entry, address.sun_path, "it is served by another user");
    return 0;
}

/* Sends the request in `message` and overwrites it with the reply. Returns the reply's first descriptor, or -1. */
static inline int rawcuda_ask_(rawcuda_entry* entry, char* message) {
    union { char bytes[CMSG_SPACE(2 * sizeof(int))]; size_t aligned; } rights;
    int descriptors[2] = {-1, -1};
    struct iovec part;
    struct msghdr header;
    struct cmsghdr* sent;
    ssize_t length;
    char why[300];
    time_t start = time(NULL);

    /* A failure is ignored, because a daemon that has disconnected may have sent its reason first. */
    (void)!send(entry->channel_, message, strlen(message), MSG_NOSIGNAL);
    part.iov_base = message;
    part.iov_len = RAWCUDA_MESSAGE_BYTES_;
    memset(&header, 0, sizeof header);
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = rights.bytes;
    header.msg_controllen = sizeof rights.bytes;
    do length = recvmsg(entry->channel_, &header, MSG_CMSG_CLOEXEC);
    while (length < 0 && errno == EINTR && time(NULL) - start < RAWCUDA_TIMEOUT_SECONDS_);
    if (length < 0 && (errno == EINTR || errno == EAGAIN))
        return rawcuda_fail_(entry, "the keeper did not answer", "timed out; check whether its daemon is suspended");
    if (length <= 0)
        return rawcuda_fail_(entry, "the keeper did not answer", length ? strerror(errno) : "it has ended");
    message[length] = 0;

    if ((sent = CMSG_FIRSTHDR(&header)))
        memcpy(descriptors, CMSG_DATA(sent),
               sent->cmsg_len >= CMSG_LEN(sizeof descriptors) ? sizeof descriptors : sizeof(int));
    if (descriptors[1] >= 0) close(descriptors[1]); /* This is a tree's layout, which C does not need. */
    if (descriptors[0] >= 0) return descriptors[0];
    rawcuda_text_(message, "message", why, sizeof why);
    return rawcuda_fail_(entry, "the keeper",
                         *why ? why : "this process has too many open files to receive a descriptor");
}

/* Asks for an entry, and leaves the reply in `message`. Returns the descriptor of its memory, or -1. */
static inline int rawcuda_get_(rawcuda_entry* entry, const char* name, char* message) {
    char* end = message + sprintf(message, "{\"op\":\"get\",\"id\":2,\"name\":\"");
    if (!name || strlen(name) > 4 * 255)
        return rawcuda_fail_(entry, "invalid name", "it must have 1 to 255 characters");
    for (; *name; ++name) {
        unsigned byte = (unsigned char)*name;
        end += sprintf(end, byte < 32 || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
    }
    strcpy(end, "\"}");
    return rawcuda_ask_(entry, message);
}

/* Copies the entry's shape, dtype, order and size from the reply. */
static inline void rawcuda_describe_(rawcuda_entry* entry, const char* reply) {
    const char* at = rawcuda_field_(reply, "shape");
    char order[2], *end;
    for (; (*at == '[' || *at == ',') && at[1] != ']' && entry->ndim < 64; at = end)
        entry->shape[entry->ndim++] = (size_t)strtoull(at + 1, &end, 10);
    rawcuda_text_(reply, "dtype", entry->dtype, sizeof entry->dtype);
    if (*entry->dtype == '[') strcpy(entry->dtype, "record");
    rawcuda_text_(reply, "order", order, sizeof order);
    entry->order = *order;
    entry->nbytes = rawcuda_number_(reply, "nbytes");
    entry->is_tree = *rawcuda_field_(reply, "is_tree") == 't';
}

/* Finds the entry's device by its UUID, since ordinals differ from one process to the next. Returns 0 or -1. */
static inline int rawcuda_find_device_(rawcuda_entry* entry, const char* reply) {
    char wanted[40], found[40], *end;
    int count = 0, i;
    CUuuid uuid;
    rawcuda_text_(reply, "device", wanted, sizeof wanted);
    if (rawcuda_check_(entry, "cuInit", cuInit(0)) ||
        rawcuda_check_(entry, "cuDeviceGetCount", cuDeviceGetCount(&count)))
        return -1;
    for (entry->device = 0; entry->device < count; ++entry->device) {
        if (cuDeviceGet(&entry->handle_, entry->device) || cuDeviceGetUuid_v2(&uuid, entry->handle_)) continue;
        for (i = 0, end = found; i < 16; ++i)
            end += sprintf(end, i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", (unsigned char)uuid.bytes[i]);
        if (!strcmp(found, wanted)) return 0;
    }
    return rawcuda_fail_(entry, "this process does not see the entry's device", wanted);
}

/* Reserves the entry's addresses. Returns 0 or -1. The driver treats the address as a hint, and prefers any gap
 * between its own reservations. So we keep each wrong reservation until the gaps are full, and then free them. */
static inline int rawcuda_reserve_(rawcuda_entry* entry, CUdeviceptr address, size_t nbytes) {
    size_t total = 0, count = 0, max_tries;
    CUdeviceptr* fillers;
    cuDeviceTotalMem(&total, entry->handle_);
    max_tries = total / nbytes + RAWCUDA_SPARE_TRIES_;
    if (!(fillers = (CUdeviceptr*)malloc(max_tries * sizeof *fillers)))
        return rawcuda_fail_(entry, "malloc", strerror(errno));
    while (count < max_tries && !entry->reserved_ && !cuMemAddressReserve(&fillers[count], nbytes, 0, address, 0)) {
        if (fillers[count] == address) entry->reserved_ = address;
        else ++count;
    }
    while (count) cuMemAddressFree(fillers[--count], nbytes);
    free(fillers);
    entry->reserved_bytes_ = nbytes;
    if (entry->reserved_) return 0;
    return rawcuda_fail_(entry, "the entry's address is taken in this process",
                         "if the entry is attached already, detach it first");
}

/* Imports the memory and maps it at the entry's address. A context must be current. Returns 0 or -1. */
static inline int rawcuda_map_(rawcuda_entry* entry, const char* reply, int descriptor, int access) {
    size_t mapped_bytes = rawcuda_number_(reply, "mapped_bytes");
    CUmemGenericAllocationHandle memory;
    CUmemAccessDesc grant;
    CUresult status;

    if (rawcuda_reserve_(entry, rawcuda_number_(reply, "address"), rawcuda_number_(reply, "reserved_bytes")))
        return -1;
    status = cuMemImportFromShareableHandle(&memory, (void*)(intptr_t)descriptor,
                                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (rawcuda_check_(entry, "cuMemImportFromShareableHandle", status)) return -1;
    status = cuMemMap(entry->reserved_, mapped_bytes, 0, memory, 0);
    cuMemRelease(memory);
    if (rawcuda_check_(entry, "cuMemMap", status)) return -1;
    entry->mapped_bytes_ = mapped_bytes;

    memset(&grant, 0, sizeof grant);
    grant.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    grant.location.id = entry->handle_;
    grant.flags = access == RAWCUDA_READ_ONLY ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    if (rawcuda_check_(entry, "cuMemSetAccess", cuMemSetAccess(entry->reserved_, mapped_bytes, &grant, 1))) return -1;
    entry->data = (void*)(uintptr_t)(entry->reserved_ + rawcuda_number_(reply, "offset"));
    return 0;
}

static inline int rawcuda_attach(rawcuda_entry* entry, const char* name, int access) {
    char* message = (char*)malloc(RAWCUDA_MESSAGE_BYTES_ + 1);
    int descriptor = -1, status = -1;
    CUcontext popped;

    memset(entry, 0, sizeof *entry);
    entry->channel_ = entry->range_locks_ = -1;
    if (!message) return rawcuda_fail_(entry, "malloc", strerror(errno));
    sprintf(message, "{\"op\":\"hello\",\"id\":1,\"version\":1,\"process\":%d}", (int)getpid());
    if (!rawcuda_connect_(entry) && (entry->range_locks_ = rawcuda_ask_(entry, message)) >= 0 &&
        (descriptor = rawcuda_get_(entry, name, message)) >= 0 && !rawcuda_find_device_(entry, message) &&
        !rawcuda_check_(entry, "cuDevicePrimaryCtxRetain",
                        cuDevicePrimaryCtxRetain(&entry->context_, entry->handle_)) &&
        !rawcuda_check_(entry, "cuCtxPushCurrent", cuCtxPushCurrent(entry->context_))) {
        rawcuda_describe_(entry, message);
        status = rawcuda_map_(entry, message, descriptor, access);
        cuCtxPopCurrent(&popped);
    }
    if (descriptor >= 0) close(descriptor);
    free(message);
    if (status) rawcuda_detach(entry);
    return status;
}

static inline void rawcuda_detach(rawcuda_entry* entry) {
    CUcontext popped;
    if (entry->context_) {
        /* After a failed attach no kernel can be using the memory, and a wait could invalidate a capture. */
        if (entry->data) cuCtxSynchronize(); /* This fails harmlessly if no context is current. */
        if (!cuCtxPushCurrent(entry->context_)) {
            if (entry->data) cuCtxSynchronize();
            if (entry->mapped_bytes_) cuMemUnmap(entry->reserved_, entry->mapped_bytes_);
            if (entry->reserved_) cuMemAddressFree(entry->reserved_, entry->reserved_bytes_);
            cuCtxPopCurrent(&popped);
        }
        cuDevicePrimaryCtxRelease(entry->handle_);
    }
    /* Descriptor 0 is skipped, so that detaching a zero-initialized entry does not close standard input. */
    if (entry->channel_ > 0) close(entry->channel_);
    if (entry->range_locks_ > 0) close(entry->range_locks_);
    entry->data = NULL;
    entry->context_ = NULL;
    entry->channel_ = entry->range_locks_ = -1;
}

#endif
