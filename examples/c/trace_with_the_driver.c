/* Prints the trace of a kept float32 matrix, with the driver API alone.
 *     cc -I "$(rawcuda path include)" -I /usr/local/cuda/include trace_with_the_driver.c -lcuda -o trace
 */

#include <rawcuda_keeper.h>

int main(int argc, char** argv) {
    rawcuda_entry matrix;
    CUdevice device;
    CUcontext context;
    double trace = 0;
    size_t i, step;

    if (argc != 2) return fprintf(stderr, "usage: %s NAME\n", argv[0]), 2;
    if (rawcuda_attach(&matrix, argv[1], RAWCUDA_READ_ONLY)) return fprintf(stderr, "%s\n", matrix.error), 1;
    if (matrix.ndim != 2 || strcmp(matrix.dtype, "<f4")) return fprintf(stderr, "it is no float32 matrix\n"), 1;
    if (cuDeviceGet(&device, matrix.device) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxPushCurrent(context))
        return 1;

    step = matrix.shape[matrix.order == 'C'] + 1;
    for (i = 0; i < matrix.shape[0] && i < matrix.shape[1]; ++i) {
        float value;
        if (cuMemcpyDtoH(&value, (CUdeviceptr)(uintptr_t)((float*)matrix.data + i * step), sizeof value)) return 1;
        trace += value;
    }
    printf("the %zu x %zu matrix at %p has trace %g\n", matrix.shape[0], matrix.shape[1], matrix.data, trace);
    rawcuda_detach(&matrix);
    return 0;
}
