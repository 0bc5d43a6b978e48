// Kernels that store what they were passed.

struct __align__(2) __half { unsigned short bits; };
struct Particle { double mass; int id; char tag; };
enum Mode { SLOW, FAST };

template <typename T>
__global__ void echo(T* out, T value) { *out = value; }

#define ECHO(T) template __global__ void echo<T>(T*, T);
ECHO(bool) ECHO(signed char) ECHO(unsigned char) ECHO(short) ECHO(unsigned short) ECHO(int) ECHO(unsigned)
ECHO(long long) ECHO(unsigned long long) ECHO(__half) ECHO(float) ECHO(double)
ECHO(float2) ECHO(float3) ECHO(float4) ECHO(Particle) ECHO(Mode)

extern "C" __global__ void plain(long long* out, char a, short b, int c, long long d, float e, double f) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
    out[4] = __double_as_longlong(e), out[5] = __double_as_longlong(f);
}

extern "C" __global__ void plain_struct(Particle* out, Particle value) { *out = value; }

__global__ void nothing() {}
__global__ void store(int* out, int index, int value) { out[index] = value; }
__global__ void address_of(size_t* out, const void* pointer, size_t size) { out[0] = (size_t)pointer, out[1] = size; }
__global__ void first_of_rows(int* out, int** rows) { out[threadIdx.x] = rows[threadIdx.x][0]; }

__global__ void dimensions(unsigned* out) {
    unsigned shared_bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
    out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
    out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z, out[6] = shared_bytes;
}

__global__ void __launch_bounds__(64) narrow(int* out) { *out = blockDim.x; }
