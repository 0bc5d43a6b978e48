/* Says what the header makes of each entry that is named. NAME=TENSOR names one tensor of a model. */

#include <rawcuda_keeper.h>

int main(int argc, char** argv) {
    static rawcuda_entry entry;
    int i, axis, first_free = dup(1);
    close(first_free);
    rawcuda_detach(&entry);
    for (i = 1; i < argc; ++i) {
        char* tensor = strchr(argv[i], '=');
        if (tensor) *tensor++ = 0;
        if (tensor ? rawcuda_attach_tensor(&entry, argv[i], tensor, RAWCUDA_READ_ONLY)
                   : rawcuda_attach(&entry, argv[i], RAWCUDA_WRITABLE)) {
            puts(entry.error);
            continue;
        }
        printf("%p %zu %s %c tree=%d device=%d", entry.data, entry.nbytes, entry.dtype, entry.order, entry.is_tree, entry.device);
        for (axis = 0; axis < entry.ndim; ++axis) printf(" %zu", entry.shape[axis]);
        puts("");
        rawcuda_detach(&entry);
        rawcuda_detach(&entry);
    }
    return dup(1) != first_free;
}
