/*
 * Sends numbered messages over RC until it is interrupted. When the port in use goes down it
 * moves to another, and the receiver still takes every message once and in order.
 *
 *   cc -o failover failover.c -libverbs
 *   uhca run -- ./failover DEVICE...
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

enum { WINDOW = 16, WORDS = 128, MAX_RAILS = 8 };

/* Nothing that verbs makes can be shared between devices, so each has its own. */
static struct rail {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
} rails[MAX_RAILS];
static int rail_count;
static struct { uint64_t out[WINDOW][WORDS], in[WINDOW][WORDS]; } buffers;

/* Two connected QPs on one port. Port 0 means that there is no path. */
static struct {
	struct rail *rail;
	uint8_t port;
	struct ibv_qp *sender, *receiver;
	unsigned outstanding;
	bool broken, proven;
} path;

/* These outlive a path. Messages from `acked` up to `sent` may or may not have arrived. */
static uint64_t sent, acked, received, duplicates;

static void print_port(void)
{
	if (rail_count > 1)
		printf("%s ", ibv_get_device_name(path.rail->context->device));
	printf("port %d ", path.port);
}

static struct ibv_qp *create_qp(void)
{
	struct ibv_qp_init_attr init = {
		.send_cq = path.rail->cq, .recv_cq = path.rail->cq,
		.qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = { .max_send_wr = WINDOW, .max_recv_wr = WINDOW,
			 .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_qp *qp;

	MUST(qp = ibv_create_qp(path.rail->pd, &init));
	return qp;
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer, const struct ibv_port_attr *port)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = path.port, .dest_qp_num = peer,
		.path_mtu = port->active_mtu,
		.ah_attr = { .dlid = port->lid, .is_global = 1, .grh.hop_limit = 1, .port_num = path.port },
		.min_rnr_timer = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};

	MUST(!ibv_query_gid(path.rail->context, path.port, 0, &attr.ah_attr.grh.dgid));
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
	struct ibv_sge sge = { (uintptr_t)buffers.in[slot], sizeof(buffers.in[slot]),
			       path.rail->mr->lkey };
	struct ibv_recv_wr *bad, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };

	MUST_0(ibv_post_recv(path.receiver, &wr, &bad));
	path.outstanding++;
}

static void post_send(uint64_t number)
{
	uint64_t *message = buffers.out[number % WINDOW];
	struct ibv_sge sge = { (uintptr_t)message, sizeof(buffers.out[0]), path.rail->mr->lkey };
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
	if (!path.proven) {
		print_port();
		printf("carries traffic from message %" PRIu64 "\n", received);
	}
	path.proven = true;
	received++;
}

/* The CQ is armed first, so that a completion which this misses raises an event. */
static void take_completions(struct ibv_cq *cq)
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

static bool open_path_on(struct rail *rail)
{
	struct ibv_device_attr device;
	struct ibv_port_attr attr;

	MUST_0(ibv_query_device(rail->context, &device));
	for (int port = 1; port <= device.phys_port_cnt; port++) {
		MUST_0(ibv_query_port(rail->context, port, &attr));
		if (attr.state != IBV_PORT_ACTIVE)
			continue;
		path.rail = rail;
		path.port = port;
		path.sender = create_qp();
		path.receiver = create_qp();
		connect_qp(path.sender, path.receiver->qp_num, &attr);
		connect_qp(path.receiver, path.sender->qp_num, &attr);
		for (unsigned slot = 0; slot < WINDOW; slot++)
			post_receive(slot);
		for (uint64_t number = acked; number < sent; number++)
			post_send(number);
		return true;
	}
	return false;
}

/* Takes the first active port. If there is none, a PORT_ACTIVE will bring us back here. */
static void open_path(void)
{
	for (int i = 0; i < rail_count; i++)
		if (open_path_on(&rails[i]))
			return;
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
		take_completions(path.rail->cq);
	MUST_0(ibv_destroy_qp(path.sender));
	MUST_0(ibv_destroy_qp(path.receiver));
	memset(&path, 0, sizeof(path));
}

