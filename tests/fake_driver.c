// A CUDA driver that runs nothing, and prints each launch. The variable named after a kernel has its parameters' sizes.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static unsigned long long allocated;
static int large_clusters, most_shared;

int cudaGetDevice(int* device) { return *device = 0; }
int cudaSetDevice(int device) { return 0; }
CUresult cuInit(unsigned flags) { return 0; }
CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = "CUDA_ERROR_INVALID_VALUE";
  return 0;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)8;
  return 0;
}
CUresult cuCtxPushCurrent(CUcontext context) { return 0; }
CUresult cuCtxPopCurrent(CUcontext* context) { return 0; }
CUresult cuStreamSynchronize(CUstream stream) { return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuDeviceGetName(char* name, int length, CUdevice device) { return 1; }
CUresult cuGetErrorString(CUresult status, const char** text) { return cuGetErrorName(status, text); }
CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) {
  *start = ++allocated << 36;
  return 0;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  unsigned long long sum = 0;
  for (size_t i = 0; i < bytes; i++) sum += (i + 1) * ((const unsigned char*)from)[i];
  printf("copy %llu %llu\n", to, sum);
  return 0;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return memcmp(image, "\177ELF", 4) != 0;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)strdup(name);
  return !getenv(name);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  *(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? &most_shared : &large_clusters) = value;
  return 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* start,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *map = (CUtensorMap){{type, rank, (cuuint64_t)start, extents[0], extents[1], strides[0], box[0], box[1], steps[0],
                        steps[1], interleave, swizzle, promotion, fill}};
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** params, void** extra) {
  printf("launch %s on %p: %u %u %u, %u %u %u, %u", (char*)function, c->hStream, c->gridDimX, c->gridDimY, c->gridDimZ,
         c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes);
  for (unsigned i = 0; i < c->numAttrs; i++) {
    unsigned size = c->attrs[i].value.clusterDim.x;
    printf(" %d=%u", c->attrs[i].id, size);
    if (size > 8 && !large_clusters) return 1;
  }
  char* sizes = getenv((char*)function);
  for (long size; (size = strtol(sizes, &sizes, 10)); params++) {
    printf(" ");
    for (long i = 0; i < size; i++) printf("%02x", ((unsigned char*)*params)[i]);
  }
  printf("\n");
  fflush(stdout);
  return c->sharedMemBytes > 48 << 10 && !most_shared;
}
