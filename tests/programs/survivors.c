/*
 * survivors COUNT: sends that many numbered datagrams from one QP to another, and prints the
 * numbers that arrive. At the next line of input, by when the port has no faults, it sends one
 * more, which tells it that nothing else is under way.
 */
#include "operations.h"

enum { SLOT = sizeof(struct ibv_grh) + 8 };

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	const uint32_t count = atoi(argv[1]);
	struct endpoint from = ready_for_datagrams(open_side()), to = ready_for_datagrams(from);
	struct ibv_ah_attr attr = {
		.grh = { .dgid = address_of(&to).gid, .hop_limit = 1 },
		.is_global = 1,
		.port_num = 1,
	};
	struct ibv_sge sge = entry(from.mr, SLOT, 8);
	struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, &sge, (struct remote){ 0 });

	CHECK(count < QUEUE_DEPTH);
	CHECK(wr.wr.ud.ah = ibv_create_ah(from.pd, &attr));
	wr.wr.ud.remote_qpn = to.qp->qp_num;
	wr.wr.ud.remote_qkey = QKEY;
	for (wr.imm_data = 0; wr.imm_data <= count; wr.imm_data++) {
		if (wr.imm_data == count) {
			SAY("sent");
			CHECK(next_line());
		}
		post_recv(&to, 0, 0, SLOT);
		CHECK_EQ(complete(&from, wr), IBV_WC_SUCCESS);
	}
	printf("arrived");
	for (uint32_t number; (number = received(&to, SLOT).imm_data) != count;)
		printf(" %u", number);
	printf("\n");
}
