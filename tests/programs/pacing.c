/* QP rate limits and CQ moderation. Each has a least time, and so holds on any machine. */
#include <poll.h>

#include "verbs.h"

enum { SIZE = 100000, KBIT = 8000 };

static struct endpoint a, b;
static struct ibv_comp_channel *channel;
static struct ibv_device_attr_ex device;

static void write_all(void)
{
	struct ibv_sge sge = { (uintptr_t)a.buffer, SIZE / 10, a.mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)b.buffer, b.mr->rkey } };

	for (int i = 0; i < 10; i++) {
		CHECK_OK(ibv_post_send(a.qp, &wr, &bad));
		CHECK_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
	}
}

static void rate_limit(void)
{
	struct ibv_qp_rate_limit_attr limit = { .rate_limit = KBIT, .max_burst_sz = 4096 };
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr = { 0 };

	CHECK(ibv_is_qpt_supported(device.packet_pacing_caps.supported_qpts, IBV_QPT_RC));
	/* These earn the writer a grant, which must not take it around the limit. */
	write_all();
	CHECK_OK(ibv_modify_qp_rate_limit(a.qp, &limit));
	CHECK_OK(ibv_query_qp(a.qp, &attr, IBV_QP_RATE_LIMIT, &init));
	CHECK_EQ(attr.rate_limit, KBIT);

	const long long start = now_ms();
	write_all();
	CHECK(now_ms() - start >= (SIZE - 4096) * 8 / KBIT);

	/* At the lowest rate this would take a quarter of an hour. */
	limit.rate_limit = device.packet_pacing_caps.qp_rate_limit_min;
	CHECK_OK(ibv_modify_qp_rate_limit(a.qp, &limit));
	attr.rate_limit = 0;
	CHECK_OK(ibv_modify_qp(a.qp, &attr, IBV_QP_RATE_LIMIT));
	write_all();
}

static void moderation(void)
{
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE, { 2, device.cq_mod_caps.max_cq_period + 1 } };
	struct ibv_cq *cq;
	void *cq_context;

	CHECK_EQ(ibv_modify_cq(b.cq, &attr), EINVAL);
	attr.moderate.cq_period--;
	CHECK_OK(ibv_modify_cq(b.cq, &attr));
	CHECK_OK(ibv_req_notify_cq(b.cq, 0));
	post_recv(&b, 1, 0, 8);

	const long long start = now_ms();
	post_send(&a, 2, 0, 8);
	CHECK_OK(ibv_get_cq_event(channel, &cq, &cq_context));
	CHECK(now_ms() - start >= attr.moderate.cq_period / 1000);
	ibv_ack_cq_events(cq, 1);
	CHECK_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);

	/* A CQ that goes while it holds a notification leaves no event behind. */
	CHECK_OK(ibv_req_notify_cq(b.cq, 0));
	post_recv(&b, 3, 0, 8);
	post_send(&a, 4, 0, 8);
	CHECK_COMPLETION(b.cq, 3, IBV_WC_SUCCESS);
	destroy_endpoint(&b);
	CHECK_EQ(poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, 10), 0);
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_device(NULL);

	CHECK(argc == 2);
	CHECK_OK(ibv_query_device_ex(context, NULL, &device));
	CHECK(channel = ibv_create_comp_channel(context));
	a = create_endpoint(context, SIZE, NULL);
	b = create_endpoint(context, SIZE, channel);
	connect_pair(&a, &b);
	strcmp(argv[1], "moderation") ? rate_limit() : moderation();
}
