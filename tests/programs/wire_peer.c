/*
 * wire_peer rc|ud ADDRESS [TIMEOUT]: a QP with that source address, driven by lines.
 *   send COUNT SIZE, recv COUNT SIZE    as in transfer.c
 *   rdma COUNT SIZE     writes to the peer, reads it back and checks every byte
 *   buffer BYTES        shrinks the receive buffers of this process's RoCE sockets
 *   post                posts a receive
 *   take                answers "got" and the text of the next receive
 *   join GROUP, leave GROUP, tell GROUP TEXT    UD multicast
 * All but "take" answer "status" and the name of the first status that is not success, if any.
 */
#include <arpa/inet.h>
#include <inttypes.h>

#include "operations.h"

enum { LARGEST = 4 << 20, TARGET = LARGEST, TEXT = 128, CLASS = 0x6a, HOPS = 9, ROCE_PORT = 4791 };

static struct endpoint e;
static struct remote target;
static int source_index;

static union ibv_gid parse_gid(const char *text)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, [11] = 0xff } };

	CHECK(inet_pton(AF_INET, text, gid.raw + 12) == 1 || inet_pton(AF_INET6, text, &gid) == 1);
	return gid;
}

/* The address may be so new that the table does not have it yet. */
static int await_index(union ibv_gid wanted)
{
	for (long long end = now_ms() + MAX_WAIT_MS; now_ms() < end; usleep(1000)) {
		union ibv_gid gid;

		for (int i = 0; i < 8; i++)
			if (!ibv_query_gid(e.context, 1, i, &gid) && !memcmp(&gid, &wanted, 16) &&
			    port_state(e.context, 1) == IBV_PORT_ACTIVE)
				return i;
	}
	FAIL("the port did not become active with the address");
}

static struct ibv_ah_attr vector(const char *to)
{
	return (struct ibv_ah_attr){
		.grh = { parse_gid(to), 0, source_index, HOPS, CLASS },
		.is_global = 1,
		.port_num = 1,
	};
}

static void connect_peer(uint8_t timeout)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = timeout,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	const char *line = next_line();
	char peer[64];

	CHECK(line);
	CHECK_EQ(sscanf(line, "address %63s %u %" SCNu64 " %u", peer, &attr.dest_qp_num,
			&target.address, &target.key), 4);
	attr.ah_attr = vector(peer);
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
		IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static enum ibv_wc_status transfer(const char *verb, uint32_t size)
{
	static uint32_t sent, taken, written;
	struct ibv_sge sge = entry(e.mr, 0, size);
	enum ibv_wc_status status;

	if (!strcmp(verb, "send")) {
		fill(e.buffer, size, sent++);
		return perform(&e, IBV_WR_SEND, sge, target);
	}
	if (!strcmp(verb, "recv")) {
		post_recv(&e, 0, 0, size);
		received(&e, size);
		CHECK(is_filled(e.buffer, size, taken++));
		return IBV_WC_SUCCESS;
	}
	CHECK(!strcmp(verb, "rdma"));
	fill(e.buffer, size, ++written);
	if ((status = perform(&e, IBV_WR_RDMA_WRITE, sge, target)))
		return status;
	memset(e.buffer, 0, size);
	status = perform(&e, IBV_WR_RDMA_READ, sge, target);
	CHECK(status || is_filled(e.buffer, size, written));
	return status;
}

static void shrink_buffers(int bytes)
{
	int found = 0;

	for (int fd = 0; fd < 256; fd++) {
		struct sockaddr_in6 name;

		/* Both families have the port in the same place. */
		if (getsockname(fd, (void *)&name, &(socklen_t){ sizeof(name) }) ||
		    (name.sin6_family != AF_INET && name.sin6_family != AF_INET6) ||
		    ntohs(name.sin6_port) != ROCE_PORT)
			continue;
		/* The kernel doubles it. */
		CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ bytes / 2 }, sizeof(int)));
		found++;
	}
	CHECK(found);
}

static enum ibv_wc_status tell(const char *group, const char *text)
{
	struct ibv_sge sge = entry(e.mr, TARGET, strlen(text));
	struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, target);
	struct ibv_ah_attr attr = vector(group);

	CHECK(wr.wr.ud.ah = ibv_create_ah(e.pd, &attr));
	wr.wr.ud.remote_qpn = 0xffffff;
	wr.wr.ud.remote_qkey = QKEY;
	memcpy(e.buffer + TARGET, text, sge.length);
	return complete(&e, wr);
}

static void obey(const char *line)
{
	enum ibv_wc_status status = IBV_WC_SUCCESS;
	char verb[8] = "", first[64] = "", second[64] = "";

	sscanf(line, "%7s %63s %63s", verb, first, second);
	if (!strcmp(verb, "take")) {
		int skip = e.qp->qp_type == IBV_QPT_UD ? sizeof(struct ibv_grh) : 0;
		struct ibv_wc wc = next_completion(e.cq);

		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		SAY("got %.*s", (int)wc.byte_len - skip, e.buffer + skip);
		return;
	} else if (!strcmp(verb, "post")) {
		post_recv(&e, 0, 0, TEXT);
	} else if (!strcmp(verb, "buffer")) {
		shrink_buffers(atoi(first));
	} else if (!strcmp(verb, "join") || !strcmp(verb, "leave")) {
		union ibv_gid group = parse_gid(first);

		CHECK_OK((*verb == 'j' ? ibv_attach_mcast : ibv_detach_mcast)(e.qp, &group, 0));
	} else if (!strcmp(verb, "tell")) {
		status = tell(first, second);
	} else {
		CHECK(atoi(second) <= LARGEST);
		for (int count = atoi(first); count-- && !status;)
			status = transfer(verb, atoi(second));
	}
	SAY("status %s", ibv_wc_status_str(status));
}

int main(int argc, char **argv)
{
	CHECK(argc >= 3);
	const int rc = !strcmp(argv[1], "rc");

	e = with_qp(open_side(), rc ? IBV_QPT_RC : IBV_QPT_UD, NULL);
	e.buffer = map_private(2 * LARGEST);
	e.mr = region(e.pd, e.buffer, 2 * LARGEST, EVERY_RIGHT);
	source_index = await_index(parse_gid(argv[2]));
	SAY("address %s %u %" PRIuPTR " %u", argv[2], e.qp->qp_num, (uintptr_t)e.buffer + TARGET,
	    e.mr->rkey);
	if (rc) {
		connect_peer(argc > 3 ? atoi(argv[3]) : 17);
	} else {
		CHECK_OK(ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR },
				       IBV_QP_STATE));
		CHECK_OK(ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS },
				       IBV_QP_STATE | IBV_QP_SQ_PSN));
	}
	SAY("connected");
	for (const char *line; (line = next_line());)
		obey(line);
}
