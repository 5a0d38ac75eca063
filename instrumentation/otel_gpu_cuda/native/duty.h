/* When CUPTI traces. Only arithmetic: control.c gives it the facts, and acts on the answer. */
#pragma once

#include "base.h"

typedef struct {
    int64_t time, wall_time;
    uint64_t awaited;     /* how many launches a GPU has been seen waiting for, in all */
    int64_t pace;         /* how long the program's steps or calls last, or 0 */
    int64_t wanted_until; /* somebody has asked for every kernel until then */
} Facts;

typedef struct {
    int state;           /* CAPTURE_STATE_* */
    int64_t next_change; /* the time at which that changes by itself, or OPEN */
    /* The rest is duty.c's own. */
    Facts last;
    int64_t since;
    uint64_t awaited_before;
    double credit; /* in launches */
} Duty;

/* `state` is to be acted on only after an update. */
void duty_begin(Duty *duty, Facts facts);
void duty_update(Duty *duty, Facts facts);
