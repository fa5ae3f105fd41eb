// Stands in for TVM's CUDA runtime. The host function that TVM generated looks its callees up by name and calls them
// through three pointers, which the loader would fill in. The library keeps them to itself, and they lead here.

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MOST_DEVICES = 64, PORTABLE_CLUSTER = 8, MOST_AXES = 5 };

static int fail(const char* kind, const char* format, ...) {
  char message[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

// The driver is opened at the first call, so that the library links and loads without it.
#define EACH_DRIVER_FUNCTION(X) \
  X(cuInit)                     \
  X(cuGetErrorName)             \
  X(cuDeviceGet)                \
  X(cuDevicePrimaryCtxRetain)   \
  X(cuCtxPushCurrent)           \
  X(cuCtxPopCurrent)            \
  X(cuModuleLoadData)           \
  X(cuModuleGetFunction)        \
  X(cuFuncSetAttribute)         \
  X(cuMemAlloc)                 \
  X(cuMemcpyHtoD)               \
  X(cuStreamSynchronize)        \
  X(cuTensorMapEncodeTiled)     \
  X(cuLaunchKernelEx)
#define TEXT(name) #name
#define DECLARE(name) __typeof__(name)* name;
#define FIND(name) found = found && (driver.name = dlsym(library, TEXT(name)));
#define CHECKED(name, ...)                                                                                     \
  do {                                                                                                         \
    CUresult status = driver.name(__VA_ARGS__);                                                                \
    const char* reason = "an unknown error";                                                                   \
    if (status) driver.cuGetErrorName(status, &reason);                                                        \
    if (status) return fail("RuntimeError", #name " reports %s. The kernel is for " ARCHITECTURE ".", reason); \
  } while (0)

static struct {
  EACH_DRIVER_FUNCTION(DECLARE)
} driver;

typedef struct {
  pthread_mutex_t turn;
  CUcontext context;
  CUmodule module;
  CUfunction functions[KERNELS];
  int64_t shared_bytes[KERNELS];
  CUdeviceptr constants[CONSTANTS + 1];
} Gpu;

static Gpu gpus[MOST_DEVICES];
static int has_driver;
static _Thread_local int current;

static void open_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  int found = library != NULL;
  EACH_DRIVER_FUNCTION(FIND)
  for (int i = 0; i < MOST_DEVICES; i++) pthread_mutex_init(&gpus[i].turn, NULL);
  has_driver = found;
}

static int enter(Gpu* gpu) {
  if (!gpu->context) {
    CUdevice device;
    CHECKED(cuInit, 0);
    CHECKED(cuDeviceGet, &device, current);
    CHECKED(cuDevicePrimaryCtxRetain, &gpu->context, device);
  }
  CHECKED(cuCtxPushCurrent, gpu->context);
  return 0;
}

static int load(Gpu* gpu) {
  if (gpu->module) return 0;
  CUmodule module;
  CHECKED(cuModuleLoadData, &module, cubin);
  for (int i = 0; i < KERNELS; i++) CHECKED(cuModuleGetFunction, &gpu->functions[i], module, kernels[i].name);
  for (int i = 0; i < CONSTANTS; i++) {
    if (!constants[i].data) continue;
    size_t bytes = constants[i].value * constants[i].dtype.bits / 8;
    if (!gpu->constants[i]) CHECKED(cuMemAlloc, &gpu->constants[i], bytes ? bytes : 1);
    CHECKED(cuMemcpyHtoD, gpu->constants[i], constants[i].data, bytes);
  }
  CHECKED(cuStreamSynchronize, NULL);  // a copy may return before it has arrived
  gpu->module = module;
  return 0;
}

// Runs `action` with a GPU's primary context current, and its code and constants loaded.
static int on_gpu(int device, int (*action)(const Gpu*, void*), void* argument) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_driver);
  if (!has_driver) return fail("RuntimeError", "There is no CUDA driver, or it is too old.");
  if (device < 0 || device >= MOST_DEVICES) return fail("ValueError", "Only %d GPUs can be used.", MOST_DEVICES);
  Gpu* gpu = &gpus[current = device];
  pthread_mutex_lock(&gpu->turn);
  int status = enter(gpu);
  if (!status) {
    CUcontext left;
    status = load(gpu) ? -1 : action(gpu, argument);
    driver.cuCtxPopCurrent(&left);
  }
  pthread_mutex_unlock(&gpu->turn);
  return status;
}

