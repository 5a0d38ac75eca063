/* Runs the duty cycle on a made-up clock: duty OPTIONS WALL_OFFSET WANTED_UNTIL STRETCH...
 * A stretch is "seconds,launches a second,pace". Prints the time and state at each change. */
#include "duty.h"

#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    parse_options(arguments[1]);
    int64_t offset = atof(arguments[2]) * SECOND, end = 0;
    Facts facts = {.wall_time = offset, .wanted_until = atof(arguments[3]) * SECOND};
    Duty duty;
    duty_begin(&duty, facts);
    duty_update(&duty, facts);
    printf("0 %d\n", duty.state);
    for (int at = 4; at < count; at++) {
        double seconds, rate, pace;
        if (sscanf(arguments[at], "%lf,%lf,%lf", &seconds, &rate, &pace) != 3) return 1;
        facts.pace = pace * SECOND;
        for (end += seconds * SECOND; facts.time < end;) {
            int64_t wait = duty.next_change - facts.time, state = duty.state;
            if (wait <= 0) return 2; /* the flushing thread would spin */
            if (wait > 200 * MILLISECOND) wait = 200 * MILLISECOND;
            facts.time += wait, facts.wall_time += wait;
            if (state != CAPTURE_STATE_OFF) facts.awaited += rate * wait / SECOND;
            duty_update(&duty, facts);
            if (duty.state != state) printf("%f %d\n", (double)facts.time / SECOND, duty.state);
        }
    }
    printf("%f %d\n", (double)facts.time / SECOND, CAPTURE_STATE_OFF);
}
