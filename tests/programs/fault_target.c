/*
 * Two RC QPs, 0 and 1, that connect to another process's, and a QP 2 in INIT with an SRQ. It obeys:
 *   write I   an RDMA write, and its status      recv I    posts a receive
 *   poll I    the next completion's status       state I   the QP's state
 *   qpn I     the QP's number
 *   event     the next asynchronous event and its object's index, or "none"
 */
#include <fcntl.h>

#include "verbs.h"

enum { SIZE = 64, QPS = 3 };

static struct endpoint ends[QPS];
static struct {
	unsigned long address;
	unsigned key;
} regions[2];

static void write_to_peer(int i)
{
	struct ibv_sge sge = { (uintptr_t)ends[i].buffer, SIZE, ends[i].mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { regions[i].address, regions[i].key },
	};

	CHECK_OK(ibv_post_send(ends[i].qp, &wr, &bad));
}

static void say_completion(int i)
{
	SAY("%s", ibv_wc_status_str(next_completion(ends[i].cq).status));
}

static void say_event(struct ibv_context *context)
{
	struct ibv_async_event event;
	int i = 0;

	if (ibv_get_async_event(context, &event)) {
		SAY("none");
		return;
	}
	while (event.element.qp != ends[i].qp && event.element.cq != ends[i].cq)
		CHECK(++i < QPS);
	SAY("%s %d", ibv_event_type_str(event.event_type), i);
	ibv_ack_async_event(&event);
}

static void give_srq(struct endpoint *e)
{
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_qp_init_attr init = { .send_cq = e->cq, .recv_cq = e->cq, .qp_type = IBV_QPT_RC };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	CHECK_OK(ibv_destroy_qp(e->qp));
	CHECK(init.srq = ibv_create_srq(e->pd, &srq));
	CHECK(e->qp = ibv_create_qp(e->pd, &init));
	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
						     IBV_QP_ACCESS_FLAGS));
}

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	const char *line;
	int i;

	CHECK_OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	for (i = 0; i < QPS; i++)
		ends[i] = create_endpoint(context, SIZE, NULL);
	give_srq(&ends[2]);
	for (i = 0; i < 2; i++) {
		connect_through_test(&ends[i]);
		SAY("%lx %x", (unsigned long)ends[i].buffer, ends[i].mr->rkey);
		CHECK(line = next_line());
		CHECK_EQ(sscanf(line, "%lx %x", &regions[i].address, &regions[i].key), 2);
	}
	while ((line = next_line())) {
		if (sscanf(line, "write %d", &i) == 1) {
			write_to_peer(i);
			say_completion(i);
		} else if (sscanf(line, "recv %d", &i) == 1) {
			post_recv(&ends[i], 0, 0, SIZE);
			SAY("posted");
		} else if (sscanf(line, "poll %d", &i) == 1) {
			say_completion(i);
		} else if (sscanf(line, "state %d", &i) == 1) {
			CHECK_OK(ibv_query_qp(ends[i].qp, &attr, IBV_QP_STATE, &init));
			SAY("%d", attr.qp_state);
		} else if (sscanf(line, "qpn %d", &i) == 1) {
			SAY("%#x", ends[i].qp->qp_num);
		} else {
			say_event(context);
		}
	}
	return 0;
}
