/* The calls that make CUPTI trace. control.c decides when, and holds its lock around each. */
#pragma once

#include "base.h"

/* Installs our callbacks and clock, over those of any earlier client. Gives CUPTI's result. */
int tracing_claim(void);
/* Collects what is under way, waiting at most `patience` for it, and leaves CUPTI to others.
 * Never `cuptiFinalize`, which breaks later clients and has crashed with graphs. False if
 * records had stopped coming. */
bool tracing_release(int64_t patience);
/* Whether another client has, without a word, replaced our clock or cut off our records. */
bool tracing_was_taken(void);
/* Records the end of capture after that, and touches nothing of the new client's. */
void tracing_abandon(void);

/* `state` is a CAPTURE_STATE_*, and `early` says that the process has no context yet. Gives CUPTI's
 * result. */
int tracing_switch(int state, bool early);

/* Writes what has completed to the journal. */
void tracing_flush(void);
