/* A libcupti that keeps to what NVIDIA's headers say, and aborts on what they forbid.
 *
 * Threads have buffers of their own, a buffer is kept back while any of its work is running, and
 * a flush delivers the newest first. FAKE_CUPTI_ERROR makes it refuse with that result. */
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "fake.h"
#include "generated_names.h" /* the newest record types, and the names of the calls */

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FORBID(condition) \
    if (condition) fprintf(stderr, "fake CUPTI: %s with %s\n", __func__, #condition), abort()
#define ENTER()                        \
    FORBID(in_callback);               \
    FORBID(torn_down);                 \
    FORBID(owner &&owner != getpid()); \
    owner = getpid()

#define CALL_BACK(call)                                                                   \
    (in_callback = true, fake_callback_time -= read_clock(CLOCK_THREAD_CPUTIME_ID), call, \
     fake_callback_time += read_clock(CLOCK_THREAD_CPUTIME_ID), in_callback = false)

typedef struct Buffer {
    struct Buffer *next;
    uint8_t *bytes;
    size_t size, used;
    pthread_t thread;
    bool full;
    int64_t busy_until;
} Buffer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool in_callback;
static _Thread_local const uint32_t *replayed_starts;
static _Atomic pid_t owner;
static _Atomic bool torn_down, hung;
static _Atomic(CUpti_BuffersCallbackRequestFunc) request;
static _Atomic(CUpti_BuffersCallbackCompleteFunc) complete;
static _Atomic bool kinds[CUPTI_ACTIVITY_KIND_COUNT], traced[2][2048], per_thread, has_context;
static _Atomic int64_t offset, correlations, dropped, profiled;
static _Atomic CUpti_ActivityThreadIdType thread_ids;
static int64_t free_at[FAKE_DEVICES][64];
static Buffer *buffers;
/* For measurements: CPU time in the client's callbacks, and the bytes that it has lent. */
int64_t fake_callback_time, fake_lent, fake_most_lent;

static int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }
static uint64_t real_time(void) { return read_clock(CLOCK_REALTIME); }

static void use_clock(CUpti_TimestampCallbackFunc clock) {
    for (int64_t attempt = 0, tightest = INT64_MAX; attempt < 9; attempt++) {
        int64_t before = now(), reading = clock(), width = now() - before;
        if (width < tightest) tightest = width, offset = reading - before - width / 2;
    }
}

__attribute__((constructor)) static void on_load(void) { use_clock(real_time); }

static bool any_enabled(void) {
    for (size_t kind = 0; kind < COUNT(kinds); kind++)
        if (kinds[kind]) return true;
    return false;
}

/* The record's size, and where its start and end lie. */
static size_t shape(const void *record, uint64_t **times) {
#define SHAPE(type) \
    return *times = (uint64_t *)((char *)record + offsetof(type, start)), sizeof(type)
    switch (((const CUpti_Activity *)record)->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        SHAPE(Kernel);
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        SHAPE(Memcpy);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        SHAPE(MemcpyPtoP);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        SHAPE(Memset);
    case CUPTI_ACTIVITY_KIND_GRAPH_TRACE:
        SHAPE(GraphTrace);
    default:
        SHAPE(CUpti_ActivityAPI);
    }
}

static void deliver(bool forced, bool only_full) {
    int64_t time = now();
    for (Buffer **link = &buffers, *buffer; (buffer = *link);) {
        if ((only_full && !buffer->full) || (buffer->busy_until > time && !forced)) {
            link = &buffer->next;
            continue;
        }
        uint64_t *times;
        for (size_t at = 0; buffer->busy_until > time && at < buffer->used;) {
            at += shape(buffer->bytes + at, &times);
            if ((int64_t)times[1] - offset > time) times[1] = 0;
        }
        *link = buffer->next;
        CALL_BACK(complete(NULL, 0, buffer->bytes, buffer->size, buffer->used));
        fake_lent -= buffer->size;
        free(buffer);
    }
}

static void add(const void *record, int64_t busy_until) {
    uint64_t *times;
    size_t size = shape(record, &times), most;
    Buffer *buffer = buffers;
    while (buffer && (buffer->full || (per_thread && buffer->thread != pthread_self())))
        buffer = buffer->next;
    if (!buffer || (buffer->full = buffer->used + size > buffer->size)) {
        if (buffer) deliver(false, true);
        Buffer fresh = {.next = buffers, .thread = pthread_self()};
        CALL_BACK(request(&fresh.bytes, &fresh.size, &most));
        if ((fake_lent += fresh.size) > fake_most_lent) fake_most_lent = fake_lent;
        FORBID((uintptr_t)fresh.bytes % 8);
        FORBID(!fresh.bytes && CUPTI_API_VERSION < 27);
        if (!fresh.bytes) return (void)dropped++;
        buffer = buffers = memcpy(malloc(sizeof fresh), &fresh, sizeof fresh);
    }
    memcpy(buffer->bytes + buffer->used, record, size);
    buffer->used += size;
    if (busy_until > buffer->busy_until) buffer->busy_until = busy_until;
}

