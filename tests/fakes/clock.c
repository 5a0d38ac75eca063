/* Preloaded, it moves clocks by the seconds in a file: the wall clock alone by the one that
 * FAKE_CLOCK names, and the monotonic clock too, as if that time had passed, by FAKE_ELAPSED's. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long seconds_in(const char *variable) {
    const char *path = getenv(variable);
    int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    char text[32] = {0};
    if (file < 0) return 0;
    long seconds = read(file, text, sizeof text - 1) > 0 ? atol(text) : 0;
    close(file);
    return seconds;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += seconds_in("FAKE_CLOCK");
    if (clock == CLOCK_REALTIME || clock == CLOCK_MONOTONIC)
        now->tv_sec += seconds_in("FAKE_ELAPSED");
    return status;
}

/* Python's locks and sleeps end at an absolute time, which the kernel would judge by its own clock.
 * So they poll ours instead, and a wait that is under way ends when the clock passes it. */
static bool nap_before(clockid_t clock, const struct timespec *deadline) {
    struct timespec now, nap = {.tv_nsec = 5000000};
    clock_gettime(clock, &now);
    if (difftime(deadline->tv_sec, now.tv_sec) * 1e9 <= now.tv_nsec - deadline->tv_nsec)
        return false;
    syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &nap, NULL);
    return true;
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    do {
        if (sem_trywait(semaphore) == 0) return 0;
    } while (nap_before(clock, deadline));
    errno = ETIMEDOUT;
    return -1;
}

int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    return sem_clockwait(semaphore, CLOCK_REALTIME, deadline);
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *end, struct timespec *left) {
    if (!(flags & TIMER_ABSTIME))
        return syscall(SYS_clock_nanosleep, clock, flags, end, left) ? errno : 0;
    while (nap_before(clock, end)) continue;
    return 0;
}
