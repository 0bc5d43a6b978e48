/* values = read_column (name, pointer)
 * Returns the column of a kept matrix at a device pointer that another MEX function has returned. */

#include "stay_attached.h"

void mexFunction(int result_count, mxArray* results[], int argument_count, const mxArray* arguments[]) {
    uint64_t pointer, offset, column_bytes;

    if (result_count > 1 || argument_count != 2 || !mxIsUint64(arguments[1]) || !mxIsScalar(arguments[1]))
        mexErrMsgIdAndTxt("kept:argument", "call it as values = read_column (name, pointer), with a uint64 pointer");
    attach(arguments[0], RAWCUDA_READ_ONLY);
    pointer = *(const uint64_t*)mxGetData(arguments[1]);
    offset = pointer - (uintptr_t)matrix.data;
    column_bytes = matrix.shape[0] * sizeof(float);
    if (offset >= matrix.nbytes || offset % column_bytes)
        mexErrMsgIdAndTxt("kept:argument", "the pointer is not that of a column of %s", matrix_name);

    /* This copy is on the default stream, so it comes after the other MEX function's kernels. */
    results[0] = mxCreateNumericMatrix((mwSize)matrix.shape[0], 1, mxSINGLE_CLASS, mxREAL);
    check(cuMemcpyDtoH(mxGetData(results[0]), pointer, column_bytes));
}
