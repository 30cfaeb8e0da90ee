/*
 * Misuses of verbs, for `uhca run --strict`. With FIXED set, each case is its corrected twin.
 * A comment "WHAT: CASE..." marks the line that the report of those cases must name.
 */
// cc: -lrdmacm
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/resource.h>

#include "operations.h"

enum { SIZE = 4096, LARGE = 1 << 20 };

static struct endpoint a, b;
static int fixed;

__attribute__((constructor)) static void read_environment(void)
{
	fixed = !!getenv("FIXED");
}

static struct ibv_send_wr write_to_b(struct ibv_sge *sge, unsigned flags)
{
	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, sge, remote_at(b.mr, 0));

	wr.send_flags = flags;
	return wr;
}

static int post_by_wr_calls(struct ibv_send_wr *wr)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	ibv_wr_start(qp);
	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags;
	if (wr->opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else
		ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
	ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
	return ibv_wr_complete(qp); /* posted: never_signalled_ex changed_ex */
}

static struct ibv_cq_ex *open_extended_pair(void)
{
	a = open_side(), b = open_side();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(a.context, &(struct ibv_cq_init_attr_ex){ .cqe = 256 });
	CHECK(cq);
	a = with_qp(a, IBV_QPT_RC, ibv_cq_ex_to_cq(cq));
	b = with_qp(b, IBV_QPT_RC, NULL);
	connect_pair(&a, &b);
	return cq;
}

static void poll_extended(struct ibv_cq_ex *cq)
{
	for (long long end = now_ms() + MAX_WAIT_MS; ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });)
		CHECK(now_ms() < end);
	CHECK_EQ(cq->status, IBV_WC_SUCCESS);
	ibv_end_poll(cq);
}

/* Waits, without a verb, until the device has written the byte. */
static void await_byte(volatile uint8_t *byte, uint8_t value)
{
	for (long long end = now_ms() + MAX_WAIT_MS; *byte != value; sched_yield())
		CHECK(now_ms() < end);
}

static void never_signalled(void)
{
	open_pair(&a, &b);
	for (int i = 1; i <= 3 * QUEUE_DEPTH; i++) {
		const int signals = fixed && i % QUEUE_DEPTH == 0;
		struct ibv_sge sge = entry(a.mr, 0, 8);
		struct ibv_send_wr wr = write_to_b(&sge, IBV_SEND_INLINE | (signals ? IBV_SEND_SIGNALED : 0));

		a.buffer[0] = i;
		post(&a, &wr); /* posted: never_signalled */
		await_byte(b.buffer, i);
		if (signals)
			CHECK_COMPLETION(a.cq, wr.wr_id, IBV_WC_SUCCESS);
	}
}

static void never_signalled_ex(void)
{
	struct ibv_cq_ex *cq = open_extended_pair();

	for (int i = 1; i <= 3 * QUEUE_DEPTH; i++) {
		const int signals = fixed && i % QUEUE_DEPTH == 0;
		struct ibv_sge sge = entry(a.mr, i, 1);
		struct ibv_send_wr wr = write_to_b(&sge, signals ? IBV_SEND_SIGNALED : 0);

		a.buffer[i] = i;
		CHECK_OK(post_by_wr_calls(&wr));
		await_byte(b.buffer, i);
		if (signals)
			poll_extended(cq);
	}
}

/* A queue that is full of requests that have completed takes more only after a poll. */
static void paced_by_enomem(void)
{
	open_pair(&a, &b);
	struct ibv_sge sge = entry(a.mr, 0, 8);
	struct ibv_send_wr wr = write_to_b(&sge, IBV_SEND_INLINE | IBV_SEND_SIGNALED), *bad;

	for (int i = 1; i <= QUEUE_DEPTH; i++) {
		a.buffer[0] = i;
		post(&a, &wr);
		await_byte(b.buffer, i);
	}
	CHECK_EQ(ibv_post_send(a.qp, &wr, &bad), ENOMEM);
	CHECK_EQ(post_by_wr_calls(&wr), ENOMEM);
	CHECK_COMPLETION(a.cq, wr.wr_id, IBV_WC_SUCCESS);
	post(&a, &wr);
	CHECK_EQ(ibv_post_send(a.qp, &wr, &bad), ENOMEM);
}

static void send_and_change(int has_arrived)
{
	open_pair(&a, &b);
	post_recv(&b, 1, 0, SIZE);
	memset(a.buffer, 7, SIZE);
	post_send(&a, 0x77, 0, SIZE); /* posted: changed changed_late */
	if (has_arrived)
		await_byte(&b.buffer[SIZE - 1], 7);
	if (fixed)
		CHECK_COMPLETION(a.cq, 0x77, IBV_WC_SUCCESS);
	a.buffer[100] = 8;
	received(&b, SIZE);
}

static void changed(void)
{
	send_and_change(0);
}

static void changed_late(void)
{
	send_and_change(1);
}

