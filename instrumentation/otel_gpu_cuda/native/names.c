#include "names.h"

#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "control.h"
#include "devices.h"
#include "journal.h"
#include "vendor.h"

/* What is kept for later. A name that can be written at once is written whole. */
enum { KEPT_BYTES = 256, KEPT_NAMES = 1024, THREADS = 4096 };
/* Kinds of our own, for names that wait for a key: by system id, and by handle:device. */
enum { UNMET_THREAD = 100, UNRESOLVED_STREAM };

typedef struct {
    int kind; /* 0 for a free entry */
    uint64_t key;
    char text[KEPT_BYTES];
} Name;

/* All under the journal's lock. When full, the oldest entries make way. */
static Name kept[KEPT_NAMES];
static unsigned kept_count, thread_count;
static struct {
    uint32_t system_id, thread;
} threads[THREADS];
static _Atomic bool streams_wait;
static _Thread_local bool met;

static Name *find(int kind, uint64_t key) {
    for (unsigned at = 0; at < kept_count && at < KEPT_NAMES; at++)
        if (kept[at].kind == kind && kept[at].key == key) return &kept[at];
    return NULL;
}

static void keep(int kind, uint64_t key, const char *text) {
    Name *name = find(kind, key);
    if (!name) name = &kept[kept_count++ % KEPT_NAMES];
    *name = (Name){kind, key, ""};
    append(name->text, KEPT_BYTES, text);
}

static void write_name(int kind, uint64_t key, const char *text) {
    Record record = {{TAG(RECORD_NAME, kind, 0), now(), key}};
    journal_put(HOST_BUFFER, record, text, NULL, 0);
}

void names_set(int kind, uint64_t key, const char *text) {
    if (!text) return;
    journal_lock();
    keep(kind, key, text);
    journal_unlock();
    write_name(kind, key, text);
}

void names_set_stream(void *handle, int device, const char *text) {
    uint64_t key;
    if (!text || !control_enter_cuda()) return;
    bool identified = identify_stream(handle, device, &key);
    control_leave_cuda();
    if (identified) {
        names_set(NAME_KIND_STREAM, key, text);
    } else if ((uintptr_t)handle <= LAST_SPECIAL_STREAM) { /* any other could dangle by then */
        journal_lock();
        keep(UNRESOLVED_STREAM, PAIR((uintptr_t)handle, device < 0 ? 0 : device), text);
        streams_wait = true;
        journal_unlock();
    }
}

static Name copy_of(unsigned at) {
    journal_lock();
    Name name = kept[at];
    journal_unlock();
    return name;
}

void names_resolve_waiting(void) {
    if (!atomic_exchange(&streams_wait, false)) return;
    for (unsigned at = 0; at < KEPT_NAMES; at++) {
        Name name = copy_of(at);
        uint64_t key;
        if (name.kind != UNRESOLVED_STREAM) continue;
        if (!identify_stream((void *)(uintptr_t)(uint32_t)name.key, (int)(name.key >> 32), &key)) {
            streams_wait = true;
            continue;
        }
        journal_lock();
        if (kept[at].kind == UNRESOLVED_STREAM) kept[at].kind = 0;
        bool renamed = find(NAME_KIND_STREAM, key);
        journal_unlock();
        if (!renamed) names_set(NAME_KIND_STREAM, key, name.text);
    }
}

void names_repeat(void) {
    for (unsigned at = 0; at < KEPT_NAMES; at++) {
        Name name = copy_of(at);
        if (name.kind && name.kind < UNMET_THREAD) write_name(name.kind, name.key, name.text);
    }
}

void names_meet_thread(void) {
    if (met) return;
    met = true;
    uint32_t id = (uint32_t)syscall(SYS_gettid), thread = this_thread();
    Name waiting = {0};
    journal_lock();
    threads[thread_count % THREADS].system_id = id;
    threads[thread_count++ % THREADS].thread = thread;
    Name *name = find(UNMET_THREAD, id);
    if (name) waiting = *name, name->kind = 0;
    /* A thread that has ended leaves its `pthread_self` to a new one, but not its name. */
    bool inherits = (name = find(NAME_KIND_THREAD, thread)) && *name->text;
    journal_unlock();
    if (waiting.kind || inherits) names_set(NAME_KIND_THREAD, thread, waiting.text);
}

void names_set_system_thread(uint32_t id, const char *text) {
    if (!text) return;
    names_meet_thread();
    /* Programs also pass `pthread_self` here. */
    bool own = id == this_thread() || id == (uint32_t)syscall(SYS_gettid);
    uint32_t thread = own ? this_thread() : 0;
    journal_lock();
    for (unsigned back = 1; !thread && back <= thread_count && back <= THREADS; back++)
        if (threads[(thread_count - back) % THREADS].system_id == id)
            thread = threads[(thread_count - back) % THREADS].thread;
    if (!thread) keep(UNMET_THREAD, id, text);
    journal_unlock();
    if (thread) names_set(NAME_KIND_THREAD, thread, text);
}

void names_after_fork(void) {
    for (unsigned at = 0; at < kept_count && at < KEPT_NAMES; at++)
        if (kept[at].kind != NAME_KIND_DEVICE) kept[at].kind = 0;
    thread_count = 0;
    met = false;
}
