/*
 * soft_roce_events CASE: events and queries on rxe0, whose GID 1 is an IPv4 address.
 *   query     prints the port's state for each line of input
 *   order     causes events of SRQs, a QP and a CQ, and only then reads them
 *   destroy   destroys objects whose events are unread
 *   race      the same, while another thread reads
 * The last three pause at "done" for the test to change a GID, which must be the next event.
 */
#include <pthread.h>
#include <stdatomic.h>

#include "objects.h"

enum { SRQS = 8, RACES = 50 };

/* The newest SRQ, until `race` has destroyed it. */
static struct ibv_srq *_Atomic living;

static struct endpoint new_endpoint(void)
{
	struct endpoint e = create_endpoint(context, SIZE, NULL);

	e.gid_index = 1;
	return e;
}

/* Makes an SRQ that has reached its limit, and that no QP uses any more. */
static struct ibv_srq *srq_with_event(void)
{
	struct ibv_srq *srq = create_srq(b.pd, 4);

	living = srq;
	REPLACE_QP(&a, .srq = NULL);
	REPLACE_QP(&b, .srq = srq);
	connect_pair(&a, &b);
	CHECK_OK(post_shared(srq, 1));
	CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	deliver(1);
	CHECK_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);
	REPLACE_QP(&b, .srq = NULL);
	return srq;
}

/* Makes a QP whose send queue has drained. */
static struct endpoint qp_with_event(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	long long end = now_ms() + MAX_WAIT_MS;
	struct endpoint e = new_endpoint();
	struct ibv_qp_init_attr init;

	connect_to(&e, address_of(&e));
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	do {
		CHECK(now_ms() < end);
		CHECK_OK(ibv_query_qp(e.qp, &attr, IBV_QP_STATE, &init));
	} while (attr.sq_draining);
	return e;
}

/* Makes a CQ that gets one flushed receive too many. The kernel does that in its own time. */
static struct endpoint cq_with_event(void)
{
	struct endpoint e = new_endpoint();
	struct ibv_cq *roomy = e.cq;

	replace_cq(&e, ibv_create_cq(context, 1, NULL, NULL, 0));
	CHECK_OK(ibv_destroy_cq(roomy));
	for (int i = 0; i <= e.cq->cqe; i++)
		post_recv(&e, i, 0, LENGTH);
	move_to(e.qp, IBV_QPS_ERR);
	return e;
}

static struct ibv_async_event take(enum ibv_event_type type)
{
	struct ibv_async_event event;

	CHECK(readable(context->async_fd, MAX_WAIT_MS));
	CHECK_OK(ibv_get_async_event(context, &event));
	CHECK_EQ(event.event_type, type);
	ibv_ack_async_event(&event);
	return event;
}

static void check_no_more(void)
{
	pause_at("done");
	CHECK_EQ(take(IBV_EVENT_GID_CHANGE).element.port_num, 1);
}

static void order(void)
{
	struct ibv_srq *srqs[SRQS];

	for (int i = 0; i < SRQS; i++)
		srqs[i] = srq_with_event();
	struct endpoint drained = qp_with_event();

	for (int i = 0; i < SRQS; i++)
		CHECK(take(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srqs[i]);
	CHECK(take(IBV_EVENT_SQ_DRAINED).element.qp == drained.qp);
	struct endpoint overrun = cq_with_event();

	CHECK(take(IBV_EVENT_CQ_ERR).element.cq == overrun.cq);
	/* Each of these waits until as many events are acknowledged as the kernel has given out. */
	for (int i = 0; i < SRQS; i++)
		CHECK_OK(ibv_destroy_srq(srqs[i]));
	destroy_endpoint(&drained);
	destroy_endpoint(&overrun);
	check_no_more();
}

static void destroy_unread(struct endpoint e)
{
	CHECK(readable(context->async_fd, MAX_WAIT_MS));
	destroy_endpoint(&e);
	CHECK(!readable(context->async_fd, 0));
}

static void destroy(void)
{
	struct ibv_srq *srqs[SRQS];

	destroy_unread(qp_with_event());
	destroy_unread(cq_with_event());
	for (int i = 0; i < SRQS; i++)
		srqs[i] = srq_with_event();
	for (int i = 0; i < SRQS; i += 2)
		CHECK_OK(ibv_destroy_srq(srqs[i]));
	for (int i = 1; i < SRQS; i += 2) {
		CHECK(take(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srqs[i]);
		CHECK_OK(ibv_destroy_srq(srqs[i]));
	}
	check_no_more();
}

static void *read_until_gid_change(void *unused)
{
	for (;;) {
		struct ibv_async_event event;

		CHECK_OK(ibv_get_async_event(context, &event));
		if (event.event_type == IBV_EVENT_GID_CHANGE)
			return unused;
		CHECK_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
		CHECK(event.element.srq == living);
		ibv_ack_async_event(&event);
		/* Falls behind, so that some events are still unread when their SRQ goes. */
		for (int turns = rand() % 4096; turns; turns--)
			sched_yield();
	}
}

static void race(void)
{
	pthread_t reader;

	CHECK_OK(pthread_create(&reader, NULL, read_until_gid_change, NULL));
	for (int i = 0; i < RACES; i++) {
		CHECK_OK(ibv_destroy_srq(srq_with_event()));
		living = NULL;
	}
	pause_at("done");
	CHECK_OK(pthread_join(reader, NULL));
}

static void query(void)
{
	SAY("ready");
	while (next_line())
		SAY("%s", ibv_port_state_str(port_state(context, 1)));
}

int main(int argc, char **argv)
{
	const struct named_case cases[] = { CASE(query), CASE(order), CASE(destroy), CASE(race) };

	CHECK_EQ(argc, 2);
	context = open_device("rxe0");
	a = new_endpoint();
	b = new_endpoint();
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		if (strcmp(cases[i].name, argv[1]))
			continue;
		cases[i].run();
		destroy_endpoint(&a);
		destroy_endpoint(&b);
		CHECK_OK(ibv_close_device(context));
		return 0;
	}
	FAIL("no case %s", argv[1]);
}
