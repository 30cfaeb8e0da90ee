/*
 * One end of an RC connection. It prints "region ADDRESS KEY" for a buffer that names its user.
 * On a line "region ADDRESS KEY FLIP" it reads the peer's, with those bits of the key flipped.
 */
#include <inttypes.h>
#include <unistd.h>

#include "verbs.h"

enum { SIZE = 64 };

int main(void)
{
	struct endpoint e = create_endpoint(open_device(NULL), 2 * SIZE, NULL);
	char *inbox = (char *)e.buffer + SIZE;

	snprintf((char *)e.buffer, SIZE, "user %u", getuid());
	connect_through_test(&e);
	SAY("connected");
	SAY("region %" PRIxPTR " %x", (uintptr_t)e.buffer, e.mr->rkey);
	for (const char *line; (line = next_line());) {
		struct ibv_sge sge = { (uintptr_t)inbox, SIZE, e.mr->lkey };
		struct ibv_send_wr *bad, wr = {
			.sg_list = &sge,
			.num_sge = 1,
			.opcode = IBV_WR_RDMA_READ,
			.send_flags = IBV_SEND_SIGNALED,
		};
		uint32_t key, flip;

		CHECK_EQ(sscanf(line, "region %" SCNx64 " %x %x", &wr.wr.rdma.remote_addr, &key, &flip), 3);
		wr.wr.rdma.rkey = key ^ flip;
		memset(inbox, 0, SIZE);
		CHECK_OK(ibv_post_send(e.qp, &wr, &bad));
		SAY("%s: %s", ibv_wc_status_str(next_completion(e.cq).status), inbox);
	}
}
