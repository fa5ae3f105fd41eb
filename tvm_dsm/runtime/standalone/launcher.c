// The functions of a standalone export. tables.h, which is generated, describes the kernel.

#include <cuda.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

typedef struct {
  const char* name;
  const char* params;  // a letter each: i for 32-bit integers, f for floats, m for tensor maps, w for 64 bits
  const char* sizes;   // a digit each: where a size goes in the launch
  int starts_early, cooperates;
} Kernel;

typedef struct {
  const char* data;  // none for a number
  int64_t value;     // the number, or the array's length
  DLDataType dtype;
} Constant;

typedef struct {
  const char *name, *expected;
  int rank;              // -1 for a number
  const int64_t* shape;  // -n stands for the nth extent that is known only at the call
  DLDataType dtype;
  int is_written;
} Param;

#include "tables.h"
#include "driver.c"

enum { ARGUMENTS = CONSTANTS + PARAMS + SCRATCH, SCRATCH_ALIGNMENT = 256 };

typedef struct {
  TVMFFIAny args[ARGUMENTS];
  DLTensor arrays[ARGUMENTS];
  int64_t extents[EXTENTS + 1], scratch_shapes[SCRATCH + 1][MOST_RANK];
  int64_t workspace_bytes;
  int device;
} Call;

int __tvm_ffi_main(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);

static const DLTensor* array_of(const TVMFFIAny* value) {
  if (value->type_index == kTVMFFITensor) return (const DLTensor*)((const char*)value->v_obj + sizeof(TVMFFIObject));
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

static uintptr_t start_of(const DLTensor* array) { return (uintptr_t)array->data + array->byte_offset; }

static int64_t bytes_of(const DLTensor* array) {
  int64_t bytes = (array->dtype.bits + 7) / 8;
  for (int i = 0; i < array->ndim; i++) bytes *= array->shape[i];
  return bytes;
}

static int is_plain(const DLTensor* array, int device) {
  int64_t stride = 1;
  if (array->device.device_type != kDLCUDA || array->device.device_id != device) return 0;
  if (!bytes_of(array)) return 1;
  for (int i = array->ndim - 1; i >= 0; stride *= array->shape[i--]) {
    if (array->strides && array->shape[i] > 1 && array->strides[i] != stride) return 0;
  }
  return start_of(array) % ALIGNMENT == 0;
}

static int overlap(const DLTensor* a, const DLTensor* b) {
  return start_of(a) < start_of(b) + bytes_of(b) && start_of(b) < start_of(a) + bytes_of(a);
}

static int matches(const Param* param, const DLTensor* array, int64_t* extents) {
  if (!array || array->ndim != param->rank || memcmp(&array->dtype, &param->dtype, sizeof(DLDataType))) return 0;
  for (int i = 0; i < param->rank; i++) {
    int64_t wanted = param->shape[i];
    if (wanted < 0 && extents[-wanted] < 0) extents[-wanted] = array->shape[i];
    if (array->shape[i] != (wanted < 0 ? extents[-wanted] : wanted)) return 0;
  }
  return 1;
}

static void pass(Call* call, int position, uintptr_t start, int rank, const int64_t* shape, DLDataType dtype) {
  call->arrays[position] = (DLTensor){(void*)start, {kDLCUDA, call->device}, rank, dtype, (int64_t*)shape};
  call->args[position] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &call->arrays[position]};
}

// Checks the caller's arguments, and lays the scratch arrays out in a workspace at address 0.
static int bind(Call* call, const TVMFFIAny* args) {
  *call = (Call){.device = -1};
  memset(call->extents, -1, sizeof call->extents);
  for (int i = 0; i < PARAMS; i++) {
    const Param* param = &params[i];
    const DLTensor* array = array_of(&args[i]);
    call->args[CONSTANTS + i] = args[i];
    if (param->rank < 0) continue;
    if (!matches(param, array, call->extents))
      return fail("ValueError", "%s must be %s.", param->name, param->expected);
    if (call->device < 0) call->device = array->device.device_id;
    if (!is_plain(array, call->device)) {
      return fail("ValueError", "%s must be contiguous, aligned to %d bytes, and on one GPU with the other arrays.",
                  param->name, ALIGNMENT);
    }
    pass(call, CONSTANTS + i, start_of(array), array->ndim, array->shape, array->dtype);
    for (int j = 0; j < i; j++) {
      if ((param->is_written || params[j].is_written) && overlap(array, &call->arrays[CONSTANTS + j])) {
        return fail("ValueError", "%s overlaps %s. Give an output its own memory.", param->name, params[j].name);
      }
    }
  }
  for (int i = 0; i < SCRATCH; i++) {
    const Param* param = &params[PARAMS + i];
    int64_t* shape = call->scratch_shapes[i];
    for (int j = 0; j < param->rank; j++)
      shape[j] = param->shape[j] < 0 ? call->extents[-param->shape[j]] : param->shape[j];
    pass(call, CONSTANTS + PARAMS + i, call->workspace_bytes, param->rank, shape, param->dtype);
    call->workspace_bytes +=
        (bytes_of(&call->arrays[CONSTANTS + PARAMS + i]) / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
  }
  return 0;
}

static int use_workspace(Call* call, const DLTensor* workspace) {
  if (!workspace || !is_plain(workspace, call->device) || bytes_of(workspace) < call->workspace_bytes) {
    return fail("ValueError", "The last argument must be a workspace: %lld contiguous, aligned bytes on the same GPU.",
                (long long)call->workspace_bytes);
  }
  for (int i = 0; i < PARAMS; i++) {
    if (overlap(workspace, &call->arrays[CONSTANTS + i]))
      return fail("ValueError", "The workspace overlaps %s.", params[i].name);
  }
  for (int i = CONSTANTS + PARAMS; i < ARGUMENTS; i++) {
    call->arrays[i].data = (void*)(start_of(&call->arrays[i]) + start_of(workspace));
  }
  return 0;
}

static int run(const Gpu* gpu, void* bound) {
  Call* call = bound;
  TVMFFIAny result = {0};
  for (int i = 0; i < CONSTANTS; i++) {
    call->args[i] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = constants[i].value};
    if (constants[i].data) pass(call, i, gpu->constants[i], 1, &constants[i].value, constants[i].dtype);
  }
  return __tvm_ffi_main(NULL, call->args, ARGUMENTS, &result);
}

int __tvm_ffi_run(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  Call call;
  if (count != PARAMS && count != PARAMS + 1) return fail("TypeError", "run takes %s, and a workspace.", NAMES);
  if (bind(&call, args)) return -1;
  if (SCRATCH && use_workspace(&call, count > PARAMS ? array_of(&args[PARAMS]) : NULL)) return -1;
  return on_gpu(call.device, run, &call);
}

int __tvm_ffi_workspace_bytes(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  Call call;
  if (count != PARAMS) return fail("TypeError", "workspace_bytes takes %s.", NAMES);
  if (bind(&call, args)) return -1;
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = call.workspace_bytes};
  return 0;
}

int __tvm_ffi_describe(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  return TVMFFIStringFromByteArray(&(TVMFFIByteArray){DESCRIPTION, sizeof DESCRIPTION - 1}, result);
}
