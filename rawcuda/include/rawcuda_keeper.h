/* Maps an entry of rawcuda's keeper into a C, C++ or CUDA program, or a MEX file. Linux only. Link with -lcuda.
 *
 *     rawcuda_entry matrix;
 *     if (rawcuda_attach(&matrix, "weights", RAWCUDA_READ_ONLY)) fail(matrix.error);
 *     kernel<<<grid, block>>>((const float*)matrix.data, matrix.shape[0]);
 *     rawcuda_detach(&matrix);
 *
 * This header uses the device's primary context, so it can be mixed with the runtime API. Any number of threads,
 * libraries and MEX files can have an entry attached at once, and all get the same address. The header speaks
 * versions 1 and 2 of the keeper's protocol.
 */
#ifndef RAWCUDA_KEEPER_H
#define RAWCUDA_KEEPER_H

#include <cuda.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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
    char dtype[64];   /* The type as in a .npy header, such as "<f4". It is the name for a type such as
                         "bfloat16" or "float8_e4m3fn", and "record" for a struct. */
    char order;       /* 'C' for row-major, or 'F' for column-major. */
    int is_tree;
    int device;       /* The device's ordinal in this process. */
    char error[512];  /* The reason why rawcuda_attach failed. */

    /* The remaining members are private. */
    int channel_, range_locks_, is_writer_;
    CUcontext context_;
    CUdevice handle_;
    CUdeviceptr address_;
    struct rawcuda_slot_* slot_; /* This is set while the entry is counted there. */
    size_t reserved_bytes_, mapped_bytes_;
} rawcuda_entry;

/* Maps the named entry and fills in `entry`. `access` is RAWCUDA_WRITABLE or RAWCUDA_READ_ONLY.
 * Returns 0 on success. On failure it returns -1 and sets `entry->error`, and there is nothing to detach.
 * A writable attachment makes the memory writable in the whole process, until the last attachment ends. If it was
 * read-only so far, this waits for the device, and fails unless this thread made all its attachments. */
static inline int rawcuda_attach(rawcuda_entry* entry, const char* name, int access);

/* Does the same for one tensor of a model, which is an entry that was made from a mapping or a safetensors file. */
static inline int rawcuda_attach_tensor(rawcuda_entry* entry, const char* name, const char* tensor, int access);

/* Waits for the work of the primary context and of the current one, and then ends the attachment. The entry is
 * unmapped with the last one, and stays kept. A second call does nothing. */
static inline void rawcuda_detach(rawcuda_entry* entry);

/* ---- What follows is the implementation. ---- */

enum { RAWCUDA_MESSAGE_BYTES_ = 65536, RAWCUDA_SPARE_TRIES_ = 16, RAWCUDA_TIMEOUT_SECONDS_ = 30 };
enum { RAWCUDA_HELLO_ID_ = 1, RAWCUDA_GET_ID_ = 2, RAWCUDA_CONNECTION_TRIES_ = 3 };

/* A process can map an address only once, so its attachments of an entry have to be counted. Each MEX file has its
 * own copy of this header's variables, and can be unloaded. So the counts are in a table at a fixed host address,
 * with a slot for each address that an entry can start at. A table of another format must have another address. */
#define RAWCUDA_TABLE_ADDRESS_ UINT64_C(0x290000000000)
#define RAWCUDA_FIRST_ENTRY_ADDRESS_ UINT64_C(0x200000000000)
enum { RAWCUDA_SLOTS_ = 1 << 17, RAWCUDA_BYTES_PER_SLOT_ = 64 << 20 };

struct rawcuda_slot_ {
    uint64_t generation;
    uint32_t attachments, is_writable;
    uint64_t thread; /* This is the thread that made all the attachments, or 0 if several did. */
    uint64_t is_locked;
};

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

/* Closes two descriptors, of which either may be -1. */
static inline void rawcuda_close_both_(int descriptors[2]) {
    if (descriptors[0] >= 0) close(descriptors[0]);
    if (descriptors[1] >= 0) close(descriptors[1]);
    descriptors[0] = descriptors[1] = -1;
}