// The descriptor, type, rank and address; the extents, strides, box and steps; and four modes.
static int encode_tensor_map(const TVMFFIAny* args) {
  const char* dtype = args[1].v_c_str;
  int rank = args[2].v_int64;
  const TVMFFIAny* next = args + 4;
  cuuint64_t extents[MOST_AXES], strides[MOST_AXES];
  cuuint32_t box[MOST_AXES], steps[MOST_AXES];
  if (args[1].type_index != kTVMFFIRawStr || (strcmp(dtype, "float16") && strcmp(dtype, "bfloat16"))) {
    return fail("RuntimeError", "A standalone kernel's tensor maps must be of 16-bit floats.");
  }
  for (int i = 0; i < rank; i++) extents[i] = next++->v_int64;
  for (int i = 1; i < rank; i++) strides[i - 1] = next++->v_int64;
  for (int i = 0; i < rank; i++) box[i] = next++->v_int64;
  for (int i = 0; i < rank; i++) steps[i] = next++->v_int64;
  CUtensorMapDataType type = dtype[0] == 'b' ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  CHECKED(cuTensorMapEncodeTiled, args[0].v_ptr, type, rank, args[3].v_ptr, extents, strides, box, steps,
          next[0].v_int64, next[1].v_int64, next[2].v_int64, next[3].v_int64);
  return 0;
}

// The kernel's parameters, and then its launch's sizes.
static int launch(const Kernel* kernel, const TVMFFIAny* args) {
  int count = strlen(kernel->params), index = kernel - kernels;
  union {
    int32_t narrow;
    float single;
    int64_t wide;
  } values[count + 1];
  void* params[count + 1];
  for (int i = 0; i < count; i++) {
    params[i] = kernel->params[i] == 'm' ? args[i].v_ptr : &values[i];
    values[i].wide = args[i].v_int64;
    if (kernel->params[i] == 'i') values[i].narrow = args[i].v_int64;
    if (kernel->params[i] == 'f') values[i].single = args[i].v_float64;
  }
  unsigned sizes[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 0};  // the grid, the block, the cluster, and shared memory
  for (int i = 0; kernel->sizes[i]; i++) {
    if (args[count + i].v_int64 > 0) sizes[kernel->sizes[i] - '0'] = args[count + i].v_int64;
  }
  Gpu* gpu = &gpus[current];
  CUfunction function = gpu->functions[index];
  unsigned cluster = sizes[6] * sizes[7] * sizes[8], used = 0;
  if (gpu->shared_bytes[index] <= sizes[9]) {
    CHECKED(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, sizes[9]);
    if (cluster > PORTABLE_CLUSTER) {
      CHECKED(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    }
    gpu->shared_bytes[index] = sizes[9] + 1;
  }
  CUlaunchAttribute attributes[3];
  if (cluster > 1) {
    attributes[used++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                             .value.clusterDim = {sizes[6], sizes[7], sizes[8]}};
  }
  if (kernel->starts_early) {
    attributes[used++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                             .value.programmaticStreamSerializationAllowed = 1};
  }
  if (kernel->cooperates) {
    attributes[used++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  }
  CUlaunchConfig config = {sizes[0],   sizes[1], sizes[2], sizes[3],
                           sizes[4],   sizes[5], sizes[9], TVMFFIEnvGetStream(kDLCUDA, current),
                           attributes, used};
  CHECKED(cuLaunchKernelEx, &config, function, params, NULL);
  return 0;
}

static const char set_device[] = "__tvm_set_device", encode[] = "runtime.cuTensorMapEncodeTiled";

static int look_up(void* library, const char* name, const void** callee) {
  *callee = !strcmp(name, set_device) ? set_device : !strcmp(name, encode) ? encode : NULL;
  for (int i = 0; i < KERNELS; i++) {
    if (!strcmp(name, kernels[i].name)) *callee = &kernels[i];
  }
  return *callee ? 0 : fail("RuntimeError", "%s needs TVM's runtime.", name);
}

static int call(const void* callee, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  return callee == set_device ? 0 : callee == encode ? encode_tensor_map(args) : launch(callee, args);
}

void* __TVMFFIEnvModLookupFromImports = look_up;
void* __TVMFFIFunctionCall = call;
void* __TVMFFIHandleInitOnce = TVMFFIHandleInitOnce;