static void add_call(const Work *work) {
    bool runtime = strstr(work->call, "cuda");
    const char *const *names = runtime ? runtime_names : driver_names;
    uint32_t id = 0, count = runtime ? COUNT(runtime_names) : COUNT(driver_names);
    size_t length = strlen(work->call); /* the version may be left off */
    while (id < count && (!names[id] || strncmp(names[id], work->call, length) ||
                          (names[id][length] && names[id][length] != '_')))
        id++;
    FORBID(id == count);
    CUpti_ActivityAPI call = {
        .kind = runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER,
        .cbid = id,
        .start = work->call_start + offset,
        .end = now() + offset,
        .processId = getpid(),
        .threadId = thread_ids ? (uint32_t)gettid() : (uint32_t)pthread_self(),
        .correlationId = work->correlation,
        .returnValue = work->result};
    if (traced[runtime][id]) add(&call, 0);
}

/* Gives the time at which the work ends. */
int64_t fake_submit(Work *work) {
    pthread_mutex_lock(&lock);
    if (!work->correlation) work->correlation = ++correlations;
    if (!work->call_start) work->call_start = now();
    int64_t start = work->start, end = work->end, shift = work->raw_times ? 0 : offset;
    if (work->kind && !start && !work->raw_times) {
        int64_t *stream = &free_at[work->device][work->stream % 64];
        start = *stream > now() ? *stream : now();
        *stream = end += start;
    }
#define COMMON                                                                                \
    .kind = work->kind, .start = start + shift, .end = end + shift, .deviceId = work->device, \
    .streamId = work->stream, .correlationId = work->correlation
    int64_t until = work->raw_times ? 0 : end;
    if (work->kind) has_context = true;
    if (!kinds[work->kind])
        ;
    else if (work->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        add(&(Kernel){COMMON, .name = work->name, .gridX = 70000, .gridY = 3, .gridZ = 2,
                      .blockX = 128, .blockY = 4, .blockZ = 1, .registersPerThread = 40,
                      .staticSharedMemory = 1024, .dynamicSharedMemory = 512},
            until);
    else if (work->kind == CUPTI_ACTIVITY_KIND_MEMCPY)
        add(&(Memcpy){COMMON, .bytes = work->bytes, .copyKind = work->copy_kind}, until);
    else if (work->kind == CUPTI_ACTIVITY_KIND_MEMCPY2)
        add(&(MemcpyPtoP){COMMON, .bytes = work->bytes, .dstDeviceId = 1,
                          .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP},
            until);
    else if (work->kind == CUPTI_ACTIVITY_KIND_MEMSET)
        add(&(Memset){COMMON, .bytes = work->bytes, .value = 9}, until);
    else if (work->kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE)
        add(&(GraphTrace){COMMON, .graphId = 5}, until);
    if (work->call) add_call(work);
    pthread_mutex_unlock(&lock);
    return end;
}

/* Delivers a buffer of a real CUPTI's, whose records begin at `starts`, as if `then` were now. */
void fake_replay(const uint8_t *bytes, size_t used, const uint32_t *starts, const char **names,
                 int64_t then) {
    static int64_t shift;
    if (!shift) shift = now() + offset - then;
    uint8_t *buffer;
    uint64_t *times;
    size_t size, most;
    pthread_mutex_lock(&lock);
    CALL_BACK(request(&buffer, &size, &most));
    FORBID(used > size);
    memcpy(buffer, bytes, used);
    for (size_t at = 0; starts[at] < used; at++) {
        Kernel *record = (Kernel *)(buffer + starts[at]);
        shape(record, &times);
        times[0] += shift, times[1] += shift;
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) record->name = names[at];
    }
    replayed_starts = starts;
    CALL_BACK(complete(NULL, 0, buffer, size, used));
    replayed_starts = NULL;
    pthread_mutex_unlock(&lock);
}

bool fake_is_enabled(int kind) { return kinds[kind]; }
void fake_hang(void) { hung = true; }
void fake_drop(int64_t count) { dropped += count; }

static CUptiResult refusal(void) {
    const char *result = getenv("FAKE_CUPTI_ERROR");
    return result ? atoi(result) : CUPTI_SUCCESS;
}

static void tear_down(void) { torn_down = true; }

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed) {
    ENTER();
    FORBID(!requested || !completed);
    if (!request) atexit(tear_down); /* it starts lazily, and again after being finalised */
    return request = requested, complete = completed, CUPTI_SUCCESS;
}

static CUptiResult switch_kind(CUpti_ActivityKind kind, bool on) {
    bool runtime = kind == CUPTI_ACTIVITY_KIND_RUNTIME;
    for (int id = 0; id < 2048 && (runtime || kind == CUPTI_ACTIVITY_KIND_DRIVER); id++)
        traced[runtime][id] = on;
    return kinds[kind] = on, CUPTI_SUCCESS;
}

