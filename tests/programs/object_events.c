/* Affiliated async events and completion events, and what destroying their object does to them. */
#include <pthread.h>

#include "objects.h"

static struct ibv_async_event take_event(enum ibv_event_type type, void *element)
{
	struct ibv_async_event event;

	CHECK(readable(context->async_fd, MAX_WAIT_MS));
	CHECK_OK(ibv_get_async_event(context, &event));
	CHECK_EQ(event.event_type, type);
	CHECK(event.element.qp == element);
	return event;
}

static void expect(enum ibv_event_type type, void *element)
{
	struct ibv_async_event event = take_event(type, element);

	ibv_ack_async_event(&event);
}

static void expect_last(enum ibv_event_type type, void *element)
{
	expect(type, element);
	CHECK(!readable(context->async_fd, 0));
}

static void access_error(void)
{
	connect_pair(&a, &b);
	POST(&a, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)b.buffer + SIZE, b.mr->rkey });
	CHECK_COMPLETION(a.cq, 0, IBV_WC_REM_ACCESS_ERR);
	expect_last(IBV_EVENT_QP_ACCESS_ERR, b.qp);
	CHECK_EQ(state_of(b.qp), IBV_QPS_ERR);
}

static void request_error(void)
{
	struct ibv_qp_attr attr = { .qp_access_flags = IBV_ACCESS_REMOTE_ATOMIC };
	struct ibv_mr *mr = ibv_reg_mr(b.pd, b.buffer, SIZE, ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);

	CHECK(mr);
	connect_pair(&a, &b);
	CHECK_OK(ibv_modify_qp(b.qp, &attr, IBV_QP_ACCESS_FLAGS));
	/* The address is misaligned. */
	POST(&a, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
	     .wr.atomic = { .remote_addr = (uintptr_t)b.buffer + 1, .rkey = mr->rkey });
	CHECK_COMPLETION(a.cq, 0, IBV_WC_REM_INV_REQ_ERR);
	expect_last(IBV_EVENT_QP_REQ_ERR, b.qp);
	CHECK_EQ(state_of(b.qp), IBV_QPS_ERR);
}

static void established(void)
{
	connect_to(&a, address_of(&b));
	ready_to_receive(&b, address_of(&a), 1);
	CHECK(!readable(context->async_fd, 0));
	exchange(1);
	exchange(2);
	expect_last(IBV_EVENT_COMM_EST, b.qp);
}

static void drained(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };

	connect_pair(&a, &b);
	/* With no receive to take it, this stays in progress. */
	post_send(&a, 1, 0, LENGTH);
	CHECK_OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	post_send(&a, 2, 0, LENGTH);
	CHECK(!readable(context->async_fd, 0));
	post_recv(&b, 1, 0, LENGTH);
	post_recv(&b, 2, 0, LENGTH);
	expect_last(IBV_EVENT_SQ_DRAINED, a.qp);
	CHECK_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
	CHECK_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);

	/* The QP still receives, and a round trip later its second send has not started. */
	post_recv(&a, 3, 0, LENGTH);
	post_send(&b, 3, 0, LENGTH);
	CHECK_COMPLETION(a.cq, 3, IBV_WC_SUCCESS);
	CHECK_COMPLETION(b.cq, 3, IBV_WC_SUCCESS);
	CHECK(is_empty(a.cq) && is_empty(b.cq));
	CHECK_EQ(state_of(a.qp), IBV_QPS_SQD);
	move_to(a.qp, IBV_QPS_RTS);
	CHECK_COMPLETION(a.cq, 2, IBV_WC_SUCCESS);
	CHECK_COMPLETION(b.cq, 2, IBV_WC_SUCCESS);

	/* The event comes only when asked for. */
	move_to(a.qp, IBV_QPS_SQD);
	CHECK(!readable(context->async_fd, 0));
}

/* Gives `b` an SRQ with three receives and a limit of two, and uses one. */
static struct ibv_srq *reach_the_brink(void)
{
	struct ibv_srq *srq = create_srq(b.pd, 4);

	REPLACE_QP(&b, .srq = srq);
	connect_pair(&a, &b);
	for (int id = 0; id < 3; id++)
		CHECK_OK(post_shared(srq, id));
	CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT));
	deliver(0);
	CHECK(!readable(context->async_fd, 0));
	return srq;
}

static void srq_limit(void)
{
	struct ibv_srq *srq = reach_the_brink();
	struct ibv_srq_attr attr;

	deliver(1);
	expect_last(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
	CHECK_OK(ibv_query_srq(srq, &attr));
	CHECK_EQ(attr.srq_limit, 0);
	deliver(2);
	CHECK(!readable(context->async_fd, 0));
}

static void last_wqe(void)
{
	struct ibv_srq *srq = reach_the_brink();

	move_to(b.qp, IBV_QPS_ERR);
	expect_last(IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	/* The SRQ's other requests are not this QP's to flush. */
	CHECK_COMPLETION(b.cq, 0, IBV_WC_SUCCESS);
	CHECK(is_empty(b.cq));
	move_to(a.qp, IBV_QPS_ERR);
	CHECK(!readable(context->async_fd, 0));
	CHECK_EQ(ibv_destroy_srq(srq), EBUSY);
}

static void overrun_cq(void)
{
	replace_cq(&b, ibv_create_cq(context, 1, NULL, NULL, 0));
	connect_pair(&a, &b);
	for (int id = 0; id <= b.cq->cqe; id++) {
		post_recv(&b, id, 0, LENGTH);
		post_send(&a, id, 0, LENGTH);
	}
	CHECK(readable(context->async_fd, MAX_WAIT_MS));
}

static void overrun(void)
{
	overrun_cq();
	expect(IBV_EVENT_CQ_ERR, b.cq);
	expect_last(IBV_EVENT_QP_FATAL, b.qp);
	CHECK_EQ(state_of(b.qp), IBV_QPS_ERR);
}

static struct ibv_comp_channel *connect_with_channel(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);

	CHECK(channel);
	replace_cq(&b, ibv_create_cq(context, QUEUE_DEPTH, &b, channel, 0));
	connect_pair(&a, &b);
	return channel;
}

static void take_cq_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *cookie;

	CHECK(readable(channel->fd, MAX_WAIT_MS));
	CHECK_OK(ibv_get_cq_event(channel, &cq, &cookie));
	CHECK(cq == b.cq && cookie == &b);
}

