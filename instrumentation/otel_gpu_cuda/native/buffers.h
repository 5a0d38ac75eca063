/* The buffers that CUPTI fills. The callbacks run under CUPTI's locks, on any thread. */
#pragma once

#include "base.h"
#include "vendor.h"

RequestBuffer buffers_lend;
CompleteBuffer buffers_take_back;

/* Whether CUPTI survives being refused a buffer. */
extern _Atomic bool buffers_may_refuse;

/* How often CUPTI has called us at all, and how often for a buffer on this thread. */
extern _Atomic uint64_t buffers_callbacks;
extern _Thread_local uint64_t buffers_lent_here;

/* When the oldest buffer still out was lent, or OPEN. Every record made before has been read. */
int64_t buffers_oldest_loan(void);

/* Stops waiting for the buffers that are out, as another client's callback may be given them. */
void buffers_write_off(void);

/* CUPTI goes on reporting graphs with their kinds disabled. Those are no part of a sample, so a
 * buffer that is lent in a rest yields only the work that begins after that rest. */
void buffers_rest(void);
void buffers_wake(void);