/* Receives one message and its descriptors. Returns its length, or what recvmsg does at a failure. */
static inline ssize_t rawcuda_receive_(int channel, char* message, int descriptors[2]) {
    union { char bytes[CMSG_SPACE(2 * sizeof(int))]; size_t aligned; } rights;
    struct iovec part;
    struct msghdr header;
    struct cmsghdr* sent;
    ssize_t length;
    time_t start = time(NULL);

    part.iov_base = message;
    part.iov_len = RAWCUDA_MESSAGE_BYTES_;
    memset(&header, 0, sizeof header);
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = rights.bytes;
    header.msg_controllen = sizeof rights.bytes;
    do length = recvmsg(channel, &header, MSG_CMSG_CLOEXEC);
    while (length < 0 && errno == EINTR && time(NULL) - start < RAWCUDA_TIMEOUT_SECONDS_);
    message[length > 0 ? length : 0] = 0;
    if (length > 0 && (sent = CMSG_FIRSTHDR(&header)))
        memcpy(descriptors, CMSG_DATA(sent), (sent->cmsg_len >= CMSG_LEN(2 * sizeof(int)) ? 2 : 1) * sizeof(int));
    return length;
}

/* Sends the request in `message` and overwrites it with the reply, which must bring a descriptor. Returns 0 or -1.
 * After a failure `message` is empty if the daemon closed the connection without a word. */
static inline int rawcuda_ask_(rawcuda_entry* entry, char* message, size_t id, int descriptors[2]) {
    ssize_t length;
    char why[300];

    /* A failure is ignored, because a daemon that has disconnected may have sent its reason first. */
    (void)!send(entry->channel_, message, strlen(message), MSG_NOSIGNAL);
    do { /* If the daemon is killed, its standby may repeat the reply to the request before this one. */
        rawcuda_close_both_(descriptors);
        length = rawcuda_receive_(entry->channel_, message, descriptors);
    } while (length > 0 && *rawcuda_field_(message, "id") && rawcuda_number_(message, "id") != id);

    if (length < 0 && (errno == EINTR || errno == EAGAIN)) {
        strcpy(message, "{}");
        return rawcuda_fail_(entry, "the keeper did not answer", "timed out; check whether its daemon is suspended");
    }
    if (length <= 0)
        return rawcuda_fail_(entry, "the keeper did not answer", length ? strerror(errno) : "it has ended");
    if (descriptors[0] >= 0) return 0;
    rawcuda_text_(message, "message", why, sizeof why);
    return rawcuda_fail_(entry, "the keeper",
                         *why ? why : "this process has too many open files to receive a descriptor");
}

/* Connects and says hello. Returns 0 or -1. A daemon that is killed as it accepts a connection loses that one. */
static inline int rawcuda_greet_(rawcuda_entry* entry, char* message) {
    int descriptors[2] = {-1, -1}, tries = 0, status;
    do {
        if (entry->channel_ >= 0) close(entry->channel_);
        entry->channel_ = -1;
        if (rawcuda_connect_(entry)) return -1;
        sprintf(message, "{\"op\":\"hello\",\"id\":%d,\"version\":1,\"newest_version\":2,\"process\":%d}",
                RAWCUDA_HELLO_ID_, (int)getpid());
        status = rawcuda_ask_(entry, message, RAWCUDA_HELLO_ID_, descriptors);
    } while (status && !*message && ++tries < RAWCUDA_CONNECTION_TRIES_);
    entry->range_locks_ = descriptors[0];
    return status;
}

/* Writes a JSON string, escaped just as a mapping's index has it, and returns its end. A byte can become six. */
static inline char* rawcuda_quote_(char* end, const char* text) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char* found;
    for (*end++ = '"'; *text; ++text) {
        if ((found = strchr(special, *text))) end += sprintf(end, "\\%c", letters[found - special]);
        else end += sprintf(end, (unsigned char)*text < 32 ? "\\u%04x" : "%c", (unsigned char)*text);
    }
    return end + sprintf(end, "\"");
}

/* Asks for an entry, and leaves the reply in `message`. Returns 0 or -1. */
static inline int rawcuda_get_(rawcuda_entry* entry, const char* name, char* message, int descriptors[2]) {
    char* end = message + sprintf(message, "{\"op\":\"get\",\"id\":%d,\"name\":", RAWCUDA_GET_ID_);
    if (!name || strlen(name) > 4 * 255)
        return rawcuda_fail_(entry, "invalid name", "it must have 1 to 255 characters");
    strcpy(rawcuda_quote_(end, name), "}");
    if (rawcuda_ask_(entry, message, RAWCUDA_GET_ID_, descriptors)) return -1;
    if (*rawcuda_field_(message, "offloaded") != 't') return 0;
    return rawcuda_fail_(entry, name, "it is offloaded to host memory; keeper.get in Python brings it back");
}

