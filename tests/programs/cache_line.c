/* Prints the time that a cache line takes from CPU 0 to CPU 1 and back, in nanoseconds. */
// cc: -O2
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "check.h"

enum { SAMPLES = 21, TRIPS = 500 };

static _Alignas(128) atomic_uint turn;

static void pin(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK_OK(sched_setaffinity(0, sizeof(set), &set));
}

static void take_turn(unsigned number)
{
	while (atomic_load_explicit(&turn, memory_order_acquire) != number)
		;
	atomic_store_explicit(&turn, number + 1, memory_order_release);
}

static void *answer(void *unused)
{
	pin(1);
	for (unsigned trip = 0; trip < SAMPLES * TRIPS; trip++)
		take_turn(2 * trip + 1);
	return unused;
}

static double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static int compare(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(void)
{
	double samples[SAMPLES];
	pthread_t other;

	CHECK_OK(pthread_create(&other, NULL, answer, NULL));
	pin(0);
	for (unsigned sample = 0; sample < SAMPLES; sample++) {
		const double start = now_ns();

		for (unsigned trip = 0; trip < TRIPS; trip++)
			take_turn(2 * (sample * TRIPS + trip));
		samples[sample] = (now_ns() - start) / TRIPS;
	}
	CHECK_OK(pthread_join(other, NULL));
	qsort(samples, SAMPLES, sizeof(*samples), compare);
	SAY("nanoseconds: %.0f", samples[SAMPLES / 2]);
}
