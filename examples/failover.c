/*
 * Sends numbered messages over RC until it is interrupted. When the port in use goes down it
 * moves to another, and the receiver still takes every message once and in order.
 *
 *   cc -o failover failover.c -libverbs
 *   uhca run -- ./failover DEVICE
 *
 * Sender and receiver share a process to keep this short. Apart, they would exchange a GID and a
 * QP number for each new path, and the rest would stay the same.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>

#define MUST(condition) do { if (!(condition)) err(1, "%s", #condition); } while (0)
#define MUST_0(call) MUST(!(errno = (call)))

enum { WINDOW = 16, WORDS = 128 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct { uint64_t out[WINDOW][WORDS], in[WINDOW][WORDS]; } buffers;

/* Two connected QPs on one port. Port 0 means that there is no path. */
static struct {
	uint8_t port;
	struct ibv_qp *sender, *receiver;
	unsigned outstanding;
	bool broken, proven;
} path;

/* These outlive a path. Messages from `acked` up to `sent` may or may not have arrived. */
static uint64_t sent, acked, received, duplicates;

static struct ibv_qp *create_qp(void)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = { .max_send_wr = WINDOW, .max_recv_wr = WINDOW,
			 .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_qp *qp;

	MUST(qp = ibv_create_qp(pd, &init));
	return qp;
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer, enum ibv_mtu mtu)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = path.port, .path_mtu = mtu, .dest_qp_num = peer,
		.ah_attr = { .is_global = 1, .grh.hop_limit = 1, .port_num = path.port },
		.min_rnr_timer = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};

	MUST(!ibv_query_gid(context, path.port, 0, &attr.ah_attr.grh.dgid));
	MUST_0(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			     IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST_0(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST_0(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void post_receive(unsigned slot)
{
	struct ibv_sge sge = { (uintptr_t)buffers.in[slot], sizeof(buffers.in[slot]), mr->lkey };
	struct ibv_recv_wr *bad, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };

	MUST_0(ibv_post_recv(path.receiver, &wr, &bad));
	path.outstanding++;
}

static void post_send(uint64_t number)
{
	uint64_t *message = buffers.out[number % WINDOW];
	struct ibv_sge sge = { (uintptr_t)message, sizeof(buffers.out[0]), mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	for (unsigned i = 0; i < WORDS; i++)
		message[i] = number * (i + 1);
	MUST_0(ibv_post_send(path.sender, &wr, &bad));
	path.outstanding++;
}

static void take_message(const uint64_t *message)
{
	/* It had arrived on the old path, and only its acknowledgement was lost. */
	if (message[0] < received) {
		duplicates++;
		return;
	}
	for (unsigned i = 0; i < WORDS; i++)
		if (message[i] != received * (i + 1))
			errx(1, "message %" PRIu64 " is missing or damaged", received);
	if (!path.proven)
		printf("port %d carries traffic from message %" PRIu64 "\n", path.port, received);
	path.proven = true;
	received++;
}

/* The CQ is armed first, so that a completion which this misses raises an event. */
static void take_completions(void)
{
	struct ibv_wc wc;
	int count;

	MUST_0(ibv_req_notify_cq(cq, 0));
	while ((count = ibv_poll_cq(cq, 1, &wc))) {
		MUST(count == 1);
		path.outstanding--;
		if (wc.status != IBV_WC_SUCCESS) {
			path.broken = true;
		} else if (wc.opcode == IBV_WC_SEND) {
			acked++;
		} else {
			take_message(buffers.in[wc.wr_id]);
			if (!path.broken)
				post_receive(wc.wr_id);
		}
	}
}

/* Takes the first active port. If there is none, a PORT_ACTIVE will bring us back here. */
static void open_path(void)
{
	struct ibv_device_attr device;
	struct ibv_port_attr attr;

	MUST_0(ibv_query_device(context, &device));
	for (int port = 1; port <= device.phys_port_cnt; port++) {
		MUST_0(ibv_query_port(context, port, &attr));
		if (attr.state != IBV_PORT_ACTIVE)
			continue;
		path.port = port;
		path.sender = create_qp();
		path.receiver = create_qp();
		connect_qp(path.sender, path.receiver->qp_num, attr.active_mtu);
		connect_qp(path.receiver, path.sender->qp_num, attr.active_mtu);
		for (unsigned slot = 0; slot < WINDOW; slot++)
			post_receive(slot);
		for (uint64_t number = acked; number < sent; number++)
			post_send(number);
		return;
	}
	puts("no port is active");
}

/* Flushes before it destroys: a message that was acknowledged may still wait in the CQ. */
static void close_path(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	path.broken = true;
	MUST_0(ibv_modify_qp(path.sender, &attr, IBV_QP_STATE));
	MUST_0(ibv_modify_qp(path.receiver, &attr, IBV_QP_STATE));
	while (path.outstanding)
		take_completions();
	MUST_0(ibv_destroy_qp(path.sender));
	MUST_0(ibv_destroy_qp(path.receiver));
	memset(&path, 0, sizeof(path));
}

static void take_async_events(void)
{
	struct ibv_async_event event;

	while (!ibv_get_async_event(context, &event)) {
		if (event.event_type == IBV_EVENT_DEVICE_FATAL)
			errx(1, "the device is gone");
		if (event.event_type == IBV_EVENT_PORT_ERR && event.element.port_num == path.port) {
			printf("port %d is down\n", path.port);
			path.broken = true;
		}
		ibv_ack_async_event(&event);
	}
	MUST(errno == EAGAIN);
}

static void open_device(const char *name)
{
	struct ibv_device **list;

	MUST(list = ibv_get_device_list(NULL));
	for (struct ibv_device **device = list; *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			MUST(context = ibv_open_device(*device));
	ibv_free_device_list(list);
	if (!context)
		errx(1, "no device %s; ibv_devices lists them", name);
	MUST(!fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
}

int main(int argc, char **argv)
{
	enum { ASYNC, COMPLETION, INTERRUPT, FDS };
	struct ibv_comp_channel *channel;
	bool stopping = false;
	sigset_t signals;

	if (argc != 2)
		errx(2, "usage: failover DEVICE");
	setlinebuf(stdout);
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	MUST(!sigprocmask(SIG_BLOCK, &signals, NULL));

	open_device(argv[1]);
	MUST(pd = ibv_alloc_pd(context));
	MUST(mr = ibv_reg_mr(pd, &buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE));
	MUST(channel = ibv_create_comp_channel(context));
	MUST(cq = ibv_create_cq(context, 2 * WINDOW, NULL, channel, 0));
	MUST_0(ibv_req_notify_cq(cq, 0));

	struct pollfd fds[FDS] = {
		[ASYNC] = { .fd = context->async_fd, .events = POLLIN },
		[COMPLETION] = { .fd = channel->fd, .events = POLLIN },
		[INTERRUPT] = { .fd = signalfd(-1, &signals, 0), .events = POLLIN },
	};
	MUST(fds[INTERRUPT].fd >= 0);

	for (;;) {
		if (path.broken)
			close_path();
		if (!path.port)
			open_path();
		while (path.port && !stopping && sent < acked + WINDOW)
			post_send(sent++);
		if (stopping && acked == sent)
			break;

		MUST(poll(fds, FDS, -1) > 0);
		if (fds[ASYNC].revents)
			take_async_events();
		if (fds[COMPLETION].revents) {
			void *unused;

			MUST(!ibv_get_cq_event(channel, &cq, &unused));
			ibv_ack_cq_events(cq, 1);
			take_completions();
		}
		if (fds[INTERRUPT].revents) {
			stopping = true;
			fds[INTERRUPT].fd = -1;
		}
	}

	if (path.port)
		close_path();
	printf("sent: %" PRIu64 "\nreceived: %" PRIu64 "\nduplicates: %" PRIu64 "\n",
	       sent, received, duplicates);
	MUST_0(ibv_destroy_cq(cq));
	MUST_0(ibv_destroy_comp_channel(channel));
	MUST_0(ibv_dereg_mr(mr));
	MUST_0(ibv_dealloc_pd(pd));
	MUST(!ibv_close_device(context));
	return received != sent;
}
