#include "control.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "decode.h"
#include "devices.h"
#include "duty.h"
#include "journal.h"
#include "loading.h"
#include "names.h"
#include "ranges.h"
#include "tracing.h"
#include "workers.h"

#define FLUSH_INTERVAL (200 * MILLISECOND)
/* How long work under way may take to finish before it is given up, and counted. */
#define PAUSE_PATIENCE (2 * SECOND)
#define EXIT_PATIENCE (100 * MILLISECOND)
/* Not for ever: the caller may be the very thread that exits, from a signal handler. */
#define CALLER_PATIENCE SECOND

/* Held across calls to CUPTI, so its callbacks never take it. Taken before the journal's. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int status = STATUS_WAITING;
static _Atomic bool configured, uses_cuda, off_limits, described;
static bool claimed;
static _Atomic int pauses, callers;
static uintptr_t generation; /* of the flushing thread, which ends when this changes */
static Duty duty;
static char cupti_path[PATH_MAX];

bool control_enter_cuda(void) {
    callers++; /* first, so that either we see the exit or it sees us */
    bool allowed = !off_limits;
    if (!allowed) callers--;
    return allowed;
}

void control_leave_cuda(void) { callers--; }

static void fail(const char *cause) {
    status = STATUS_FAILED;
    warn_once("cupti", "kernels are not captured with CUPTI: %s", cause);
}

static void refused(int result) {
    char cause[160];
    snprintf(cause, sizeof cause, "it answered %s (%d)", cupti_error(result), result);
    fail(cause);
}

static void warn_taken(void) {
    warn_once("taken", "another profiler has taken CUPTI, so kernels are no longer captured");
}

/* False if the claim had been lost already. */
static bool still_claimed(void) {
    if (claimed && tracing_was_taken()) {
        claimed = false;
        tracing_abandon();
        status = STATUS_ASIDE;
        warn_taken();
    }
    return claimed;
}

static void release(int64_t patience) {
    if (still_claimed() && !tracing_release(patience)) warn_taken();
    claimed = false;
}

static void ask_the_driver(void) {
    if (status != STATUS_ATTACHED || !control_enter_cuda()) return;
    if (!described) described = describe_devices();
    /* Not in a profiler's turn: XLA's ends with `cuptiFinalize`, which no call may overlap. */
    if (!pauses) names_resolve_waiting();
    control_leave_cuda();
}

/* Only a process that is attached calls CUPTI, and so needs guarding from it. */
static bool guarded(void (*work)(void)) {
    if (status == STATUS_ATTACHED && !off_limits) return run_patiently(work);
    work();
    return true;
}

static void finish(void) {
    ask_the_driver();
    pthread_mutex_lock(&lock);
    release(EXIT_PATIENCE);
    generation++;
    off_limits = true; /* under the lock, so that no other thread resumes */
    pthread_mutex_unlock(&lock);
}

static void at_exit(void) {
    if (off_limits) return;
    if (status == STATUS_ATTACHED) run_patiently(finish);
    off_limits = true; /* streams are named through CUPTI even when another tool has it */
    for (int64_t waited = 0; callers > 0 && waited < CALLER_PATIENCE; waited += MILLISECOND)
        sleep_for(MILLISECOND);
}

static Facts facts(void) {
    return (Facts){now(), read_clock(CLOCK_REALTIME), launches_awaited, journal_hint(HEADER_PACE),
                   journal_hint(HEADER_WANTED_UNTIL)};
}

static void follow_duty(bool early) {
    int before = duty.state;
    duty_update(&duty, facts());
    if (duty.state == CAPTURE_STATE_OFF && before != CAPTURE_STATE_OFF && options[OPTION_BUDGETED])
        warn_once("budget", "tracing every kernel would slow this launch-bound job, so they are "
                            "now sampled: OTEL_GPU_DUTY_CYCLE=1 traces them all");
    int result = tracing_switch(duty.state, early);
    if (!result) return;
    release(0);
    refused(result);
}

static void claim(bool early) {
    /* CUPTI starts threads of its own here, and they must not take the program's signals. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = tracing_claim();
    claimed = !result;
    if (result)
        refused(result);
    else
        follow_duty(early);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    /* Each time, to run before CUPTI's own handlers: it may have only now started, or restarted. */
    if (claimed) atexit(at_exit);
}

static void *keep_flushing(void *own_generation) {
    prctl(PR_SET_NAME, "otel-gpu-cupti");
    /* Quickly at first, so that devices are described before their first work is. */
    for (int64_t wait = 5 * MILLISECOND;;) {
        sleep_for(wait);
        ask_the_driver();
        pthread_mutex_lock(&lock);
        bool wanted = generation == (uintptr_t)own_generation && status == STATUS_ATTACHED;
        if (wanted && still_claimed()) {
            tracing_flush();
            follow_duty(false);
        }
        wait = described ? FLUSH_INTERVAL : wait + MILLISECOND;
        if (wait > FLUSH_INTERVAL) wait = FLUSH_INTERVAL;
        int64_t left = duty.next_change - now();
        if (claimed && left < wait) wait = left > 0 ? left : 0;
        pthread_mutex_unlock(&lock);
        if (!wanted) return NULL;
    }
}

