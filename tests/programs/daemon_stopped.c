/* The first sends to new peers, while the test has stopped the daemon. */
#include "ud.h"

/* A call to the daemon gives up after twice this. */
enum { NO_WAIT_MS = 5000, MULTICAST_QPN = 0xffffff };

static void ping(struct endpoint *from, struct endpoint *to)
{
	post_recv(to, 1, 0, UD_ROOM);
	post_send(from, 2, 0, UD_MESSAGE);
	CHECK_COMPLETION(to->cq, 1, IBV_WC_SUCCESS);
	CHECK_COMPLETION(from->cq, 2, IBV_WC_SUCCESS);
}

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	/* Each CQ has a shard of its own, and shards reach each other as processes do. */
	struct endpoint a = create_endpoint(context, UD_ROOM, NULL);
	struct endpoint b = create_endpoint(context, UD_ROOM, NULL);
	struct endpoint sender = with_ud_qp(a);
	struct endpoint receiver = with_ud_qp(create_endpoint(context, UD_ROOM, NULL));
	const union ibv_gid own = gid_of("127.0.0.1"), group = gid_of("239.1.2.3");
	struct ibv_ah *unicast = ah_between(&sender, 1, own, own);
	struct ibv_ah *multicast = ah_between(&sender, 1, own, group);

	connect_pair(&a, &b);
	start_ud_qp(&sender, 1);
	start_ud_qp(&receiver, 1);
	CHECK_OK(ibv_attach_mcast(receiver.qp, &group, 0));
	post_recv(&receiver, 0, 0, UD_ROOM);
	post_recv(&receiver, 0, 0, UD_ROOM);
	pause_at("ready");

	const long long start = now_ms();

	ping(&a, &b);
	post_datagram(&sender, unicast, receiver.qp->qp_num, 1);
	post_datagram(&sender, multicast, MULTICAST_QPN, 2);
	/* The datagrams wait for the daemon, but nothing else in their shard does. */
	ping(&b, &a);
	CHECK(now_ms() - start < NO_WAIT_MS);
	/* They are not dropped after half a second, as those for a receiver without room are. */
	while (now_ms() - start < 700)
		ping(&a, &b);
	pause_at("posted");

	expect_datagram(&receiver, 1);
	expect_datagram(&receiver, 2);
	return 0;
}