static void take_async_events(struct rail *rail)
{
	struct ibv_async_event event;

	while (!ibv_get_async_event(rail->context, &event)) {
		if (event.event_type == IBV_EVENT_DEVICE_FATAL)
			errx(1, "the device is gone");
		if (event.event_type == IBV_EVENT_PORT_ERR && rail == path.rail &&
		    event.element.port_num == path.port) {
			print_port();
			puts("is down");
			path.broken = true;
		}
		ibv_ack_async_event(&event);
	}
	MUST(errno == EAGAIN);
}

static void open_rail(struct rail *rail, const char *name)
{
	struct ibv_device **list;

	MUST(list = ibv_get_device_list(NULL));
	for (struct ibv_device **device = list; *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			MUST(rail->context = ibv_open_device(*device));
	ibv_free_device_list(list);
	if (!rail->context)
		errx(1, "no device %s; ibv_devices lists them", name);
	MUST(!fcntl(rail->context->async_fd, F_SETFL, O_NONBLOCK));
	MUST(rail->pd = ibv_alloc_pd(rail->context));
	MUST(rail->mr = ibv_reg_mr(rail->pd, &buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE));
	MUST(rail->channel = ibv_create_comp_channel(rail->context));
	MUST(rail->cq = ibv_create_cq(rail->context, 2 * WINDOW, NULL, rail->channel, 0));
	MUST_0(ibv_req_notify_cq(rail->cq, 0));
}

static void close_rail(struct rail *rail)
{
	MUST_0(ibv_destroy_cq(rail->cq));
	MUST_0(ibv_destroy_comp_channel(rail->channel));
	MUST_0(ibv_dereg_mr(rail->mr));
	MUST_0(ibv_dealloc_pd(rail->pd));
	MUST(!ibv_close_device(rail->context));
}

int main(int argc, char **argv)
{
	/* The first is for SIGINT. Each rail then has one for events and one for completions. */
	struct pollfd fds[1 + 2 * MAX_RAILS];
	bool stopping = false;
	sigset_t signals;

	rail_count = argc - 1;
	if (rail_count < 1 || rail_count > MAX_RAILS)
		errx(2, "usage: failover DEVICE... (at most %d)", MAX_RAILS);
	setlinebuf(stdout);
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	MUST(!sigprocmask(SIG_BLOCK, &signals, NULL));

	fds[0] = (struct pollfd){ .fd = signalfd(-1, &signals, 0), .events = POLLIN };
	MUST(fds[0].fd >= 0);
	for (int i = 0; i < rail_count; i++) {
		open_rail(&rails[i], argv[1 + i]);
		fds[1 + 2 * i] = (struct pollfd){ .fd = rails[i].context->async_fd, .events = POLLIN };
		fds[2 + 2 * i] = (struct pollfd){ .fd = rails[i].channel->fd, .events = POLLIN };
	}

	for (;;) {
		if (path.broken)
			close_path();
		if (!path.port)
			open_path();
		while (path.port && !stopping && sent < acked + WINDOW)
			post_send(sent++);
		if (stopping && acked == sent)
			break;

		MUST(poll(fds, 1 + 2 * rail_count, -1) > 0);
		for (int i = 0; i < rail_count; i++) {
			if (fds[1 + 2 * i].revents)
				take_async_events(&rails[i]);
			if (fds[2 + 2 * i].revents) {
				struct ibv_cq *cq;
				void *unused;

				MUST(!ibv_get_cq_event(rails[i].channel, &cq, &unused));
				ibv_ack_cq_events(cq, 1);
				take_completions(cq);
			}
		}
		if (fds[0].revents) {
			stopping = true;
			fds[0].fd = -1;
		}
	}

	if (path.port)
		close_path();
	printf("sent: %" PRIu64 "\nreceived: %" PRIu64 "\nduplicates: %" PRIu64 "\n",
	       sent, received, duplicates);
	for (int i = 0; i < rail_count; i++)
		close_rail(&rails[i]);
	return received != sent;
}
