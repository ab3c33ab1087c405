// Stands in for the calls that a kernel's host code makes to the DSL's CUDA runtime.
#include "machine.h"

// As `cudaLaunchAttribute` and `cudaLaunchConfig_t`.
typedef struct { u32 id, padding; union { Dim3 cluster; char any[64]; }; } Attribute;
typedef struct { Dim3 grid, block; u64 shared_bytes; void *stream; Attribute *attributes; u32 count; } Launch;
#define CLUSTER_DIMENSION 4

int _cudaLaunchKernelEx(Launch *launch, void *function, void **parameters) {
  Dim3 cluster_shape = {1, 1, 1};
  for (u32 i = 0; i < launch->count; i++)
    if (launch->attributes[i].id == CLUSTER_DIMENSION) cluster_shape = launch->attributes[i].cluster;
  simulate(launch->grid, launch->block, cluster_shape, launch->shared_bytes, parameters);
  return 0;
}

int _cudaGetDevice(int *device) { return *device = 0; }

// Nothing has to be loaded or configured, and program.py reads `fault` instead of an error code.
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuda_dialect_init_library_once) SUCCEEDS(cuda_dialect_unload_library_once) SUCCEEDS(_cudaSetDevice)
SUCCEEDS(_cudaDeviceGetAttribute) SUCCEEDS(_cudaLibraryLoadData) SUCCEEDS(_cudaLibraryGetKernel)
SUCCEEDS(_cuKernelGetAttribute) SUCCEEDS(_cudaKernelSetAttributeForDevice) SUCCEEDS(CuteDSLRT_TVMFFISetRaisedCudaError)
