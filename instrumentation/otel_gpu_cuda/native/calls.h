/* Which runtime and driver calls matter. They are told by name, so new ones need no new table. */
#pragma once

#include "vendor.h"

typedef enum {
    CALL_IGNORED,
    CALL_ECHO, /* traced, but only to show that tracing works */
    CALL_QUEUES_ONE,
    CALL_QUEUES_MANY,
    CALL_WAITS,
    CALL_BEGINS_CAPTURE,
    CALL_ENDS_CAPTURE,
} CallRole;

typedef struct {
    uint8_t role;
    char name[47];
} Call;

/* Asks CUPTI for the names. Call it once, before any record is decoded. */
void calls_learn(void);

/* NULL for a call that is ignored. */
const Call *calls_find(const CallRecord *record);

/* Has CUPTI 12.5 or newer skip the ignored calls, until their kind is next enabled. */
void calls_silence_ignored(void);
