/* What the fake driver and the fake CUPTI share. */
#pragma once

#include <cupti.h>
#include <stdbool.h>

enum { FAKE_DEVICES = 8, DEFAULT_STREAM_ID = 7 };

struct CUstream_st {
    int device;
    uint32_t id; /* 0 once destroyed */
};

#define CONTEXT_OF(device) ((CUcontext)(uintptr_t)(0x100 + (device)))
#define DEVICE_OF(context) ((int)((uintptr_t)(context) - 0x100))

/* One call of the runtime or the driver, and the work that it queues. Times are monotonic. */
typedef struct {
    const char *call; /* such as cudaLaunchKernel_v7000; NULL for work alone */
    const char *name;
    int64_t kind; /* of the work; 0 for a call alone */
    int64_t device, stream, correlation, result, bytes, copy_kind;
    int64_t call_start, start, end; /* a `start` of 0 is as soon as the stream is free */
    int64_t raw_times;              /* whether `start` and `end` are reported as they are */
} Work;

extern void (*_Atomic fake_on_context_query)(void);

int64_t fake_submit(Work *work);
void fake_profiler_start(bool like_xla);
int fake_profiler_stop(bool like_xla);
