#include "calls.h"

#include <stdio.h>
#include <string.h>

#include "base.h"
#include "loading.h"

enum { MAX_IDS = 2048 };

static const struct {
    const char *start; /* of the name after its "cu" or "cuda"; the first match counts */
    CallRole role;
} roles[] = {
    {"DriverGetVersion", CALL_ECHO},
    {"LaunchHostFunc", CALL_IGNORED},
    {"LaunchCooperativeKernelMultiDevice", CALL_QUEUES_MANY},
    {"GraphLaunch", CALL_QUEUES_MANY},
    {"MemcpyBatch", CALL_QUEUES_MANY},
    {"Memcpy3DBatch", CALL_QUEUES_MANY},
    {"Launch", CALL_QUEUES_ONE},
    {"Memcpy", CALL_QUEUES_ONE},
    {"Memset", CALL_QUEUES_ONE},
    {"CtxSynchronize", CALL_WAITS},
    {"DeviceSynchronize", CALL_WAITS},
    {"EventSynchronize", CALL_WAITS},
    {"ExecutionCtxSynchronize", CALL_WAITS},
    {"StreamSynchronize", CALL_WAITS},
    {"ThreadSynchronize", CALL_WAITS},
    {"StreamBeginCapture", CALL_BEGINS_CAPTURE},
    {"StreamEndCapture", CALL_ENDS_CAPTURE},
};

/* The driver's, then the runtime's. */
static Call calls[2][MAX_IDS];
static bool exists[2][MAX_IDS];

static void learn(Call *call, const char *name) {
    name += strspn(name, "_");
    if (strncmp(name, "cu", 2)) return;
    const char *rest = name + (strncmp(name, "cuda", 4) ? 2 : 4);
    for (size_t at = 0; at < COUNT(roles); at++) {
        if (strncmp(rest, roles[at].start, strlen(roles[at].start))) continue;
        call->role = roles[at].role;
        /* Without suffixes such as _ptsz and _v7000. */
        snprintf(call->name, sizeof call->name, "%.*s", (int)strcspn(name, "_"), name);
        return;
    }
}

void calls_learn(void) {
    for (int runtime = 0; runtime < 2; runtime++) {
        int domain = runtime ? DOMAIN_RUNTIME_API : DOMAIN_DRIVER_API;
        for (uint32_t id = 1; id < MAX_IDS; id++) {
            const char *name = NULL;
            if (cupti->cuptiGetCallbackName(domain, id, &name) || !name) continue;
            exists[runtime][id] = strstr(name, "cu");
            learn(&calls[runtime][id], name);
        }
    }
}

const Call *calls_find(const CallRecord *record) {
    const Call *call =
        &calls[record->kind == KIND_RUNTIME][record->cbid < MAX_IDS ? record->cbid : 0];
    return call->role <= CALL_ECHO ? NULL : call;
}

void calls_silence_ignored(void) {
    for (int runtime = 0; runtime < 2; runtime++) {
        int (*enable)(uint32_t, uint8_t) =
            runtime ? cupti->cuptiActivityEnableRuntimeApi : cupti->cuptiActivityEnableDriverApi;
        for (uint32_t id = 1; enable && id < MAX_IDS; id++)
            if (exists[runtime][id] && calls[runtime][id].role == CALL_IGNORED) enable(id, 0);
    }
}