/* Copies an array's address, shape, dtype, order and size from a reply, or from its line in a mapping's index. */
static inline void rawcuda_describe_(rawcuda_entry* entry, const char* text) {
    const char* at = rawcuda_field_(text, "shape");
    char order[2], field[32] = "", *end;
    int length = 0;
    for (; (*at == '[' || *at == ',') && at[1] != ']' && entry->ndim < 64; at = end)
        entry->shape[entry->ndim++] = (size_t)strtoull(at + 1, &end, 10);
    rawcuda_text_(text, "dtype", entry->dtype, sizeof entry->dtype);
    if (*entry->dtype == '[') { /* A float that NumPy lacks is a record of one field, which is named after it. */
        int is_one_field = sscanf(entry->dtype, "[('%31[^']', '%*[<|]u%*[12]')]%n", field, &length) == 1 && length;
        int is_float = !strcmp(field, "bfloat16") || (!strncmp(field, "float", 5) && strstr(field, "_e"));
        strcpy(entry->dtype, is_one_field && is_float ? field : "record");
    }
    rawcuda_text_(text, "order", order, sizeof order);
    entry->order = *order;
    entry->nbytes = rawcuda_number_(text, "nbytes");
    entry->is_tree = *rawcuda_field_(text, "is_tree") == 't';
    entry->data = (void*)(uintptr_t)(entry->address_ + rawcuda_number_(text, "offset"));
}

/* Describes a tensor from a mapping's index, in which each has a line that starts with its name. Returns 0 or -1. */
static inline int rawcuda_describe_tensor_(rawcuda_entry* entry, int index_file, const char* tensor) {
    static const char format[] = "{\"format\":1,";
    off_t nbytes = lseek(index_file, 0, SEEK_END);
    void* mapped = nbytes > 0 ? mmap(NULL, (size_t)nbytes, PROT_READ, MAP_PRIVATE, index_file, 0) : MAP_FAILED;
    char *index, *line_start, *line;
    int status = 0;

    if (mapped == MAP_FAILED) return rawcuda_fail_(entry, "cannot read the model's index", strerror(errno));
    index = (char*)calloc((size_t)nbytes + 1, 1);
    line_start = (char*)malloc(6 * strlen(tensor) + 16);
    if (!index || !line_start) {
        status = rawcuda_fail_(entry, "malloc", strerror(errno));
    } else if (strncmp((char*)memcpy(index, mapped, (size_t)nbytes), format, sizeof format - 1)) {
        status = rawcuda_fail_(entry, "the model's index has a newer format", "compile with the newer header");
    } else {
        rawcuda_quote_(line_start + sprintf(line_start, "\n{\"name\":"), tensor);
        if ((line = strstr(index, line_start))) rawcuda_describe_(entry, line);
        else status = rawcuda_fail_(entry, "the model has no such tensor", tensor);
    }
    munmap(mapped, (size_t)nbytes);
    free(index);
    free(line_start);
    return status;
}