static bool under_another_tool(void) {
    static const char *const names[] = {TOOL_VARIABLES};
    const char *value = getenv(CUDA_INJECTION);
    bool found = value && *value && strcmp(basename(value), LIBRARY_NAME);
    for (size_t at = 0; at < COUNT(names); at++) found |= (value = getenv(names[at])) && *value;
    return found;
}

static void attach(bool early) {
    char outcome[600];
    uses_cuda = true;
    pthread_mutex_lock(&lock);
    if (status != STATUS_WAITING || !options[OPTION_CUPTI] || off_limits) {
        /* nothing to do */
    } else if (under_another_tool()) {
        status = STATUS_ASIDE;
        warn_once("cupti", "another tool has CUPTI, so kernels are not captured");
    } else if (!load_cupti(cupti_path, outcome, sizeof outcome)) {
        fail(outcome);
    } else if (!journal_enter(DEVICE_BUFFER)) {
        status = STATUS_FAILED;
    } else {
        journal_unlock();
        status = STATUS_ATTACHED;
        described = false;
        names_repeat();
        duty_begin(&duty, facts());
        if (!start_thread(keep_flushing, (void *)++generation))
            fail("no thread could be started");
        else if (!pauses)
            claim(early);
    }
    pthread_mutex_unlock(&lock);
}

static void after_fork(void) {
    /* No lock is taken before the fork, since CUPTI's own handlers may be waiting for a thread that
     * waits for it. The child needs nothing that another thread could have left half done. */
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (uses_cuda) {
        off_limits = true;
        status = STATUS_FAILED;
    }
    claimed = false;
    callers = 0;
    workers_after_fork();
    names_after_fork();
    ranges_after_fork();
    journal_after_fork();
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }

__attribute__((destructor)) static void on_unload(void) { journal_mark_closed(); }

static void configure(const char *folder, const char *text) {
    snprintf(cupti_path, sizeof cupti_path, "%s", parse_options(text));
    journal_move(folder);
    configured = true;
}

void control_configure(void) {
    if (configured) return;
    const char *folder = getenv(FOLDER_VARIABLE), *text = getenv(OPTIONS_VARIABLE);
    pthread_mutex_lock(&lock);
    if (!configured && folder && text) configure(folder, text);
    pthread_mutex_unlock(&lock);
}

/* The driver calls this from cuInit. Anything but 1 could fail that call. */
EXPORT int InitializeInjection(void) {
    int kept = errno;
    control_configure();
    attach(true);
    errno = kept;
    return 1;
}

/* Attaches too, where CUDA was initialised before the driver knew of us. */
EXPORT int otel_gpu_cuda_status(void) {
    control_configure();
    if (status == STATUS_WAITING && options[OPTION_CUPTI] && !off_limits && cuda_is_initialised())
        attach(false);
    return status;
}

static void stop(void) {
    ask_the_driver();
    pthread_mutex_lock(&lock);
    release(EXIT_PATIENCE);
    generation++;
    options[OPTION_CUPTI] = 0;
    if (!off_limits) status = STATUS_WAITING;
    journal_move(NULL);
    pthread_mutex_unlock(&lock);
}

EXPORT void otel_gpu_cuda_stop(void) { guarded(stop); }

EXPORT void otel_gpu_cuda_start(const char *folder, const char *text) {
    if (!guarded(stop)) return;
    pthread_mutex_lock(&lock);
    configure(folder, text);
    pthread_mutex_unlock(&lock);
    otel_gpu_cuda_status();
}

static void mark(const char *event, const char *attributes) {
    Record record = {{TAG(RECORD_MARK, 1, 0), now(), [6] = this_thread()}};
    journal_put(DEVICE_BUFFER, record, event, attributes, 0);
}

EXPORT void otel_gpu_cuda_pause(void) {
    pthread_mutex_lock(&lock);
    if (!pauses++ && still_claimed()) {
        mark(EVENT_PAUSED, "{\"" PAUSE_REASON "\":\"profiler\"}");
        release(PAUSE_PATIENCE);
    }
    pthread_mutex_unlock(&lock);
}

EXPORT void otel_gpu_cuda_resume(void) {
    pthread_mutex_lock(&lock);
    if (pauses && !--pauses && status == STATUS_ATTACHED && !off_limits) {
        const char *teardown = getenv("TEARDOWN_CUPTI");
        if (teardown && !strcmp(teardown, "1"))
            fail("with TEARDOWN_CUPTI=1, the profiler has shut it down");
        else
            claim(false);
        if (claimed) mark(EVENT_RESUMED, NULL);
    }
    pthread_mutex_unlock(&lock);
}

static void flush(void) {
    ask_the_driver();
    pthread_mutex_lock(&lock);
    if (still_claimed()) tracing_flush();
    pthread_mutex_unlock(&lock);
}

EXPORT void otel_gpu_cuda_flush(void) { guarded(flush); }

EXPORT void otel_gpu_cuda_name_stream(void *handle, int device, const char *name) {
    otel_gpu_cuda_status();
    names_set_stream(handle, device, name);
}
