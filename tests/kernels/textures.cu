// Kernels that use textures and surfaces. Each thread has three coordinates in `at`, with x first.

template <typename T> __device__ T sample_as(cudaTextureObject_t texture, int dimensions, const float* at) {
    switch (dimensions) {
        case 0: return tex1Dfetch<T>(texture, (int)at[0]);
        case 1: return tex1D<T>(texture, at[0]);
        case 2: return tex2D<T>(texture, at[0], at[1]);
        default: return tex3D<T>(texture, at[0], at[1], at[2]);
    }
}

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void sample(cudaTextureObject_t texture, int dimensions, const float* at, float4* out) {
    out[thread_index()] = sample_as<float4>(texture, dimensions, at + 3 * thread_index());
}

__global__ void sample_integers(cudaTextureObject_t texture, int dimensions, const float* at, int4* out) {
    out[thread_index()] = sample_as<int4>(texture, dimensions, at + 3 * thread_index());
}

// With one level, neither a level of detail nor a gradient changes what is read.
__global__ void sample_levels(cudaTextureObject_t texture, int, const float* at, float4* out) {
    const float x = at[3 * thread_index()], y = at[3 * thread_index() + 1];
    const float2 gradient = make_float2(3, 0.5f);
    out[thread_index()] = make_float4(tex2DLod<float>(texture, x, y, 0), tex2DLod<float>(texture, x, y, 2.5f),
                                      tex2DGrad<float>(texture, x, y, gradient, gradient), 0);
}

__global__ void gather(cudaTextureObject_t texture, int, const float* at, float4* out) {
    out[thread_index()] = tex2Dgather<float4>(texture, at[3 * thread_index()], at[3 * thread_index() + 1], 1);
}

__global__ void sample_table(const cudaTextureObject_t* textures, float* out) {
    out[threadIdx.x] = tex1D<float>(textures[threadIdx.x], 0.5f);
}

__global__ void measure(cudaTextureObject_t texture, cudaSurfaceObject_t surface, unsigned* out) {
    asm("txq.width.b32 %0, [%1];" : "=r"(out[0]) : "l"(texture));
    asm("txq.height.b32 %0, [%1];" : "=r"(out[1]) : "l"(texture));
    asm("txq.depth.b32 %0, [%1];" : "=r"(out[2]) : "l"(texture));
    asm("suq.width.b32 %0, [%1];" : "=r"(out[3]) : "l"(surface));
    asm("suq.height.b32 %0, [%1];" : "=r"(out[4]) : "l"(surface));
    asm("suq.depth.b32 %0, [%1];" : "=r"(out[5]) : "l"(surface));
}

// Stores `values` at the coordinates if `writes`, and loads them from there otherwise. The x counts values.
template <typename T, cudaSurfaceBoundaryMode mode>
__device__ void move(cudaSurfaceObject_t surface, int dimensions, bool writes, const int* at, void* values) {
    T& value = ((T*)values)[thread_index()];
    at += 3 * thread_index();
    const int x = at[0] * (int)sizeof(T);
    if (dimensions == 1) writes ? surf1Dwrite(value, surface, x, mode) : surf1Dread(&value, surface, x, mode);
    if (dimensions == 2)
        writes ? surf2Dwrite(value, surface, x, at[1], mode) : surf2Dread(&value, surface, x, at[1], mode);
    if (dimensions == 3)
        writes ? surf3Dwrite(value, surface, x, at[1], at[2], mode)
               : surf3Dread(&value, surface, x, at[1], at[2], mode);
}

#define MOVE(name, T, mode)                                                                                \
    __global__ void name(cudaSurfaceObject_t surface, int dimensions, bool writes, const int* at, void* values) { \
        move<T, mode>(surface, dimensions, writes, at, values);                                            \
    }
MOVE(move_1_zero, unsigned char, cudaBoundaryModeZero)
MOVE(move_2_clamp, short, cudaBoundaryModeClamp)
MOVE(move_4_trap, float, cudaBoundaryModeTrap)
MOVE(move_4_zero, uchar4, cudaBoundaryModeZero)
MOVE(move_8_clamp, long long, cudaBoundaryModeClamp)
MOVE(move_16_zero, float4, cudaBoundaryModeZero)

extern "C" __global__ void first_texel(cudaTextureObject_t texture, float* out) {
    *out = tex1D<float>(texture, 0.5f);
}
