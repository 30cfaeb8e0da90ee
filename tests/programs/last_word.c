/* A completion tells the truth, whatever either side does once a message has been seen. */
#include <poll.h>
#include <stdbool.h>
#include <sys/resource.h>

#include "operations.h"

enum ending { QUICK_EXIT, EXIT, EXEC, ABORT, KILL, LEAVE_CHILD, FAIL_QP, DESTROY, IDLE, ENDINGS };

static const struct load {
	enum ibv_wr_opcode opcode;
	uint32_t size;
} loads[] = {
	{ IBV_WR_SEND, 8 },	  { IBV_WR_SEND, BUFFER / 2 },	     { IBV_WR_RDMA_WRITE_WITH_IMM, 8 },
	{ IBV_WR_RDMA_WRITE, 8 }, { IBV_WR_RDMA_WRITE, BUFFER / 2 },
};

static struct partner partner;

/* Spins, as a program that cares for latency does. */
static void spin_for(struct endpoint *e, int completions)
{
	long long end = now_ms() + MAX_WAIT_MS;
	struct ibv_wc wc;

	while (completions) {
		CHECK(now_ms() < end);
		if (ibv_poll_cq(e->cq, 1, &wc)) {
			CHECK_EQ(wc.status, IBV_WC_SUCCESS);
			completions--;
		}
	}
}

/* After this both sides count as polling, and an ACK may wait for the answer to its message. */
static void converse(struct endpoint *e)
{
	post_recv(e, 0, 0, BUFFER / 2);
	meet(partner);
	for (int i = 0; i < 3; i++) {
		if (!partner.pid) {
			spin_for(e, 1 + !!i);
			post_recv(e, 0, 0, BUFFER / 2);
		}
		post_send(e, 0, BUFFER / 2, 8);
		if (partner.pid) {
			spin_for(e, 2);
			post_recv(e, 0, 0, BUFFER / 2);
		}
	}
	if (!partner.pid)
		spin_for(e, 1);
}

static void to_error(struct endpoint *e)
{
	CHECK_OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
}

/* Ends the process once the parent has closed its socket. */
static void wait_for_parent(void)
{
	CHECK_EQ(poll(&(struct pollfd){ .fd = partner.socket }, 1, -1), 1);
	_exit(0);
}

static void see_and_end(struct endpoint *e, struct load load, enum ending ending)
{
	volatile uint8_t *last = e->buffer + load.size - 1;

	CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }));
	/* The child keeps all the process's files open. */
	if (ending == LEAVE_CHILD && !fork())
		wait_for_parent();
	converse(e);
	if (load.opcode != IBV_WR_RDMA_WRITE)
		spin_for(e, 1);
	while (*last != 0xff)
		;
	switch (ending) {
	case EXIT: exit(0);
	case EXEC: execlp("true", "true", NULL); break;
	case ABORT: abort();
	case KILL: raise(SIGKILL); break;
	case FAIL_QP: to_error(e); break;
	case DESTROY: CHECK_OK(ibv_destroy_qp(e->qp)); break;
	case IDLE: wait_for_parent(); break;
	default: break;
	}
	_exit(0);
}

static void receiver_ends(void)
{
	struct endpoint side = open_side();

	for (size_t round = 0; round < ENDINGS * COUNT(loads); round++) {
		const struct load load = loads[round / ENDINGS];

		partner = fork_partner();
		struct endpoint e = connect_partner(partner, partner.pid ? side : open_side());
		struct remote remote = remote_at(e.mr, 0);

		trade(partner, &remote, sizeof(remote));
		if (!partner.pid)
			see_and_end(&e, load, round % ENDINGS);
		memset(e.buffer + BUFFER / 2, 0, 8);
		converse(&e);
		memset(e.buffer + BUFFER / 2, 0xff, BUFFER / 2);
		enum ibv_wc_status status = perform(&e, load.opcode, entry(e.mr, BUFFER / 2, load.size), remote);
		if (status != IBV_WC_SUCCESS)
			FAIL("load %zu, ending %zu: %s", round / ENDINGS, round % ENDINGS,
			     ibv_wc_status_str(status));
		close(partner.socket);
		CHECK_EQ(waitpid(partner.pid, NULL, 0), partner.pid);
		CHECK_OK(ibv_destroy_qp(e.qp));
	}
}

/* If the send behind a large read can be seen while its sender is stopped, the QP fails there. */
static void send_behind_read(void)
{
	partner = fork_partner();
	struct endpoint e = connect_partner(partner, open_side());
	struct remote remote = remote_at(e.mr, 0);
	struct ibv_sge large = entry(e.mr, 0, BUFFER), small = entry(e.mr, 0, 8);
	struct ibv_wc wc;

	trade(partner, &remote, sizeof(remote));
	converse(&e);
	if (!partner.pid) {
		struct ibv_send_wr read = request(IBV_WR_RDMA_READ, &large, remote);
		struct ibv_send_wr send = request(IBV_WR_SEND, &small, remote);

		meet(partner);
		read.next = &send;
		post(&e, &read);
		raise(SIGSTOP);
		spin_for(&e, 2);
		part(partner);
	}
	meet(partner);
	CHECK_EQ(waitpid(partner.pid, NULL, WUNTRACED), partner.pid);
	int is_seen = ibv_poll_cq(e.cq, 1, &wc) || ibv_poll_cq(e.cq, 1, &wc);
	if (is_seen)
		to_error(&e);
	CHECK_OK(kill(partner.pid, SIGCONT));
	part(partner);
}

/* One side learns by another way how far a message has come, and moves to ERR without polling. */
static void fail_unpolled(bool is_sender)
{
	partner = fork_partner();
	struct endpoint side = open_side();

	for (int round = 0; round < 20; round++) {
		struct endpoint e = connect_partner(partner, side);

		converse(&e);
		if (partner.pid)
			post_send(&e, 1, 0, 8);
		else if (is_sender)
			spin_for(&e, 1);
		meet(partner);
		if (is_sender == !!partner.pid)
			to_error(&e);
		if (partner.pid || !is_sender)
			spin_for(&e, 1);
		meet(partner);
		CHECK_OK(ibv_destroy_qp(e.qp));
	}
	part(partner);
}

static void sender_fails(void) { fail_unpolled(true); }
static void receiver_fails(void) { fail_unpolled(false); }

CASES(CASE(receiver_ends), CASE(send_behind_read), CASE(sender_fails), CASE(receiver_fails))
