/*
 * Sends IPoIB packets of the test's making to the LID and QP number that are its arguments. Each
 * line on standard input is one packet in hexadecimal, answered by the completion's status:
 *   registered HEX      all of it lies in a region
 *   stray HEX           the 4-byte header lies on the stack, under that region's key
 */
#include "verbs.h"

enum { Q_KEY = 0x0b1b, HEADER = 4 };

static uint8_t packet[128];

static void restart(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET, .port_num = 1, .qkey = Q_KEY };

	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_INIT;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 2, 1, 0 }, .qp_type = IBV_QPT_UD };
	struct ibv_ah_attr to = { .port_num = 1 };
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED };
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_qp *qp;

	CHECK_EQ(argc, 3);
	to.dlid = atoi(argv[1]);
	wr.wr.ud.remote_qpn = atoi(argv[2]);
	wr.wr.ud.remote_qkey = Q_KEY;
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(mr = ibv_reg_mr(pd, packet, sizeof(packet), 0));
	CHECK(init.send_cq = init.recv_cq = ibv_create_cq(context, 2, NULL, NULL, 0));
	CHECK(qp = ibv_create_qp(pd, &init));
	CHECK(wr.wr.ud.ah = ibv_create_ah(pd, &to));
	restart(qp);

	for (const char *line; (line = next_line());) {
		const char *hex = strchr(line, ' ');
		uint8_t stray[HEADER];
		uint32_t length = 0;

		CHECK(hex++);
		while (length < sizeof(packet) && sscanf(hex + 2 * length, "%2hhx", &packet[length]) == 1)
			length++;
		memcpy(stray, packet, HEADER);

		struct ibv_sge parts[] = {
			{ (uintptr_t)(line[0] == 's' ? stray : packet), length < HEADER ? length : HEADER, mr->lkey },
			{ (uintptr_t)packet + HEADER, length - HEADER, mr->lkey },
		};
		wr.sg_list = parts;
		wr.num_sge = length > HEADER ? 2 : 1;
		CHECK_OK(ibv_post_send(qp, &wr, &bad));

		enum ibv_wc_status status = next_completion(init.send_cq).status;

		if (status != IBV_WC_SUCCESS)
			restart(qp);
		SAY("%s", ibv_wc_status_str(status));
	}
}