static void changed_ex(void)
{
	struct ibv_cq_ex *cq = open_extended_pair();
	struct ibv_sge sge = entry(a.mr, 0, SIZE);
	struct ibv_send_wr wr = write_to_b(&sge, IBV_SEND_SIGNALED);

	wr.opcode = IBV_WR_SEND;
	post_recv(&b, 1, 0, SIZE);
	CHECK_OK(post_by_wr_calls(&wr));
	a.buffer[100] = !fixed;
	poll_extended(cq);
	a.buffer[100] = 2;
}

/* None of these is a misuse on hardware. */
static void fair_reuse(void)
{
	open_pair(&a, &b);
	struct ibv_sge sge = entry(a.mr, 0, 64);
	struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, (struct remote){ 0 });

	/* Inline data is copied at once. */
	wr.send_flags = IBV_SEND_INLINE;
	post_recv(&b, 1, 0, SIZE);
	post(&a, &wr);
	a.buffer[0] = 1;
	received(&b, 64);
	CHECK_EQ(b.buffer[0], 0);

	/* An answer shows that the question has arrived. */
	wr.send_flags = 0;
	post_recv(&a, 2, SIZE, SIZE);
	post_recv(&b, 3, 0, SIZE);
	post(&a, &wr);
	received(&b, 64);
	post(&b, &(struct ibv_send_wr){ .opcode = IBV_WR_SEND });
	received(&a, 0);
	a.buffer[0] = 2;

	/* A message lands in a buffer that waits to be sent, since its peer has no receive yet. */
	post_recv(&a, 4, 0, SIZE);
	post_send(&a, 5, 0, SIZE);
	b.buffer[0] = 3;
	post_send(&b, 6, 0, SIZE);
	received(&a, SIZE);
	post_recv(&b, 7, SIZE, SIZE);
	CHECK_COMPLETION(a.cq, 5, IBV_WC_SUCCESS);
}

static struct ibv_mr *register_large(struct endpoint *e, void *memory)
{
	return region(e->pd, memory, LARGE, EVERY_RIGHT); /* registered: freed unmapped_for_peer unmapped_under_receive deregistered */
}

/* A registration cache that has missed a free. The library must not have changed what malloc maps. */
static void freed(void)
{
	open_pair(&a, &b);
	void *memory = malloc(LARGE);
	struct ibv_mr *cached = register_large(&a, memory);

	free(memory);
	if (fixed) {
		CHECK_OK(ibv_dereg_mr(cached));
		cached = register_large(&a, malloc(LARGE));
	}
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(cached, 0, SIZE), remote_at(b.mr, 0)), 0); /* posted: freed */
}

/* The twin gives up another page of the region than the one that is used. */
static void unmapped_for_peer(void)
{
	struct partner partner = fork_partner();

	a = connect_partner(partner, open_side());
	uint8_t *memory = map_private(LARGE);
	struct remote target = remote_at(register_large(&a, memory), 0);

	trade(partner, &target, sizeof(target));
	/* Without --strict, the first write earns the peer direct access. */
	for (int round = 0; round < 3; round++) {
		if (partner.pid && round == 2)
			CHECK_OK(munmap(memory + (fixed ? PAGE : 0), PAGE));
		meet(partner);
		if (!partner.pid)
			CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(a.mr, 0, 8), target), 0);
		meet(partner);
	}
	part(partner);
}

static void unmapped_under_receive(void)
{
	open_pair(&a, &b);
	void *memory = map_private(LARGE);
	struct ibv_sge sge = entry(register_large(&b, memory), 0, SIZE);

	post_scatter(&b, &sge, 1);
	if (!fixed)
		CHECK_OK(munmap(memory, LARGE));
	post_send(&a, 1, 0, SIZE);
	received(&b, SIZE);
}

/* An on-demand region follows the address space, and locks nothing. */
static void on_demand(void)
{
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 2 * BUFFER, 2 * BUFFER }));
	open_pair(&a, &b);
	uint8_t *memory = map_private(LARGE);
	struct ibv_mr *mr = region(a.pd, memory, LARGE, IBV_ACCESS_ON_DEMAND);

	CHECK(mmap(memory, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory);
	memory[0] = 5;
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(mr, 0, SIZE), remote_at(b.mr, 0)), 0);
	CHECK_EQ(b.buffer[0], 5);
}

static void deregistered(void)
{
	open_pair(&a, &b);
	struct ibv_mr *mr = register_large(&a, map_private(LARGE));
	struct ibv_sge sge = entry(mr, 0, SIZE);

	if (!fixed)
		CHECK_OK(ibv_dereg_mr(mr)); /* deregistered: deregistered */
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, sge, remote_at(b.mr, 0)), 0); /* posted: deregistered */
}

static void outside(void)
{
	open_pair(&a, &b);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_READ, entry(a.mr, BUFFER - 8, fixed ? 8 : 9), remote_at(b.mr, 0)), 0); /* posted: outside */
}

static void outside_receive(void)
{
	open_pair(&a, &b);
	post_recv(&b, 1, BUFFER - 8, fixed ? 8 : 9); /* posted: outside_receive */
}

