/* A libcuda with devices, contexts and streams, which loads the injection as the real one does. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fake.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t initialised;
static _Atomic int active[FAKE_DEVICES];
static _Thread_local CUcontext current;
static struct CUstream_st streams[256];
static uint32_t next_stream_id = 13;

/* The real one is unusable in a forked child, and may hang there. */
#define NEEDS_INIT()                                     \
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED; \
    if (initialised != getpid()) fprintf(stderr, "fake driver: %s after fork\n", __func__), abort()

CUresult cuInit(unsigned flags) {
    pthread_mutex_lock(&lock);
    const char *path = initialised ? NULL : getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_LAZY) : NULL;
    int (*inject)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    CUresult result = inject && !inject() ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
    if (!initialised) initialised = getpid();
    pthread_mutex_unlock(&lock);
    return result;
}

/* The one call here that CUPTI traces. */
CUresult cuDriverGetVersion(int *version) {
    void *cupti =
        dlopen(CUDA_VERSION < 13000 ? "libcupti.so.12" : "libcupti.so.13", RTLD_LAZY | RTLD_NOLOAD);
    int64_t (*submit)(Work *) = cupti ? dlsym(cupti, "fake_submit") : NULL;
    if (submit && !getenv("FAKE_CUPTI_NO_ECHO")) submit(&(Work){.call = __func__});
    return *version = CUDA_VERSION, CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    NEEDS_INIT();
    return *count = FAKE_DEVICES, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    NEEDS_INIT();
    return snprintf(name, size, "Fake \"GPU\""), CUDA_SUCCESS;
}

#undef cuDeviceGetUuid /* the 13.x header makes it mean the second version */

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    NEEDS_INIT();
    for (int at = 0; at < 16; at++) uuid->bytes[at] = (char)(at < 15 ? 0xF0 + at : device);
    return CUDA_SUCCESS;
}

/* Under MIG, only this version tells an instance from its GPU. */
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    return cuDeviceGetUuid(uuid, getenv("FAKE_CUDA_MIG") ? device + 0x80 : device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    NEEDS_INIT();
    if (device < 0 || device >= FAKE_DEVICES) return CUDA_ERROR_INVALID_DEVICE;
    return *flags = 0, *is_active = active[device] > 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_INIT();
    return active[device]++, *context = CONTEXT_OF(device), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return active[device]--, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

void (*_Atomic fake_on_context_query)(void);

CUresult cuCtxGetCurrent(CUcontext *context) {
    NEEDS_INIT();
    if (fake_on_context_query) fake_on_context_query();
    return *context = current, CUDA_SUCCESS;
}

/* A destroyed stream's handle is the next one's, with a new id. */
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_INIT();
    pthread_mutex_lock(&lock);
    for (*stream = streams; (*stream)->id;) ++*stream;
    **stream = (struct CUstream_st){DEVICE_OF(current), next_stream_id++};
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return stream->id = 0, CUDA_SUCCESS; }

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    NEEDS_INIT();
    return *context = CONTEXT_OF(stream->device), CUDA_SUCCESS;
}