/* As seen on an H200: without its kind, a call can be enabled only until there is a context. */
static CUptiResult switch_call(bool runtime, CUpti_CallbackId id, bool on) {
    bool has_kind = kinds[runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER];
    return traced[runtime][id] = on && (has_kind || !has_context), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    ENTER();
    FORBID(!request || kind == CUPTI_ACTIVITY_KIND_KERNEL);
    FORBID(kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE && has_context); /* as seen on an H200 */
    if (refusal()) return refusal();
    return switch_kind(kind, true);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    ENTER();
    return switch_kind(kind, false);
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t enable) {
    FORBID(id >= CUPTI_DRIVER_TRACE_CBID_SIZE);
    return switch_call(false, id, enable);
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t enable) {
    FORBID(id >= CUPTI_RUNTIME_TRACE_CBID_SIZE);
    return switch_call(true, id, enable);
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t *size,
                                      void *value) {
    ENTER();
    FORBID(attribute != CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER || *size != 1);
    if (getenv("FAKE_CUPTI_SHARED_BUFFER")) return CUPTI_ERROR_INVALID_PARAMETER; /* before 12.3 */
    FORBID(per_thread != *(uint8_t *)value && any_enabled());
    return per_thread = *(uint8_t *)value, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    ENTER();
    FORBID(!clock);
    if (getenv("FAKE_CUPTI_FIXED_CLOCK")) return CUPTI_ERROR_NOT_SUPPORTED;
    return use_clock(clock), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    ENTER();
    if (!complete) return CUPTI_ERROR_INVALID_OPERATION;
    while (hung) sleep(1);
    pthread_mutex_lock(&lock);
    if (complete) deliver(flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED, false);
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record) {
    uint64_t *times;
    uint8_t *next = *record ? (uint8_t *)*record + shape(*record, &times) : buffer;
    if (replayed_starts) next = buffer + *replayed_starts++;
    if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    return *record = (CUpti_Activity *)next, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    return *count = __atomic_exchange_n(&dropped, 0, __ATOMIC_SEQ_CST), CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    bool runtime = domain == CUPTI_CB_DOMAIN_RUNTIME_API;
    if (id >= (runtime ? COUNT(runtime_names) : COUNT(driver_names)))
        return CUPTI_ERROR_INVALID_PARAMETER;
    return *name = (runtime ? runtime_names : driver_names)[id], CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t own, uint32_t *id) {
    ENTER();
    if (!stream)
        return *id = DEFAULT_STREAM_ID, context ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_STREAM;
    FORBID(!stream->id);
    if (context && context != CONTEXT_OF(stream->device)) return CUPTI_ERROR_INVALID_STREAM;
    return *id = stream->id, CUPTI_SUCCESS;
}

CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t *id) {
    return *id = DEVICE_OF(context), CUPTI_SUCCESS;
}
CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType *type) {
    return *type = thread_ids, CUPTI_SUCCESS;
}
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
    return thread_ids = type, CUPTI_SUCCESS;
}
/* The headers do not say whether this follows a client's clock. */
CUptiResult cuptiGetTimestamp(uint64_t *time) {
    *time = getenv("FAKE_CUPTI_TELLS_REAL_TIME") ? real_time() : now() + offset;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiGetVersion(uint32_t *version) {
    return *version = CUPTI_API_VERSION, CUPTI_SUCCESS;
}
CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    return *text = "FAKE_REFUSAL", CUPTI_SUCCESS;
}

/* A second client. Like Kineto, it replaces the callbacks and the clock, restores neither, and
 * turns per-thread buffers off. Or like XLA, it brings no clock and finalises CUPTI. */
static const CUpti_ActivityKind profiler_kinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                                    CUPTI_ACTIVITY_KIND_RUNTIME};
enum { PROFILER_BYTES = 12344 };

static uint64_t ticks(void) { return now() + 77000000000000; }

static void profiler_request(uint8_t **buffer, size_t *size, size_t *most) {
    *buffer = malloc(*size = PROFILER_BYTES);
}

static void profiler_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                              size_t used) {
    if (size != PROFILER_BYTES) return; /* not its own, so the records in it are lost */
    for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(buffer, used, &record);)
        profiled += record->kind != CUPTI_ACTIVITY_KIND_DRIVER;
    free(buffer);
}

void fake_profiler_start(bool like_xla) {
    profiled = 0;
    thread_ids = CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
    if (!like_xla) cuptiActivityRegisterTimestampCallback(ticks);
    cuptiActivityRegisterCallbacks(profiler_request, profiler_complete);
    for (size_t at = 0; at < COUNT(profiler_kinds); at++) cuptiActivityEnable(profiler_kinds[at]);
}

/* Gives the number of records in its profile. */
int fake_profiler_stop(bool like_xla) {
    for (size_t at = 0; at < COUNT(profiler_kinds); at++) cuptiActivityDisable(profiler_kinds[at]);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    pthread_mutex_lock(&lock);
    per_thread = false;
    if (like_xla) {
        for (size_t kind = 0; kind < COUNT(kinds); kind++) switch_kind(kind, false);
        request = NULL, complete = NULL;
        dropped++; /* as seen on an H200 */
        use_clock(real_time);
    }
    pthread_mutex_unlock(&lock);
    return profiled;
}