static void outside_srq(void)
{
	a = open_side();
	struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
	struct ibv_sge sge = entry(a.mr, BUFFER - 8, fixed ? 8 : 9);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK_OK(ibv_post_srq_recv(srq, &wr, &bad)); /* posted: outside_srq */
}

/* A peer's bad request ends with an error for the peer, and what is then flushed is not looked at. */
static void refused_by_peer(void)
{
	open_pair(&a, &b);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(a.mr, 0, 8), remote_at(b.mr, BUFFER)), IBV_WC_REM_ACCESS_ERR);
	CHECK_EQ(perform(&a, IBV_WR_SEND, (struct ibv_sge){ 8, 8, 0 }, (struct remote){ 0 }), IBV_WC_WR_FLUSH_ERR);
}

static void overrun(void)
{
	a = open_side(), b = open_side();
	struct ibv_cq *cq = ibv_create_cq(a.context, fixed ? 8 : 3, NULL, NULL, 0); /* CQ created: overrun */

	a = with_qp(a, IBV_QPT_RC, cq);
	b = with_qp(b, IBV_QPT_RC, NULL);
	connect_pair(&a, &b);
	/* The last one is not sent before the read is complete. */
	for (int i = 0; i < 8; i++) {
		struct ibv_sge sge = entry(a.mr, i, 1);
		struct ibv_send_wr wr = write_to_b(&sge, IBV_SEND_SIGNALED | IBV_SEND_FENCE);

		wr.opcode = i == 6 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
		a.buffer[i] = i;
		post(&a, &wr); /* posted: overrun */
	}
	await_byte(b.buffer, 7);
}

static void *acknowledge_once_waited_for(void *cq)
{
	while (!is_asleep(getpid()))
		sched_yield();
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void unacknowledged_cm(void)
{
	struct sockaddr_in loopback = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	CHECK(channel);
	CHECK_OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	CHECK_OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&loopback, 2000));
	CHECK_OK(rdma_get_cm_event(channel, &event));
	if (fixed)
		CHECK_OK(rdma_ack_cm_event(event));
	CHECK_OK(rdma_destroy_id(id)); /* destroyed: unacknowledged_cm */
}

static void unacknowledged(void)
{
	a = open_side();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(a.context);
	struct ibv_cq *cq = ibv_create_cq(a.context, 4, NULL, channel, 0); /* created: unacknowledged */
	pthread_t thread;
	void *unused;

	a = with_qp(a, IBV_QPT_RC, cq);
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	post_recv(&a, 1, 0, 8);
	CHECK_OK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK_OK(ibv_get_cq_event(channel, &cq, &unused));
	CHECK_OK(ibv_destroy_qp(a.qp));
	if (fixed)
		CHECK_OK(pthread_create(&thread, NULL, acknowledge_once_waited_for, cq));
	CHECK_OK(ibv_destroy_cq(cq)); /* destroyed: unacknowledged */
}

/* Linux counts a page once for each region that has it. */
static void over_memlock(void)
{
	a = open_side();
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 2 * BUFFER, 2 * BUFFER }));
	for (int i = 0; i < 2; i++) {
		struct ibv_mr *mr = region(a.pd, a.buffer + 1, BUFFER - 2, 0); /* registered: over_memlock */

		if (fixed)
			CHECK_OK(ibv_dereg_mr(mr));
	}
}

/* It goes on with its old key if a second registration fails. */
static void bad_error_path(void)
{
	open_pair(&a, &b);
	struct ibv_sge sge = entry(a.mr, 0, 8);

	CHECK_OK(ibv_dereg_mr(a.mr));
	if ((a.mr = ibv_reg_mr(a.pd, a.buffer, SIZE, 0)))
		sge = entry(a.mr, 0, 8);
	SAY("status: %s", ibv_wc_status_str(perform(&a, IBV_WR_RDMA_WRITE, sge, remote_at(b.mr, 0))));
}

static void left_behind(void)
{
	a = create_endpoint(open_device(NULL), SIZE, NULL);
	if (fixed) {
		destroy_endpoint(&a);
		CHECK_OK(ibv_close_device(a.context));
	}
}

/* A send that is held back still leaves, although its sender never calls a verb again. */
static void last_word(void)
{
	struct partner partner = fork_partner();

	a = open_side();
	a = connect_partner(partner, a);
	post_recv(&a, 1, 0, SIZE);
	meet(partner);
	if (!partner.pid) {
		post_send(&a, 2, SIZE, 8);
		exit(0);
	}
	received(&a, 8);
}

CASES(CASE(never_signalled), CASE(never_signalled_ex), CASE(paced_by_enomem), CASE(changed),
      CASE(changed_late), CASE(changed_ex), CASE(fair_reuse), CASE(freed), CASE(unmapped_for_peer),
      CASE(unmapped_under_receive), CASE(on_demand), CASE(deregistered), CASE(outside),
      CASE(outside_receive), CASE(outside_srq), CASE(refused_by_peer), CASE(overrun),
      CASE(unacknowledged), CASE(unacknowledged_cm), CASE(over_memlock),
      CASE(bad_error_path), CASE(left_behind), CASE(last_word))
