// Rows of a table, reached in different ways.

#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

// Through a table of pointers. One thread a row.
__global__ void sum_rows(int* sums, int** rows, const int* lengths, int count) {
    int row = THREAD, sum = 0;
    if (row >= count) return;
    for (int i = 0; i < lengths[row]; ++i) sum += rows[row][i];
    sums[row] = sum;
}

// Through offsets into one buffer. One thread a row.
__global__ void sum_flat_rows(int* sums, const int* values, const long long* offsets, int count) {
    int row = THREAD, sum = 0;
    if (row >= count) return;
    for (long long i = offsets[row]; i < offsets[row + 1]; ++i) sum += values[i];
    sums[row] = sum;
}

// Sorts pointers to rows by the rows' first three columns, and moves no row. Launch with one block.
__global__ void sort_rows(int** rows, int count) {
    // A bitonic network in which every comparison faces the same way, so any count will do.
    for (int run = 2; run / 2 < count; run *= 2) {
        for (int mask = run - 1, gap = run / 2; gap > 0; mask = gap /= 2) {
            for (int low = threadIdx.x; low < count; low += blockDim.x) {
                int high = low ^ mask;
                if (high <= low || high >= count) continue;
                int *a = rows[low], *b = rows[high];
                int column = a[0] != b[0] ? 0 : a[1] != b[1] ? 1 : 2;
                if (b[column] < a[column]) rows[low] = b, rows[high] = a;
            }
            __syncthreads();
        }
    }
}

// Through a pitch, in elements: one thread a row, and one thread an element.
__global__ void bump_by_row(float* matrix, int columns, size_t pitch) {
    for (int column = 0; column < columns; ++column) matrix[THREAD * pitch + column] += 1;
}

__global__ void bump_by_element(float* matrix, int columns, size_t pitch) {
    if (threadIdx.x < columns) matrix[(blockIdx.x * blockDim.y + threadIdx.y) * pitch + threadIdx.x] += 1;
}
