/* A peer on this host that is alive and does not run. The child is that peer. */
#include <stdbool.h>

#include "operations.h"

enum { SHORTEST_TIMEOUT = 12, LARGE = BUFFER / 2 };

static const struct load {
	enum ibv_wr_opcode opcode;
	uint32_t size;
} loads[] = {
	{ IBV_WR_SEND, 64 },	   { IBV_WR_SEND, LARGE },	     { IBV_WR_RDMA_WRITE, 64 },
	{ IBV_WR_RDMA_WRITE, LARGE }, { IBV_WR_RDMA_WRITE_WITH_IMM, 64 }, { IBV_WR_RDMA_READ, 64 },
	{ IBV_WR_RDMA_READ, LARGE },  { IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
};

static struct partner partner;
static struct endpoint side;
static struct remote remote;

static void start(void)
{
	partner = fork_partner();
	side = open_side();
	side.ack_timeout = SHORTEST_TIMEOUT;
	remote = remote_at(side.mr, 0);
	trade(partner, &remote, sizeof(remote));
}

/* Returns once a QP with twice the timeout has used up its retries, on a peer that is no more. */
static void outlast_retries(void)
{
	struct endpoint a = side, b = side;

	a.ack_timeout++;
	reconnect(&a, &b);
	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK_EQ(perform(&a, IBV_WR_SEND, entry(a.mr, 0, 8), remote), IBV_WC_RETRY_EXC_ERR);
}

/* Together the requests are more than a ring holds, so some cannot even leave. */
static void stop_with_requests(bool has_link)
{
	struct endpoint ends[2 * COUNT(loads)];

	start();
	for (size_t i = 0; i < COUNT(ends); i++) {
		ends[i] = connect_partner(partner, side);
		for (int k = 0; k < QUEUE_DEPTH; k++)
			post_recv(&ends[i], 0, 0, LARGE);
	}
	meet(partner);
	if (!partner.pid)
		part(partner);
	if (has_link)
		CHECK_EQ(perform(ends, IBV_WR_RDMA_READ, entry(side.mr, 0, 8), remote), IBV_WC_SUCCESS);
	stop_partner(partner);
	for (size_t i = 0; i < COUNT(ends); i++) {
		struct ibv_sge sge = entry(side.mr, 0, loads[i / 2].size);
		struct ibv_send_wr wr = request(loads[i / 2].opcode, &sge, remote);

		for (int k = 0; k < QUEUE_DEPTH; k++)
			post(&ends[i], &wr);
	}
	outlast_retries();
	CHECK_OK(kill(partner.pid, SIGCONT));
	for (size_t i = 0; i < COUNT(ends) * QUEUE_DEPTH; i++)
		CHECK_COMPLETION(ends[i % COUNT(ends)].cq, 0x77, IBV_WC_SUCCESS);
	part(partner);
}

static void stopped(void) { stop_with_requests(true); }
static void stopped_before_any_packet(void) { stop_with_requests(false); }

/* It is stopped again and again, at any point between a request and its answer. */
static void stopped_midway(void)
{
	start();
	side.reads_at_once = 16;
	struct endpoint e = connect_partner(partner, side);
	struct ibv_sge sge = entry(side.mr, 0, BUFFER);
	struct ibv_send_wr wr = request(IBV_WR_RDMA_READ, &sge, remote);

	for (int round = 0; partner.pid && round < 3; round++) {
		for (int k = 0; k < QUEUE_DEPTH; k++)
			post(&e, &wr);
		CHECK_COMPLETION(e.cq, 0x77, IBV_WC_SUCCESS);
		stop_partner(partner);
		outlast_retries();
		CHECK_OK(kill(partner.pid, SIGCONT));
		for (int k = 1; k < QUEUE_DEPTH; k++)
			CHECK_COMPLETION(e.cq, 0x77, IBV_WC_SUCCESS);
	}
	part(partner);
}

/* The requester is the one that is stopped, with more responses on their way than a ring holds. */
static void requester_stopped(void)
{
	CHECK_OK(setenv("UHCA_DIRECT", "0", 1));
	start();
	side.reads_at_once = 16;
	struct endpoint e = connect_partner(partner, side);
	struct ibv_sge sge = entry(side.mr, 0, BUFFER);
	struct ibv_send_wr wr = request(IBV_WR_RDMA_READ, &sge, remote);

	if (partner.pid) {
		CHECK_EQ(waitpid(partner.pid, NULL, WUNTRACED), partner.pid);
		outlast_retries();
		CHECK_OK(kill(partner.pid, SIGCONT));
	} else {
		for (int k = 0; k < QUEUE_DEPTH; k++)
			post(&e, &wr);
		raise(SIGSTOP);
		for (int k = 0; k < QUEUE_DEPTH; k++)
			CHECK_COMPLETION(e.cq, 0x77, IBV_WC_SUCCESS);
	}
	part(partner);
}

/* The peer dies while it is stopped, and a child of its own keeps its files open. */
static void killed_behind_child(void)
{
	start();
	struct endpoint e = connect_partner(partner, side);

	if (partner.pid)
		CHECK_EQ(perform(&e, IBV_WR_RDMA_READ, entry(side.mr, 0, 8), remote), IBV_WC_SUCCESS);
	meet(partner);
	if (!partner.pid && !fork())
		_exit(read(partner.socket, &(char){ 0 }, 1) < 0);
	if (!partner.pid)
		raise(SIGSTOP);
	CHECK_EQ(waitpid(partner.pid, NULL, WUNTRACED), partner.pid);
	post_send(&e, 1, 0, 8);
	CHECK_OK(kill(partner.pid, SIGKILL));
	CHECK_COMPLETION(e.cq, 1, IBV_WC_RETRY_EXC_ERR);
}

/* The test brings a fault about while the peer is stopped. */
static void stopped_under_fault(void)
{
	start();
	struct endpoint e = connect_partner(partner, side);

	if (!partner.pid)
		part(partner);
	stop_partner(partner);
	post_send(&e, 1, 0, 8);
	pause_at("posted");
	CHECK_COMPLETION(e.cq, 1, IBV_WC_RETRY_EXC_ERR);
}

/* More has arrived than a few rounds take when the program asks for an event, and no timer runs. */
static void backlog_at_notification(void)
{
	enum { QPS = 8, DEPTH = 30 };
	struct endpoint ends[QPS];
	struct ibv_wc wc;

	start();
	side.ack_timeout = 31;
	struct ibv_cq *cq = ibv_create_cq(side.context, 1024, NULL, ibv_create_comp_channel(side.context), 0);
	for (int i = 0; i < QPS; i++) {
		ends[i] = with_qp(side, IBV_QPT_RC, cq);
		struct address address = address_of(&ends[i]);

		trade(partner, &address, sizeof(address));
		connect_to(&ends[i], address);
	}
	for (int round = 0; round < 10; round++) {
		post_recv(ends, 0, 0, 8);
		meet(partner);
		if (!partner.pid) {
			/* A message that finds it spinning leaves the work to its polls. */
			for (int spins = 0; spins < 1000; spins++)
				CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
			CHECK_EQ(write(partner.socket, "", 1), 1);
			next_completion(cq);
			raise(SIGSTOP);
			CHECK_OK(ibv_req_notify_cq(cq, 0));
			continue;
		}
		CHECK_EQ(read(partner.socket, &(char){ 0 }, 1), 1);
		post_send(ends, 0x77, 0, 8);
		CHECK_EQ(waitpid(partner.pid, NULL, WUNTRACED), partner.pid);
		struct ibv_sge sge = entry(side.mr, 0, LARGE);
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, &sge, remote);
		for (int i = 0; i < QPS * DEPTH; i++)
			post(&ends[i % QPS], &wr);
		CHECK_OK(kill(partner.pid, SIGCONT));
		/* This side sleeps too, since a poller would wake its peer. */
		for (int left = QPS * DEPTH + 1; left; left--) {
			void *unused;

			CHECK_OK(ibv_req_notify_cq(cq, 0));
			while (!ibv_poll_cq(cq, 1, &wc)) {
				CHECK_OK(ibv_get_cq_event(cq->channel, &cq, &unused));
				CHECK_OK(ibv_req_notify_cq(cq, 0));
			}
			CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		}
	}
	part(partner);
}

CASES(CASE(stopped), CASE(stopped_before_any_packet), CASE(stopped_midway), CASE(requester_stopped),
      CASE(killed_behind_child), CASE(stopped_under_fault), CASE(backlog_at_notification))