static void solicited(void)
{
	struct ibv_comp_channel *channel = connect_with_channel();

	CHECK_OK(ibv_req_notify_cq(b.cq, 1));
	exchange(1);
	CHECK(!readable(channel->fd, 0));
	/* The second finds the CQ no longer armed. */
	for (int id = 2; id < 4; id++) {
		post_recv(&b, id, 0, LENGTH);
		POST(&a, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SOLICITED);
		CHECK_COMPLETION(b.cq, id, IBV_WC_SUCCESS);
	}
	take_cq_event(channel);
	CHECK(!readable(channel->fd, 0));

	/* An error counts as solicited. */
	CHECK_OK(ibv_req_notify_cq(b.cq, 1));
	post_recv(&b, 4, 0, LENGTH);
	move_to(b.qp, IBV_QPS_ERR);
	take_cq_event(channel);
	CHECK_COMPLETION(b.cq, 4, IBV_WC_WR_FLUSH_ERR);
}

static void unread_qp_and_srq(void)
{
	struct ibv_srq *srq = reach_the_brink();

	deliver(1);
	REPLACE_QP(&a, .srq = create_srq(a.pd, 1));
	move_to(b.qp, IBV_QPS_ERR);
	move_to(a.qp, IBV_QPS_ERR);
	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK_OK(ibv_destroy_srq(srq));
	/* Of three events, that of the one living object is left. */
	expect_last(IBV_EVENT_QP_LAST_WQE_REACHED, a.qp);
}

static void unread_cq(void)
{
	overrun_cq();
	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK(readable(context->async_fd, 0));
	CHECK_OK(ibv_destroy_cq(b.cq));
	CHECK(!readable(context->async_fd, 0));
}

static void unread_completion(void)
{
	struct ibv_comp_channel *channel = connect_with_channel();

	for (int id = 0; id < 3; id++) {
		CHECK_OK(ibv_req_notify_cq(b.cq, 0));
		exchange(id);
	}
	CHECK(readable(channel->fd, MAX_WAIT_MS));
	destroy_endpoint(&b);
	CHECK(!readable(channel->fd, 0));
	CHECK_OK(ibv_destroy_comp_channel(channel));
}

static void *destroy_qp(void *qp)
{
	CHECK_OK(ibv_destroy_qp(qp));
	return NULL;
}

static void *destroy_cq(void *cq)
{
	CHECK_OK(ibv_destroy_cq(cq));
	return NULL;
}

static void *destroy_srq(void *srq)
{
	CHECK_OK(ibv_destroy_srq(srq));
	return NULL;
}

/* `destroy` must not return before `event`, or for NULL a completion event, is acknowledged. */
static void check_waits(void *(*destroy)(void *), void *object, struct ibv_async_event *event)
{
	struct timespec end;
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, destroy, object));
	/* That nothing happens can only be watched for a while. A slow machine cannot fail this. */
	clock_gettime(CLOCK_REALTIME, &end);
	end.tv_nsec += 100000000;
	end.tv_sec += end.tv_nsec / 1000000000;
	end.tv_nsec %= 1000000000;
	CHECK_EQ(pthread_timedjoin_np(thread, NULL, &end), ETIMEDOUT);
	if (event)
		ibv_ack_async_event(event);
	else
		ibv_ack_cq_events(object, 1);
	CHECK_OK(pthread_join(thread, NULL));
}

static void unacknowledged_qp_and_srq(void)
{
	struct ibv_srq *srq = reach_the_brink();

	deliver(1);
	struct ibv_async_event limit = take_event(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
	move_to(b.qp, IBV_QPS_ERR);
	struct ibv_async_event last = take_event(IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	check_waits(destroy_qp, b.qp, &last);
	check_waits(destroy_srq, srq, &limit);
}

static void unacknowledged_cq(void)
{
	overrun_cq();
	struct ibv_async_event event = take_event(IBV_EVENT_CQ_ERR, b.cq);
	destroy_qp(b.qp);
	check_waits(destroy_cq, b.cq, &event);
}

static void unacknowledged_completion(void)
{
	struct ibv_comp_channel *channel = connect_with_channel();

	CHECK_OK(ibv_req_notify_cq(b.cq, 0));
	exchange(1);
	take_cq_event(channel);
	destroy_qp(b.qp);
	check_waits(destroy_cq, b.cq, NULL);
}

int main(int argc, char **argv)
{
	return run_named(argc, argv, (struct named_case[]){
		CASE(access_error), CASE(request_error), CASE(established), CASE(drained),
		CASE(srq_limit), CASE(last_wqe), CASE(overrun), CASE(solicited),
		CASE(unread_qp_and_srq), CASE(unread_cq), CASE(unread_completion),
		CASE(unacknowledged_qp_and_srq), CASE(unacknowledged_cq),
		CASE(unacknowledged_completion), {} });
}
