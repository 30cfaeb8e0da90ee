/*
 * One end of an RC connection that has an alternate path. It takes these lines on standard input:
 *   rearm     loads the rail that is not in use as the alternate path
 *   migrate   migrates on command
 *   status    says the path migration state, the rail in use, and the messages that have come
 * Meanwhile both ends keep writing and sending numbered messages, and check each one.
 *
 * The rails are the first two ports, or with the argument "lmc" the first two LIDs of port 1.
 */
#include <fcntl.h>
#include <poll.h>

#include "verbs.h"

enum { WINDOW = 16, SLOT = 48 << 10 };

struct rail {
	union ibv_gid gid;
	uint16_t lid;
};

struct end {
	struct rail rails[2];
	uint32_t qpn, rkey;
	uint64_t buffer;
};

static struct endpoint e;
static struct end own, peer;
static int by_lid;
static uint32_t posted, sent, received;

static struct ibv_ah_attr vector(int rail)
{
	return (struct ibv_ah_attr){
		.port_num = by_lid ? 1 : rail + 1,
		.dlid = peer.rails[rail].lid,
		.src_path_bits = by_lid ? rail : 0,
		.is_global = !peer.rails[rail].lid,
		.grh = { .dgid = peer.rails[rail].gid, .hop_limit = 1 },
	};
}

static struct ibv_qp_attr query(void)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(e.qp, &attr, IBV_QP_AV | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE, &init));
	return attr;
}

static int rail_in_use(const struct ibv_qp_attr *attr)
{
	const int rail = by_lid ? attr->ah_attr.src_path_bits : attr->port_num - 1;

	CHECK_EQ(attr->ah_attr.port_num, attr->port_num);
	CHECK_EQ(attr->ah_attr.dlid, peer.rails[rail].lid);
	return rail;
}

static void rearm(void)
{
	struct ibv_qp_attr attr = query();

	attr.alt_ah_attr = vector(!rail_in_use(&attr));
	attr.alt_port_num = attr.alt_ah_attr.port_num;
	attr.alt_timeout = attr.timeout;
	attr.path_mig_state = IBV_MIG_REARM;
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
	CHECK_EQ(query().alt_port_num, attr.alt_port_num);
}

static void exchange_addresses(void)
{
	for (int rail = 0; rail < 2; rail++) {
		const int number = by_lid ? 1 : rail + 1;
		struct ibv_port_attr port;

		CHECK_OK(ibv_query_port(e.context, number, &port));
		CHECK_OK(ibv_query_gid(e.context, number, 0, &own.rails[rail].gid));
		own.rails[rail].lid = port.lid + (by_lid ? rail : 0);
	}
	own.qpn = e.qp->qp_num;
	own.rkey = e.mr->rkey;
	own.buffer = (uintptr_t)e.buffer;
	printf("address ");
	for (size_t i = 0; i < sizeof(own); i++)
		printf("%02x", ((uint8_t *)&own)[i]);
	SAY("%s", "");

	const char *line = next_line();
	CHECK(line);
	for (size_t i = 0; i < sizeof(peer); i++)
		CHECK_EQ(sscanf(line + strlen("address ") + 2 * i, "%2hhx", (uint8_t *)&peer + i), 1);
}

/* The buffer has a window of slots to send from, one to receive into, and one for the peer's writes. */
static size_t slot(int area, uint32_t message)
{
	return (area * WINDOW + message % WINDOW) * (size_t)SLOT;
}

/* Some messages are long enough to be lent. */
static uint32_t length(uint32_t message)
{
	return 4 + message * 2654435761u % (message % 8 ? 3000 : SLOT - 4);
}

/* Writes the message's number, and then sends the message. */
static void post_message(uint32_t message)
{
	struct ibv_sge sge = { (uintptr_t)e.buffer + slot(0, message), sizeof(message), e.mr->lkey };
	struct ibv_send_wr *bad, write = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE };

	memset(e.buffer + slot(0, message), message, length(message));
	memcpy(e.buffer + slot(0, message), &message, sizeof(message));
	/* The sender is never more than two windows ahead of the receiver's checks. */
	write.wr.rdma.remote_addr = peer.buffer + slot(2, 0) + message % (4 * WINDOW) * sizeof(message);
	write.wr.rdma.rkey = peer.rkey;
	CHECK_OK(ibv_post_send(e.qp, &write, &bad));
	post_send(&e, message, slot(0, message), length(message));
}

static void check_message(const struct ibv_wc *wc)
{
	const uint8_t *bytes = e.buffer + slot(1, received);
	const uint32_t *written = (uint32_t *)(e.buffer + slot(2, 0));

	CHECK_EQ(wc->wr_id, received);
	CHECK_EQ(wc->byte_len, length(received));
	CHECK_EQ(*(uint32_t *)bytes, received);
	CHECK_EQ(written[received % (4 * WINDOW)], received);
	for (uint32_t i = sizeof(received); i < wc->byte_len; i++)
		CHECK_EQ(bytes[i], received & 0xff);
	post_recv(&e, received + WINDOW, slot(1, received), SLOT);
	received++;
}

static void take_completions(void)
{
	struct ibv_wc wc;

	for (int i = 0; i < 2 * WINDOW && ibv_poll_cq(e.cq, 1, &wc); i++) {
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		if (wc.opcode == IBV_WC_RECV)
			check_message(&wc);
		else
			CHECK_EQ(wc.wr_id, sent++);
	}
}

static void report_events(void)
{
	struct ibv_async_event event;

	while (!ibv_get_async_event(e.context, &event)) {
		if (event.event_type == IBV_EVENT_PATH_MIG || event.event_type == IBV_EVENT_PATH_MIG_ERR) {
			CHECK(event.element.qp == e.qp);
			SAY("%s", ibv_event_type_str(event.event_type));
		}
		ibv_ack_async_event(&event);
	}
}

static void obey(const char *line)
{
	static const char *const names[] = { "migrated", "rearm", "armed" };
	struct ibv_qp_attr attr = { .path_mig_state = IBV_MIG_MIGRATED };

	if (!strcmp(line, "rearm")) {
		rearm();
	} else if (!strcmp(line, "migrate")) {
		CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_PATH_MIG_STATE));
	} else {
		attr = query();
		SAY("status %s %d %u", names[attr.path_mig_state], rail_in_use(&attr), received);
	}
}

int main(int argc, char **argv)
{
	struct ibv_device_attr device;

	setvbuf(stdin, NULL, _IONBF, 0);
	by_lid = argc > 2 && !strcmp(argv[2], "lmc");
	e = create_endpoint(open_device(strcmp(argv[1], "-") ? argv[1] : NULL), slot(3, 0), NULL);
	CHECK_OK(ibv_query_device(e.context, &device));
	CHECK(device.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG);
	CHECK_OK(fcntl(e.context->async_fd, F_SETFL, O_NONBLOCK));
	exchange_addresses();
	for (uint32_t message = 0; message < WINDOW; message++)
		post_recv(&e, message, slot(1, message), SLOT);
	connect_to(&e, (struct address){ peer.rails[0].gid, peer.qpn, peer.rails[0].lid });
	pause_at("connected");
	/* The test ends both with a signal, so that neither outlives its peer. */
	for (;;) {
		take_completions();
		report_events();
		while (posted - sent < WINDOW)
			post_message(posted++);
		if (poll(&(struct pollfd){ .fd = 0, .events = POLLIN }, 1, 1)) {
			const char *line = next_line();

			CHECK(line);
			obey(line);
		}
	}
}
