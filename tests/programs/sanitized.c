/* A correct program, and the same with a fault of its own, for the sanitizers to judge. */
#include "operations.h"

static struct endpoint a, b;
static int unguarded;

static void *receive_all(void *unused)
{
	for (int i = 0; i < 200; i++) {
		const uint32_t size = i % 8 ? 100 : BUFFER;

		post_recv(&b, 0, 0, size);
		received(&b, size);
		CHECK(is_filled(b.buffer, size, i));
	}
	return unused;
}

static void traffic(void)
{
	pthread_t receiver;

	open_pair(&a, &b);
	CHECK_OK(pthread_create(&receiver, NULL, receive_all, NULL));
	for (int i = 0; i < 200; i++) {
		const uint32_t size = i % 8 ? 100 : BUFFER;
		uint8_t *bytes = malloc(size);
		struct ibv_mr *mr = region(a.pd, bytes, size, 0);

		fill(bytes, size, i);
		CHECK_EQ(perform(&a, IBV_WR_SEND, entry(mr, 0, size), (struct remote){ 0 }), 0);
		CHECK_OK(ibv_dereg_mr(mr));
		free(bytes);
	}
	CHECK_OK(pthread_join(receiver, NULL));
}

static void correct(void)
{
	struct endpoint *const sides[] = { &a, &b };

	traffic();
	for (size_t i = 0; i < COUNT(sides); i++) {
		sides[i]->buffer = NULL;
		destroy_endpoint(sides[i]);
		CHECK_OK(ibv_close_device(sides[i]->context));
	}
}

static void *count(void *unused)
{
	unguarded++;
	return unused;
}

static void race(void)
{
	pthread_t thread;

	traffic();
	CHECK_OK(pthread_create(&thread, NULL, count, NULL));
	/* TSan can miss two accesses that are truly simultaneous. */
	for (volatile int *seen = &unguarded; !*seen;)
		sched_yield();
	count(NULL);
	CHECK_OK(pthread_join(thread, NULL));
}

static void overflow(void)
{
	volatile uint8_t *volatile bytes = malloc(8);

	traffic();
	bytes[8] = 1;
}

static void leak(void)
{
	correct();
	for (int i = 0; i < 100; i++)
		SAY("%p", malloc(100));
}

static void undefined(void)
{
	volatile int largest = INT32_MAX;

	traffic();
	SAY("%d", largest + 1);
}

CASES(CASE(traffic), CASE(correct), CASE(race), CASE(overflow), CASE(leak), CASE(undefined))
