// A CUDA driver and runtime whose memory is the host's, and whose kernels do nothing.
// FAKE_GPUS lists each GPU as "name,major,SMs,L2 MB,memory kHz,bus bits,SMs of a GPC;".
// Each context that starts is a line in the file FAKE_CONTEXTS: its process, and its GPU.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct { char name[80]; int major, sms, l2, khz, bits, gpc, started; } gpus[8];
static int count = -1;
static __thread int current = -1, outer;

CUresult cuInit(unsigned flags) {
  const char *rest = getenv("FAKE_GPUS"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (count < 0)
    for (count = 0; *rest && (!visible || *visible); count++, rest = strchr(rest, ';') + 1) {
      typeof(*gpus)* g = gpus + count;
      sscanf(rest, "%79[^,],%d,%d,%d,%d,%d,%d", g->name, &g->major, &g->sms, &g->l2, &g->khz, &g->bits, &g->gpc);
    }
  return count ? 0 : CUDA_ERROR_NO_DEVICE;
}

static int start(int device) {
  if (cuInit(0)) return CUDA_ERROR_NO_DEVICE;
  if (!gpus[device].started++) {
    FILE* log = fopen(getenv("FAKE_CONTEXTS"), "a");
    fprintf(log, "%d %d\n", getpid(), device);
    fclose(log);
  }
  return 0;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  typeof(*gpus)* g = gpus + device;
  int known[CU_DEVICE_ATTRIBUTE_MAX] = {
      [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = g->major,
      [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = g->sms,
      [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = g->l2 << 20,
      [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1980000,
      [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = g->khz,
      [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = g->bits,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 << 10,
      [CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK] = 1 << 10,
      [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 1 << 16,
  };
  return *value = known[which], 0;
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* launch) {
  int size = launch->attrs[0].value.clusterDim.x, gpc = gpus[current].gpc;
  return *clusters = gpus[current].sms / gpc * (gpc / size), size > gpc ? CUDA_ERROR_INVALID_CLUSTER_SIZE : 0;
}

CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, 0; }
CUresult cuDeviceGetName(char* name, int length, CUdevice device) { return strcpy(name, gpus[device].name), 0; }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return memset(uuid, device, sizeof *uuid), 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice d) { return *context = (CUcontext)(d + 1L), start(d); }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)(current + 1L), 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = (long)context - 1, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return outer = current, current = (long)context - 1, 0; }
CUresult cuCtxPopCurrent(CUcontext* context) { return current = outer, 0; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current, current < 0 ? CUDA_ERROR_INVALID_CONTEXT : 0; }
CUresult cuModuleLoadData(CUmodule* m, const void* image) { return *m = (CUmodule)8, memcmp(image, "\177ELF", 4) != 0; }
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) { return *f = (CUfunction)8, 0; }
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) { return *ms = 0.5, 0; }

int cudaGetDeviceCount(int* found) { return cuInit(0) ?: (*found = count, 0); }
int cudaGetDevice(int* device) { return *device = current < 0 ? 0 : current, cuInit(0); }
int cudaSetDevice(int device) { return start(current = device); }
int cudaDeviceGetAttribute(int* value, int which, int device) { return cuDeviceGetAttribute(value, which, device); }
int cudaMalloc(void** start, size_t bytes) { return posix_memalign(start, 256, bytes); }
int cudaFree(void* start) { return free(start), 0; }
int cudaMemcpyAsync(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

// Every other call succeeds.
static int nothing(void) { return 0; }
#define NOTHING(name) __asm__(".globl " #name "\n.set " #name ", nothing");
NOTHING(cudaMemGetInfo) NOTHING(cudaStreamSynchronize) NOTHING(cudaPeekAtLastError) NOTHING(cuModuleUnload)
NOTHING(cuFuncSetAttribute) NOTHING(cuTensorMapEncodeTiled) NOTHING(cuLaunchKernelEx) NOTHING(cuGetErrorName)
NOTHING(cuGetErrorString) NOTHING(cudaGetErrorName) NOTHING(cudaGetErrorString) NOTHING(cudaEventCreate)
NOTHING(cudaEventRecord) NOTHING(cudaEventDestroy) NOTHING(cudaEventSynchronize) NOTHING(cudaEventElapsedTime)
NOTHING(cudaStreamWaitEvent) NOTHING(cudaStreamCreate) NOTHING(cudaStreamCreateWithFlags) NOTHING(cudaStreamDestroy)
NOTHING(cudaMallocHost) NOTHING(cudaFreeHost) NOTHING(cudaMemcpyPeerAsync) NOTHING(cudaGetDeviceProperties)
NOTHING(cudaGetLastError) NOTHING(cudaGraphLaunch) NOTHING(cudaGraphInstantiate) NOTHING(cudaGraphDestroy)
NOTHING(cudaGraphExecDestroy) NOTHING(cudaStreamBeginCapture) NOTHING(cudaStreamEndCapture)

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  char later[99];
  void* self = dlopen("libcuda.so.1", RTLD_LAZY);
  snprintf(later, sizeof later, "%s_v2", name);
  return *found = dlsym(self, name) ?: dlsym(self, later) ?: (void*)nothing, 0;
}
