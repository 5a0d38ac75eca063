#include "duty.h"

/* Tracing slows each launch, which costs the job only if its GPU is waiting for that launch. So the
 * budget is in such launches. docs/nvidia.md has the rules, and docs/performance.md the cost. */
enum {
    CHEAP_RATE = 2500,   /* a second: a job that stays below it is traced all the time */
    SAMPLING_RATE = 500, /* a second, windows and rests together */
    MOST_CREDIT = 300000,
    /* A window that has saved up this much has found the job cheap to trace again. */
    STEADY_CREDIT = 50000,
};
#define SHORTEST_WINDOW (SECOND / 2)
#define LONGEST_WINDOW (64 * SECOND)
#define SHORTEST_PERIOD (16 * SECOND)
#define LONGEST_PERIOD (4096 * SECOND)

/* A rank that is traced holds up all the others, so they had better be traced together. Their
 * lengths differ only by powers of two, and begin at multiples of themselves on the wall clock. */
static int64_t doubled_to(int64_t length, double least, int64_t most) {
    while (length < least && length < most) length *= 2;
    return length;
}

/* Totals are reported only for whole steps, and a window of two holds at least one. */
static int64_t window_for(int64_t shortest, Facts facts) {
    return doubled_to(shortest, 2.0 * facts.pace, LONGEST_WINDOW);
}

static void enter(Duty *duty, int state, Facts facts) {
    duty->state = state;
    duty->since = facts.time;
    duty->awaited_before = facts.awaited;
}

static void follow_share(Duty *duty, Facts facts) {
    int64_t least = options[OPTION_WINDOW_MS] * MILLISECOND, window = window_for(least, facts);
    int64_t period = (least + options[OPTION_REST_MS] * MILLISECOND) * (window / least);
    int64_t phase = facts.wall_time % period;
    int64_t left = duty->since + least - facts.time; /* of the first window, which opens at once */
    if (left < window - phase) left = window - phase;
    if (left < facts.wanted_until - facts.time) left = facts.wanted_until - facts.time;
    duty->state = left > 0 ? CAPTURE_STATE_SAMPLING : CAPTURE_STATE_OFF;
    duty->next_change = facts.time + (left > 0 ? left : period - phase);
}

static void rest(Duty *duty, Facts facts, int64_t window) {
    double rate = (double)(facts.awaited - duty->awaited_before) / (facts.time - duty->since);
    double paid_for = rate * window / SAMPLING_RATE * SECOND;
    int64_t period = doubled_to(SHORTEST_PERIOD, paid_for, LONGEST_PERIOD);
    duty->next_change = facts.time + period - facts.wall_time % period;
    enter(duty, CAPTURE_STATE_OFF, facts);
}

static void follow_budget(Duty *duty, Facts facts) {
    bool asked = facts.time < facts.wanted_until;
    if (duty->state == CAPTURE_STATE_OFF) {
        if (facts.time < duty->next_change && !asked) return;
        duty->credit = (double)SAMPLING_RATE * (facts.time - duty->since) / SECOND;
        if (duty->credit >= STEADY_CREDIT / 2) duty->credit = STEADY_CREDIT / 2;
        duty->next_change = OPEN;
        enter(duty, CAPTURE_STATE_SAMPLING, facts);
        return;
    }
    duty->credit += (double)CHEAP_RATE * (facts.time - duty->last.time) / SECOND;
    duty->credit -= facts.awaited - duty->last.awaited;
    if (duty->credit > MOST_CREDIT) duty->credit = MOST_CREDIT;
    int64_t window = window_for(SHORTEST_WINDOW, facts);
    if (duty->state == CAPTURE_STATE_SAMPLING && duty->credit >= STEADY_CREDIT) {
        enter(duty, CAPTURE_STATE_ON, facts);
    } else if (duty->credit < 0) {
        duty->credit = 0;
        /* A window first, since that is what marks the figures as samples. */
        if (duty->state == CAPTURE_STATE_ON)
            enter(duty, CAPTURE_STATE_SAMPLING, facts);
        else if (facts.time - duty->since >= window && !asked)
            rest(duty, facts, window);
    }
}

void duty_begin(Duty *duty, Facts facts) {
    *duty = (Duty){.next_change = OPEN, .last = facts, .credit = MOST_CREDIT};
    enter(duty, CAPTURE_STATE_ON, facts);
}

void duty_update(Duty *duty, Facts facts) {
    if (options[OPTION_REST_MS])
        follow_share(duty, facts);
    else if (options[OPTION_BUDGETED])
        follow_budget(duty, facts);
    duty->last = facts;
}
