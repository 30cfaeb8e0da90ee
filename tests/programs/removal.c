/* Has objects of every kind, and threads asleep on events, when the test deletes the device. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "verbs.h"

enum { ASYNC_READERS = 3, READERS = ASYNC_READERS + 1, RECEIVE_ID = 7 };

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static atomic_int fatal_events, started;
static atomic_int thread_ids[READERS];

static void *read_async_events(void *unused)
{
	struct ibv_async_event event;

	thread_ids[started++] = gettid();
	while (!ibv_get_async_event(context, &event)) {
		CHECK_EQ(event.event_type, IBV_EVENT_DEVICE_FATAL);
		fatal_events++;
		ibv_ack_async_event(&event);
	}
	CHECK_EQ(errno, EIO);
	return unused;
}

static void *read_cq_events(void *unused)
{
	struct ibv_cq *cq;
	void *cq_context;

	thread_ids[started++] = gettid();
	while (!ibv_get_cq_event(channel, &cq, &cq_context))
		ibv_ack_cq_events(cq, 1);
	CHECK_EQ(errno, EIO);
	return unused;
}

int main(void)
{
	pthread_t readers[READERS];
	struct ibv_async_event event;

	context = open_device(NULL);
	CHECK(channel = ibv_create_comp_channel(context));
	struct endpoint a = create_endpoint(context, 64, channel);
	struct endpoint b = create_endpoint(context, 64, NULL);
	connect_pair(&a, &b);
	post_recv(&b, RECEIVE_ID, 0, 64);
	CHECK_OK(ibv_req_notify_cq(a.cq, 0));

	for (int i = 0; i < READERS; i++) {
		CHECK_OK(pthread_create(&readers[i], NULL,
					i < ASYNC_READERS ? read_async_events : read_cq_events, NULL));
		while (!thread_ids[i] || !is_asleep(thread_ids[i]))
			sched_yield();
	}
	SAY("asleep");
	for (int i = 0; i < READERS; i++)
		CHECK_OK(pthread_join(readers[i], NULL));
	CHECK_EQ(fatal_events, 1);

	CHECK(ibv_get_async_event(context, &event) && errno == EIO);
	CHECK(!ibv_alloc_pd(context) && errno == EIO);
	CHECK(!ibv_create_cq(context, 1, NULL, NULL, 0) && errno == EIO);
	CHECK(!ibv_reg_mr(a.pd, a.buffer, 64, 0) && errno == EIO);
	CHECK_COMPLETION(b.cq, RECEIVE_ID, IBV_WC_WR_FLUSH_ERR);

	destroy_endpoint(&a);
	destroy_endpoint(&b);
	CHECK_OK(ibv_destroy_comp_channel(channel));
	CHECK_OK(ibv_close_device(context));
}
