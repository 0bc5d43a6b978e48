/* pointer = scale_column (name, column, factor)
 * Multiplies one column of a kept matrix on the device, and returns the column's device pointer as a uint64. */

#include "stay_attached.h"

/* This is `x[i] *= factor` for each i below n. */
static const char ptx[] =
    ".version 7.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry scale(.param .u64 x, .param .f32 factor, .param .u64 n) {\n"
    "    .reg .pred %is_outside; .reg .u32 %block, %thread; .reg .u64 %i, %n, %x; .reg .f32 %value, %factor;\n"
    "    ld.param.u64 %x, [x]; ld.param.f32 %factor, [factor]; ld.param.u64 %n, [n];\n"
    "    mov.u32 %block, %ctaid.x; mov.u32 %thread, %tid.x; cvt.u64.u32 %i, %thread;\n"
    "    mad.wide.u32 %i, %block, 256, %i;\n"
    "    setp.ge.u64 %is_outside, %i, %n; @%is_outside ret;\n"
    "    mad.lo.u64 %x, %i, 4, %x;\n"
    "    ld.f32 %value, [%x]; mul.f32 %value, %value, %factor; st.f32 [%x], %value;\n"
    "    ret;\n"
    "}\n";

void mexFunction(int result_count, mxArray* results[], int argument_count, const mxArray* arguments[]) {
    CUfunction scale;
    double column;
    float factor, *pointer;
    void* parameters[] = {&pointer, &factor, &matrix.shape[0]};

    if (result_count > 1 || argument_count != 3 || !mxIsScalar(arguments[1]) || !mxIsScalar(arguments[2]))
        mexErrMsgIdAndTxt("kept:argument", "call it as pointer = scale_column (name, column, factor)");
    attach(arguments[0], RAWCUDA_WRITABLE);
    column = mxGetScalar(arguments[1]);
    factor = (float)mxGetScalar(arguments[2]);
    if (!(column >= 1 && column <= matrix.shape[1]) || column != (size_t)column)
        mexErrMsgIdAndTxt("kept:argument", "%s has no column %g", matrix_name, column);
    pointer = (float*)matrix.data + ((size_t)column - 1) * matrix.shape[0];

    if (!module) check(cuModuleLoadData(&module, ptx));
    check(cuModuleGetFunction(&scale, module, "scale"));
    check(cuLaunchKernel(scale, (unsigned)(matrix.shape[0] / 256 + 1), 1, 1, 256, 1, 1, 0, NULL, parameters, NULL));

    results[0] = mxCreateNumericMatrix(1, 1, mxUINT64_CLASS, mxREAL);
    *(uint64_t*)mxGetData(results[0]) = (uintptr_t)pointer;
}