/* Fills in the public members from a reply, for the entry or, if `tensor` is not null, for that. Returns 0 or -1. */
static inline int rawcuda_choose_(rawcuda_entry* entry, const char* name, const char* tensor, const char* reply,
                                  int index_file) {
    int is_mapping = *rawcuda_field_(reply, "is_mapping") == 't';
    entry->address_ = rawcuda_number_(reply, "address");
    entry->reserved_bytes_ = rawcuda_number_(reply, "reserved_bytes");
    entry->mapped_bytes_ = rawcuda_number_(reply, "mapped_bytes");
    if (is_mapping && tensor) return rawcuda_describe_tensor_(entry, index_file, tensor);
    if (is_mapping) return rawcuda_fail_(entry, name, "it is a model; choose a tensor with rawcuda_attach_tensor");
    if (tensor) return rawcuda_fail_(entry, name, "it is not a model, so it has no tensors; use rawcuda_attach");
    rawcuda_describe_(entry, reply);
    return 0;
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
static inline int rawcuda_reserve_(rawcuda_entry* entry) {
    size_t total = 0, count = 0, nbytes = entry->reserved_bytes_, max_tries;
    int is_reserved = 0;
    CUdeviceptr* fillers;
    cuDeviceTotalMem(&total, entry->handle_);
    max_tries = total / nbytes + RAWCUDA_SPARE_TRIES_;
    if (!(fillers = (CUdeviceptr*)malloc(max_tries * sizeof *fillers)))
        return rawcuda_fail_(entry, "malloc", strerror(errno));
    while (count < max_tries && !is_reserved && !cuMemAddressReserve(&fillers[count], nbytes, 0, entry->address_, 0))
        if (!(is_reserved = fillers[count] == entry->address_)) ++count;
    while (count) cuMemAddressFree(fillers[--count], nbytes);
    free(fillers);
    if (is_reserved) return 0;
    return rawcuda_fail_(entry, "the entry's address is taken in this process",
                         "if Python or an older header has attached the entry, close or detach it there first");
}

/* Gives the device the access that an attachment asks for. Returns 0 or -1. */
static inline int rawcuda_set_access_(rawcuda_entry* entry) {
    CUmemAccessDesc grant;
    memset(&grant, 0, sizeof grant);
    grant.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    grant.location.id = entry->handle_;
    grant.flags = entry->is_writer_ ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
    return rawcuda_check_(entry, "cuMemSetAccess", cuMemSetAccess(entry->address_, entry->mapped_bytes_, &grant, 1));
}

static inline void rawcuda_unmap_(const rawcuda_entry* entry) {
    cuMemUnmap(entry->address_, entry->mapped_bytes_);
    cuMemAddressFree(entry->address_, entry->reserved_bytes_);
}

/* Imports the memory and maps it at the entry's address. Returns 0 or -1. */
static inline int rawcuda_map_(rawcuda_entry* entry, int descriptor) {
    CUmemGenericAllocationHandle memory;
    int status;

    if (rawcuda_reserve_(entry)) return -1;
    status = rawcuda_check_(entry, "cuMemImportFromShareableHandle",
                            cuMemImportFromShareableHandle(&memory, (void*)(intptr_t)descriptor,
                                                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    if (!status) {
        status = rawcuda_check_(entry, "cuMemMap", cuMemMap(entry->address_, entry->mapped_bytes_, 0, memory, 0));
        cuMemRelease(memory);
    }
    if (!status) status = rawcuda_set_access_(entry);
    if (status) rawcuda_unmap_(entry);
    return status;
}

/* Returns the table of attachments, which the first caller in the process maps, or null if its address is taken. */
static inline struct rawcuda_slot_* rawcuda_table_(void) {
    size_t nbytes = RAWCUDA_SLOTS_ * sizeof(struct rawcuda_slot_);
    void *wanted = (void*)(uintptr_t)RAWCUDA_TABLE_ADDRESS_, *mapped;
    char expected[64], line[256];
    int zeros = open("/dev/zero", O_RDONLY), is_ours = 0;
    FILE* maps;

    mapped = mmap(wanted, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, zeros, 0);
    if (zeros >= 0) close(zeros);
    if (mapped == wanted) return (struct rawcuda_slot_*)wanted;
    if (mapped != MAP_FAILED) munmap(mapped, nbytes);

    /* Something is there already. It is the table if it has the table's very size. */
    sprintf(expected, "%llx-%llx rw-p", (unsigned long long)RAWCUDA_TABLE_ADDRESS_,
            (unsigned long long)(RAWCUDA_TABLE_ADDRESS_ + nbytes));
    if (!(maps = fopen("/proc/self/maps", "r"))) return NULL;
    while (!is_ours && fgets(line, sizeof line, maps)) is_ours = !strncmp(line, expected, strlen(expected));
    fclose(maps);
    return is_ours ? (struct rawcuda_slot_*)wanted : NULL;
}

static inline void rawcuda_lock_(struct rawcuda_slot_* slot) {
    while (__atomic_exchange_n(&slot->is_locked, 1, __ATOMIC_ACQUIRE)) sched_yield();
}

static inline void rawcuda_unlock_(struct rawcuda_slot_* slot) {
    __atomic_store_n(&slot->is_locked, 0, __ATOMIC_RELEASE);
}

/* Makes a read-only mapping writable. Any use of the memory at that moment would ruin the context. Returns 0 or -1. */
static inline int rawcuda_make_writable_(rawcuda_entry* entry, int is_only_thread) {
    if (!is_only_thread)
        return rawcuda_fail_(entry, "another thread has the entry attached read-only",
                             "detach it there, or make the first attachment writable");
    return rawcuda_check_(entry, "cuCtxSynchronize", cuCtxSynchronize()) ? -1 : rawcuda_set_access_(entry);
}

/* Counts an attachment, and maps the entry if it is the first. A context must be current. Returns 0 or -1. */
static inline int rawcuda_join_(rawcuda_entry* entry, uint64_t generation, int descriptor) {
    uint64_t number = (entry->address_ - RAWCUDA_FIRST_ENTRY_ADDRESS_) / RAWCUDA_BYTES_PER_SLOT_;
    uint64_t thread = (uintptr_t)&errno; /* Each thread has one errno, which all libraries share. */
    int status = 0;
    struct rawcuda_slot_* slot = rawcuda_table_();

    if (!slot || number >= RAWCUDA_SLOTS_)
        return rawcuda_fail_(entry, "cannot map the table of attachments", "its address is taken in this process");
    rawcuda_lock_(slot += number);
    if (!slot->attachments)
        status = rawcuda_map_(entry, descriptor);
    else if (slot->generation != generation)
        status = rawcuda_fail_(entry, "the entry's address is taken in this process", "another keeper's entry has it");
    else if (entry->is_writer_ && !slot->is_writable)
        status = rawcuda_make_writable_(entry, slot->thread == thread);
    if (!status) {
        slot->generation = generation;
        slot->is_writable = entry->is_writer_ || (slot->attachments && slot->is_writable);
        slot->thread = !slot->attachments || slot->thread == thread ? thread : 0;
        slot->attachments += 1;
        entry->slot_ = slot;
    }
    rawcuda_unlock_(slot);
    return status;
}

/* Undoes rawcuda_join_. A context must be current, and the attachment's work must be done. */
static inline void rawcuda_leave_(rawcuda_entry* entry) {
    struct rawcuda_slot_* slot = entry->slot_;

    rawcuda_lock_(slot);
    if (!--slot->attachments) rawcuda_unmap_(entry);
    rawcuda_unlock_(slot);
    entry->slot_ = NULL;
}

static inline int rawcuda_attach(rawcuda_entry* entry, const char* name, int access) {
    return rawcuda_attach_tensor(entry, name, NULL, access);
}

static inline int rawcuda_attach_tensor(rawcuda_entry* entry, const char* name, const char* tensor, int access) {
    char* message = (char*)malloc(RAWCUDA_MESSAGE_BYTES_ + 1);
    int descriptors[2] = {-1, -1}, status = -1;
    CUcontext popped;

    memset(entry, 0, sizeof *entry);
    entry->channel_ = entry->range_locks_ = -1;
    entry->is_writer_ = access != RAWCUDA_READ_ONLY;
    if (!message) return rawcuda_fail_(entry, "malloc", strerror(errno));
    if (!rawcuda_greet_(entry, message) && !rawcuda_get_(entry, name, message, descriptors) &&
        !rawcuda_choose_(entry, name, tensor, message, descriptors[1]) && !rawcuda_find_device_(entry, message) &&
        !rawcuda_check_(entry, "cuDevicePrimaryCtxRetain",
                        cuDevicePrimaryCtxRetain(&entry->context_, entry->handle_)) &&
        !rawcuda_check_(entry, "cuCtxPushCurrent", cuCtxPushCurrent(entry->context_))) {
        status = rawcuda_join_(entry, rawcuda_number_(message, "generation"), descriptors[0]);
        cuCtxPopCurrent(&popped);
    }
    rawcuda_close_both_(descriptors);
    free(message);
    if (status) rawcuda_detach(entry);
    return status;
}

static inline void rawcuda_detach(rawcuda_entry* entry) {
    CUcontext popped;
    /* After a failed attach no kernel can be using the memory, and a wait could invalidate a capture. */
    if (entry->slot_) {
        int is_pushed;
        cuCtxSynchronize(); /* This fails harmlessly if no context is current. */
        is_pushed = !cuCtxPushCurrent(entry->context_);
        cuCtxSynchronize();
        rawcuda_leave_(entry);
        if (is_pushed) cuCtxPopCurrent(&popped);
    }
    if (entry->context_) cuDevicePrimaryCtxRelease(entry->handle_);
    /* Descriptor 0 is skipped, so that detaching a zero-initialized entry does not close standard input. */
    if (entry->channel_ > 0) close(entry->channel_);
    if (entry->range_locks_ > 0) close(entry->range_locks_);
    entry->data = NULL;
    entry->context_ = NULL;
    entry->channel_ = entry->range_locks_ = -1;
}

#endif
