/* Just enough of a driver to map the CPU driver's entries into host memory, at their own addresses. */

#define _GNU_SOURCE
#include <cuda.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static _Atomic int holes = 2; /* as NVIDIA's does, it gives out some addresses of its own first */

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuGetErrorName(CUresult status, const char** name) { return *name = "A_STATUS", 0; }
CUresult cuDeviceGetCount(int* count) { return *count = 2, 0; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, 0; }
CUresult cuDeviceTotalMem(size_t* nbytes, CUdevice device) { return *nbytes = 1 << 30, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = (CUcontext)8, 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return 0; }
CUresult cuCtxPopCurrent(CUcontext* context) { return 0; }
CUresult cuCtxSynchronize(void) { return 0; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t nbytes) { return !memcpy(to, (void*)from, nbytes); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t nbytes) { return !memcpy((void*)to, from, nbytes); }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuMemAddressFree(CUdeviceptr address, size_t nbytes) { return munmap((void*)address, nbytes) != 0; }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return close(handle) != 0; }
CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) { return mprotect((void*)address, nbytes, PROT_NONE) != 0; }

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) { /* it lists them the other way round */
    memcpy(uuid->bytes, "rawcuda on a CP", 15);
    return uuid->bytes[15] = 1 - device, 0;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    *address = (CUdeviceptr)mmap(holes-- > 0 ? 0 : (void*)hint, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return (void*)*address == MAP_FAILED;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor, CUmemAllocationHandleType type) {
    return *handle = dup((long)descriptor), 0;
}

CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return mmap((void*)address, nbytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) == MAP_FAILED;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t nbytes, const CUmemAccessDesc* grant, size_t count) {
    return mprotect((void*)address, nbytes, grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_READ | PROT_WRITE) != 0;
}

/* The only kernel that the tests launch is the MEX example's `scale`. */
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)8, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) { return strcmp(name, "scale") != 0; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
    for (size_t i = 0; i < grid * block && i < *(size_t*)parameters[2]; ++i)
        (*(float**)parameters[0])[i] *= *(float*)parameters[1];
    return 0;
}
