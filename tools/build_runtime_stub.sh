#!/usr/bin/env bash
# For a GPU host that has a filled kernel cache but no CuTe DSL: builds a 30 KB stand-in for the DSL's runtime library.
#
#     tools/build_runtime_stub.sh PYTHON OUT.so      # where the DSL and the CUDA 13 toolkit are installed
#     LD_PRELOAD=OUT.so python ...                   # on the host
set -euo pipefail
dsl=$("$1" -c 'import nvidia_cutlass_dsl as package; print(package.__path__[0])')
cuda=${CUDA_HOME:-/usr/local/cuda}
# Before 4.9, the DSL's static runtime lacks the function that turns a CUDA error into a Python exception.
cc -shared -fPIC -o "$2" -Wl,--whole-archive "$dsl/cu13/lib/libcuda_dialect_runtime_static.a" -Wl,--no-whole-archive \
    -x c - -L"$cuda/lib64" -Wl,-rpath,"$cuda/lib64" -lcudart <<'C'
const char *cudaGetErrorString(int);
void TVMFFIErrorSetRaisedFromCStr(const char *, const char *);
__attribute__((weak)) void CuteDSLRT_TVMFFISetRaisedCudaError(const char *kind, int code) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", cudaGetErrorString(code));
}
C
