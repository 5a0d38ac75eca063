#include "tracing.h"

#include "buffers.h"
#include "calls.h"
#include "decode.h"
#include "devices.h"
#include "graph_captures.h"
#include "journal.h"
#include "loading.h"

/* Work before calls, and back again: a launch is then never traced without its work. */
static const int kinds[] = {KIND_CONCURRENT_KERNEL, KIND_MEMCPY,  KIND_MEMCPY2,
                            KIND_MEMSET,            KIND_RUNTIME, KIND_DRIVER};
static bool enabled[COUNT(kinds)], clock_is_ours, clock_is_checkable;
static int announced = CAPTURE_STATE_OFF, earlier_thread_ids;
static int64_t flushed, enabled_at, disabled_at;
static _Atomic int64_t epoch;
/* A client that takes our callbacks, or disables our kinds, makes the GPU look idle. So each flush
 * makes a call of its own, which must come back. That is asked only of a CUPTI that has been seen
 * to answer, and that has per-thread buffers: a shared one waits for any kernel that is running. */
enum { MOST_SILENCES = 10 };
static bool per_thread_buffers, answers;
static int silences;

/* Looks like CUPTI's usual real time to a later client that brings no clock, but never steps. */
static uint64_t timestamp(void) { return (uint64_t)(now() + epoch); }

/* CUPTI's time less ours, from the tightest of a few readings. */
static bool measure_offset(int64_t *offset) {
    int64_t tightest = OPEN;
    for (int attempt = 0; attempt < 3; attempt++) {
        uint64_t theirs;
        int64_t before = now();
        if (cupti->cuptiGetTimestamp(&theirs)) return false;
        int64_t width = now() - before;
        if (width < tightest) *offset = (int64_t)(theirs - before - width / 2), tightest = width;
    }
    return tightest < 100 * MILLISECOND;
}

/* Real time counts too: it is no other client's clock, and leaves ours whenever it is set. */
static bool clock_agrees(int64_t offset) {
    int64_t real = read_clock(CLOCK_REALTIME) - now();
    return (offset > epoch - SECOND && offset < epoch + SECOND) ||
           (offset > real - SECOND && offset < real + SECOND);
}

static void announce(int state, int64_t time) {
    journal_put(DEVICE_BUFFER, (Record){{TAG(RECORD_CAPTURE, state, 0), time}}, "cupti", NULL, 0);
    announced = state;
}

int tracing_claim(void) {
    uint8_t per_thread = 1;
    size_t size = sizeof per_thread;
    /* It must come before the callbacks. CUPTI refuses it before 12.3, and works without. */
    per_thread_buffers =
        !cupti->cuptiActivitySetAttribute(ATTR_PER_THREAD_ACTIVITY_BUFFER, &size, &per_thread);
    answers = false, silences = 0;
    int result = cupti->cuptiActivityRegisterCallbacks(buffers_lend, buffers_take_back);
    if (result) return result;
    if (!tracing_began) {
        uint32_t version = 0;
        cupti->cuptiGetVersion(&version);
        buffers_may_refuse = version >= VERSION_12_9;
        epoch = read_clock(CLOCK_REALTIME) - now();
        calls_learn();
        tracing_began = now();
    }
    /* What an earlier client lost is no loss of ours. XLA's profiler leaves a count behind. */
    cupti->cuptiActivityGetNumDroppedRecords(NULL, 0, &(size_t){0});
    /* Kineto leaves a clock of CPU ticks behind, and there is no way back to CUPTI's own. */
    clock_is_ours = !cupti->cuptiActivityRegisterTimestampCallback(timestamp);
    int64_t offset = epoch;
    clock_is_checkable = measure_offset(&offset) && clock_is_ours && clock_agrees(offset);
    cupti_offset = clock_is_ours ? epoch : offset;
    /* A client may have asked for the system's thread ids, which the journal does not use. */
    if (cupti->cuptiGetThreadIdType(&earlier_thread_ids))
        earlier_thread_ids = THREAD_ID_TYPE_DEFAULT;
    if (earlier_thread_ids != THREAD_ID_TYPE_DEFAULT)
        cupti->cuptiSetThreadIdType(THREAD_ID_TYPE_DEFAULT);
    return 0;
}

bool tracing_was_taken(void) {
    int64_t offset = 0;
    return silences >= MOST_SILENCES ||
           (clock_is_checkable && measure_offset(&offset) && !clock_agrees(offset));
}

static bool is_enabled(void) { return enabled[0]; }

