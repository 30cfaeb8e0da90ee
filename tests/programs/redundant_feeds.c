/*
 * redundant_feeds GROUP ADDRESS1 ADDRESS2: one QP on each of two ports joins the group, on one CQ.
 * For each line "PORT MARK" the next packet must be that one. After "both MARK" it must come
 * on each port. "send PORT MARK" sends one from here.
 */
#include "ud.h"

static void expect_on_both(struct ibv_cq *cq, uint32_t mark)
{
	struct ibv_wc first = next_completion(cq), second = next_completion(cq);

	CHECK(first.status == IBV_WC_SUCCESS && second.status == IBV_WC_SUCCESS);
	CHECK(first.imm_data == mark && second.imm_data == mark && first.qp_num != second.qp_num);
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 4);
	const struct endpoint base = create_endpoint(open_device("feeds"), UD_ROOM, NULL);
	const union ibv_gid group = gid_of(argv[1]);
	struct endpoint members[2], senders[2];
	struct ibv_ah *ahs[2];
	unsigned port, mark;

	for (int i = 0; i < 2; i++) {
		members[i] = with_ud_qp(base);
		senders[i] = with_ud_qp(base);
		ahs[i] = ah_between(&senders[i], i + 1, gid_of(argv[2 + i]), group);
		/* The QP has no port yet, so its membership has to move with it. */
		CHECK_OK(ibv_attach_mcast(members[i].qp, &group, 0));
		start_ud_qp(&members[i], i + 1);
		start_ud_qp(&senders[i], i + 1);
		/* The spare requests would take the copies that must not come. */
		for (int count = 0; count < 8; count++)
			post_recv(&members[i], 0, 0, UD_ROOM);
	}
	SAY("joined");
	for (const char *line; (line = next_line());) {
		if (sscanf(line, "send %u %u", &port, &mark) == 2)
			post_datagram(&senders[port - 1], ahs[port - 1], 0xffffff, mark);
		else if (sscanf(line, "%u %u", &port, &mark) == 2)
			expect_datagram(&members[port - 1], mark);
		else if (sscanf(line, "both %u", &mark) == 1)
			expect_on_both(base.cq, mark);
		else
			FAIL("unknown line %s", line);
		SAY("status success");
	}
	return 0;
}
