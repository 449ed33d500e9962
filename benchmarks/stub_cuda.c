/* A libcuda.so.1 that does nothing and succeeds, with as many functions as Triton's launcher calls. */

#include <stdint.h>

long stub_launches;

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
    stub_launches++;
    return 0;
}

/* Every limit and count is this large, be it of threads, registers or shared memory. */
int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = 1024;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 1 << 18;
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = &stub_launches;
    return 0;
}

int cuModuleLoadData(void **module, const void *image) {
    *module = &stub_launches;
    return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = &stub_launches;
    return 0;
}

int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) {
    *value = pointer;
    return 0;
}

#define SUCCEEDS(name) int name(void) { return 0; }

SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