/* CUPTI crashes the process at the launch of a graph that was made while this kind was off. So it
 * is enabled before there can be any graph or not at all, and then left on. */
static void trace_whole_graphs(bool early) {
    static bool begun;
    if (!begun && early) begun = !cupti->cuptiActivityEnable(KIND_GRAPH_TRACE);
    if (!begun) warn_once("graphs", "graphs can be traced whole only from CUDA's start: nodes show");
}

static void announce_end(int64_t time) {
    if (announced != CAPTURE_STATE_OFF) announce(CAPTURE_STATE_OFF, time);
}

/* When records have stopped coming, nothing since the last flush can be vouched for. */
static int64_t last_heard(void) { return flushed > enabled_at ? flushed : enabled_at + 1; }

/* After a silence, the end is left for a later flush or the caller to announce. */
static void disable(void) {
    disabled_at = now();
    if (!silences) announce_end(disabled_at);
    for (size_t at = COUNT(kinds); at--; enabled[at] = false)
        if (enabled[at]) cupti->cuptiActivityDisable(kinds[at]);
    buffers_rest();
    journal_lock();
    graph_captures_cut_off(now());
    journal_unlock();
}

static int enable(bool early) {
    buffers_wake();
    for (size_t at = 0; at < COUNT(kinds); at++) {
        int result = cupti->cuptiActivityEnable(kinds[at]);
        if (result) {
            disable();
            return result;
        }
        enabled[at] = true;
    }
    /* Even a silenced call costs time. Enabling calls singly, without their kinds, is a third
     * cheaper, but CUPTI overlooks that once it has a context: after any pause or rest. */
    calls_silence_ignored();
    if (options[OPTION_WHOLE_GRAPHS]) trace_whole_graphs(early);
    return 0;
}

int tracing_switch(int state, bool early) {
    if (state == announced) return 0;
    if (state == CAPTURE_STATE_OFF) {
        disable();
        announce_end(last_heard());
        return 0;
    }
    int result = is_enabled() ? 0 : enable(early);
    if (!result) announce(state, enabled_at = now());
    return result;
}

static void flush(uint32_t flags) {
    int64_t time = now(), offset = 0;
    if (!clock_is_ours && measure_offset(&offset)) cupti_offset = offset;
    uint64_t callbacks = buffers_callbacks, lent = buffers_lent_here;
    bool asked = is_enabled() && per_thread_buffers && make_traced_call();
    answers |= buffers_lent_here != lent;
    flush_is_forced = flags;
    cupti->cuptiActivityFlushAll(flags);
    flush_is_forced = false;
    size_t dropped = 0;
    if (!cupti->cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped))
        journal_count_drops(DEVICE_BUFFER, DROP_VENDOR_BUFFER_FULL, dropped);
    /* On a thread that launches, the answer waits in its buffer for any kernel that is running. */
    silences = buffers_callbacks == callbacks ? silences + (asked && answers) : 0;
    if (silences) return;
    if (!is_enabled()) announce_end(disabled_at);
    /* CUPTI keeps a whole buffer back for one kernel that is running, so a flush proves nothing. */
    int64_t oldest = buffers_oldest_loan();
    if (oldest < time) time = oldest;
    if (time <= flushed || !journal_enter(DEVICE_BUFFER)) return;
    if (journal_has_room(DEVICE_BUFFER, RESERVED_SLOTS)) { /* else the next one says as much */
        Record record = {{TAG(RECORD_CAPTURE, CAPTURE_STATE_FLUSHED, 0), flushed = time}};
        journal_write(DEVICE_BUFFER, record, "cupti", NULL, 0);
    }
    journal_unlock();
}

void tracing_flush(void) { flush(0); }

bool tracing_release(int64_t patience) {
    flush(0);
    disable();
    for (int64_t deadline = now() + patience;; sleep_for(2 * MILLISECOND)) {
        flush(0);
        if (buffers_oldest_loan() == OPEN || now() >= deadline) break;
    }
    /* Left with CUPTI, our buffers would swallow the next client's first records. */
    flush(FLAG_FLUSH_FORCED);
    announce_end(last_heard());
    buffers_write_off();
    if (earlier_thread_ids != THREAD_ID_TYPE_DEFAULT)
        cupti->cuptiSetThreadIdType(earlier_thread_ids);
    return !silences;
}

void tracing_abandon(void) {
    announce_end(last_heard());
    for (size_t at = 0; at < COUNT(kinds); at++) enabled[at] = false;
    buffers_write_off();
}
