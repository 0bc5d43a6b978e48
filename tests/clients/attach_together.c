/* Attaches the named 3 x 4 matrix, whose second element is 1, from several threads at once. */

#include <pthread.h>
#include <rawcuda_keeper.h>

static const char* name;
static int failures;

static void expect(int is_true) {
    if (!is_true) __atomic_add_fetch(&failures, 1, __ATOMIC_RELAXED);
}

static void attach(rawcuda_entry* entry, int access) {
    CUdevice device;
    CUcontext context;
    if (rawcuda_attach(entry, name, access)) exit(puts(entry->error));
    expect(!cuDeviceGet(&device, entry->device) && !cuDevicePrimaryCtxRetain(&context, device) && !cuCtxSetCurrent(context));
}

static void check_content(const rawcuda_entry* entry) {
    float value = 0;
    expect(!cuMemcpyDtoH(&value, (CUdeviceptr)(uintptr_t)entry->data + sizeof value, sizeof value) && value == 1);
}

static void* attach_repeatedly(void* is_reader) {
    rawcuda_entry entry;
    for (int round = 0; round < 5; ++round) {
        attach(&entry, is_reader ? RAWCUDA_READ_ONLY : RAWCUDA_WRITABLE);
        check_content(&entry);
        rawcuda_detach(&entry);
    }
    return NULL;
}

static void attach_on_threads(int readers) {
    pthread_t threads[4];
    for (int i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, attach_repeatedly, i < readers ? threads : NULL);
    for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
}

static void* fail_to_attach_writable(void* entry) {
    expect(rawcuda_attach(entry, name, RAWCUDA_WRITABLE) && strstr(((rawcuda_entry*)entry)->error, "another thread"));
    return NULL;
}

int main(int argc, char** argv) {
    static rawcuda_entry reader, writer;
    pthread_t other;
    float minus_one = -1;

    name = argv[argc - 1];
    attach_on_threads(4);
    attach_on_threads(0);

    /* A writer can come second only on the reader's thread, and the first attachment can go before it. */
    attach(&reader, RAWCUDA_READ_ONLY);
    pthread_create(&other, NULL, fail_to_attach_writable, &writer);
    pthread_join(other, NULL);
    attach(&writer, RAWCUDA_WRITABLE);
    expect(reader.data == writer.data);
    rawcuda_detach(&reader);
    attach_on_threads(2);
    puts("attached");
    fflush(stdout);
    getchar();
    expect(!cuMemcpyHtoD((CUdeviceptr)(uintptr_t)writer.data, &minus_one, sizeof minus_one));
    check_content(&writer);
    rawcuda_detach(&writer);
    printf("%d failures\n", failures);
    return 0;
}
