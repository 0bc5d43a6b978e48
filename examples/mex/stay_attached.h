/* Keeps a MEX file attached to a kept matrix from one call to the next. Each MEX file has its own copy of this. */

#include <mex.h>
#include <rawcuda_keeper.h>

static rawcuda_entry matrix;
static char matrix_name[256];
static CUcontext context;
static CUdevice device;
static CUmodule module; /* A MEX file that loads a module puts it here, and it is unloaded with the matrix. */

/* Raises an Octave error for a failed driver call. */
static void check(CUresult status) {
    const char* name = "an unknown status";
    if (status == CUDA_SUCCESS) return;
    cuGetErrorName(status, &name);
    mexErrMsgIdAndTxt("kept:driver", "the CUDA driver returned %s", name);
}

/* This runs at `clear mex` and at exit. The matrix stays in the keeper, and with any other MEX file that has it. */
static void detach(void) {
    rawcuda_detach(&matrix);
    if (module) cuModuleUnload(module);
    if (context) cuDevicePrimaryCtxRelease(device);
    module = NULL;
    context = NULL;
    *matrix_name = 0;
}

/* Attaches the matrix that an argument names, unless it is attached already, and makes its context current. */
static void attach(const mxArray* argument, int access) {
    char name[sizeof matrix_name];
    if (mxGetString(argument, name, sizeof name) || !*name)
        mexErrMsgIdAndTxt("kept:argument", "the first argument is the name of a kept matrix");
    if (strcmp(name, matrix_name)) {
        detach();
        mexAtExit(detach);
        if (rawcuda_attach(&matrix, name, access)) mexErrMsgIdAndTxt("kept:attach", "%s", matrix.error);
        if (matrix.ndim != 2 || matrix.order != 'F' || strcmp(matrix.dtype, "<f4"))
            mexErrMsgIdAndTxt("kept:argument", "%s is not a column-major matrix of singles", name);
        check(cuDeviceGet(&device, matrix.device));
        check(cuDevicePrimaryCtxRetain(&context, device));
        strcpy(matrix_name, name);
    }
    check(cuCtxSetCurrent(context));
}
