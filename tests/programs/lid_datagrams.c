/*
 * A UD QP on InfiniBand, attached to IPoIB's broadcast group at the MLID that is its argument.
 * It prints "address LID QPN", and is driven by lines on standard input:
 *   send LID QPN WORD    answers "sent"; the MLID reaches the group
 *   recv                 answers with the next datagram: "WORD from LID", and " to the group"
 */
#include <arpa/inet.h>

#include "verbs.h"

enum { Q_KEY = 0x0b1b, GRH = sizeof(struct ibv_grh), SLOT = 128, SEND_SLOT = QUEUE_DEPTH };

static union ibv_gid group;
static uint16_t mlid;
static uint8_t slots[SEND_SLOT + 1][SLOT];
static struct ibv_mr *mr;

static struct ibv_qp *ready_qp(struct ibv_pd *pd)
{
	struct ibv_qp_init_attr init = { .cap = { 1, QUEUE_DEPTH, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = Q_KEY };
	struct ibv_qp *qp;

	CHECK(init.send_cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0));
	CHECK(init.recv_cq = ibv_create_cq(pd->context, QUEUE_DEPTH, NULL, NULL, 0));
	CHECK(qp = ibv_create_qp(pd, &init));
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	for (int slot = 0; slot < QUEUE_DEPTH; slot++) {
		struct ibv_sge sge = { (uintptr_t)slots[slot], SLOT, mr->lkey };
		struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

		CHECK_OK(ibv_post_recv(qp, &wr, &bad));
	}
	return qp;
}

static void send_word(struct ibv_qp *qp, const char *line)
{
	struct ibv_ah_attr to = { .grh.dgid = group, .port_num = 1 };
	char *word = (char *)slots[SEND_SLOT];
	struct ibv_sge sge = { (uintptr_t)word, 0, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud.remote_qkey = Q_KEY,
	};

	CHECK_EQ(sscanf(line, "send %hu %u %63s", &to.dlid, &wr.wr.ud.remote_qpn, word), 3);
	sge.length = strlen(word);
	to.is_global = to.dlid == mlid;
	CHECK(wr.wr.ud.ah = ibv_create_ah(qp->pd, &to));
	CHECK_OK(ibv_post_send(qp, &wr, &bad));
	CHECK_COMPLETION(qp->send_cq, 0, IBV_WC_SUCCESS);
	CHECK_OK(ibv_destroy_ah(wr.wr.ud.ah));
	SAY("sent");
}

static void receive_word(struct ibv_qp *qp)
{
	struct ibv_wc wc = next_completion(qp->recv_cq);
	const uint8_t *slot = slots[wc.wr_id];
	int has_grh = wc.wc_flags & IBV_WC_GRH;

	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK(!has_grh || !memcmp(slot + offsetof(struct ibv_grh, dgid), &group, sizeof(group)));
	SAY("%.*s from %u%s", (int)wc.byte_len - GRH, slot + GRH, wc.slid, has_grh ? " to the group" : "");
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_port_attr port;
	struct ibv_pd *pd;

	CHECK_EQ(argc, 2);
	mlid = atoi(argv[1]);
	CHECK_EQ(inet_pton(AF_INET6, "ff12:401b:ffff::ffff:ffff", &group), 1);
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(mr = ibv_reg_mr(pd, slots, sizeof(slots), IBV_ACCESS_LOCAL_WRITE));

	struct ibv_qp *qp = ready_qp(pd);

	CHECK_OK(ibv_attach_mcast(qp, &group, mlid));
	CHECK_OK(ibv_query_port(context, 1, &port));
	SAY("address %u %u", port.lid, qp->qp_num);
	for (const char *line; (line = next_line());)
		if (strcmp(line, "recv"))
			send_word(qp, line);
		else
			receive_word(qp);
}
