/*
 * cm_member SOURCE GROUP: joins a group from that address, prints its MGID, and is driven by lines.
 *   leave          answers "0"
 *   part           sends a datagram, and leaves without waiting for it, as mckey does
 *   receive        answers the text of the next datagram
 */
// cc: -lrdmacm
#include "cm.h"

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_UDP);
	char buffer[2][128] = { "" }, text[INET6_ADDRSTRLEN];
	struct ibv_wc wc;

	CHECK_OK(rdma_resolve_addr(id, address(argv[1], 0), address(argv[2], 0), TIMEOUT_MS));
	EXPECT(id->channel, ADDR_RESOLVED);
	struct ibv_mr *mr = rdma_reg_msgs(given_qp(id), buffer, sizeof(buffer));

	CHECK_OK(rdma_post_recv(id, NULL, buffer[1], sizeof(buffer[1]), mr));
	CHECK_OK(rdma_join_multicast(id, address(argv[2], 0), buffer));
	struct rdma_cm_event *event = TAKE(id->channel, MULTICAST_JOIN, 0);
	struct rdma_ud_param group = event->param.ud;
	struct ibv_ah *ah = ibv_create_ah(id->pd, &group.ah_attr);

	rdma_ack_cm_event(event);
	CHECK(ah && group.private_data == buffer && group.ah_attr.dlid >= 0xc000);
	CHECK_EQ(group.qkey, RDMA_UDP_QKEY);
	SAY("%s", inet_ntop(AF_INET6, &group.ah_attr.grh.dgid, text, sizeof(text)));
	strcpy(buffer[0], argv[1]);
	for (const char *line; (line = next_line());) {
		if (!strcmp(line, "receive")) {
			CHECK_EQ(rdma_get_recv_comp(id, &wc), 1);
			SAY("%s", buffer[1] + sizeof(struct ibv_grh));
		} else if (!strcmp(line, "part")) {
			CHECK_OK(rdma_post_ud_send(id, NULL, buffer[0], 64, mr, IBV_SEND_SIGNALED, ah, group.qp_num));
			SAY("%d", rdma_leave_multicast(id, address(argv[2], 0)));
		} else {
			SAY("%d", rdma_leave_multicast(id, address(argv[2], 0)));
		}
	}
}
