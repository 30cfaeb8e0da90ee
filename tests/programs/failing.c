/*
 * Meets the failures of `uhca run --fail`.
 *
 *   calls                 The first of each call is to fail, and the second to work.
 *   completions STATUS... The second of every three send requests is to end with the next of these,
 *                         once for each opcode and interface.
 *   later                 Allocates a PD for each line of its input, and says how that went.
 *   datagrams             The second send request is to fail.
 */
// cc: -lrdmacm
#include "cm.h"
#include "verbs.h"

/* Each makes a call twice. They differ in how the first one has to report `error`. */
#define TWICE_NULL(call, error)           \
	do {                              \
		CHECK(!(call));           \
		CHECK_EQ(errno, error);   \
		CHECK(call);              \
	} while (0)
#define TWICE(call, result)               \
	do {                              \
		CHECK_EQ(call, result);   \
		CHECK_OK(call);           \
	} while (0)
#define TWICE_ERRNO(call, error)          \
	do {                              \
		REFUSED(call, error);     \
		CHECK_OK(call);           \
	} while (0)

static void queries(struct ibv_context *context)
{
	struct ibv_gid_entry entries[64];
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	union ibv_gid gid;
	__be16 pkey;

	TWICE(ibv_query_device(context, &device), EIO);
	TWICE(ibv_query_port(context, 1, &port), EIO);
	TWICE_ERRNO(ibv_query_gid(context, 1, 0, &gid), EIO);
	TWICE_ERRNO(ibv_query_pkey(context, 1, 0, &pkey), ENOENT);
	CHECK_EQ(ibv_query_gid_table(context, entries, 64, 0), -EIO);
	CHECK(ibv_query_gid_table(context, entries, 64, 0) > 0);
}

static struct ibv_qp *extended_qp(struct endpoint *e)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = e->cq,
		.recv_cq = e->cq,
		.cap = { 4, 4, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = e->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
	};

	return ibv_create_qp_ex(e->context, &init);
}

static int to_init(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS };

	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

static enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

static int send_batch(struct ibv_qp *qp, uint64_t id)
{
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

	ibv_wr_start(ex);
	ex->wr_id = id;
	ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(ex, 0, 0);
	ibv_wr_set_sge_list(ex, 0, NULL);
	return ibv_wr_complete(ex);
}

static void connection_calls(void)
{
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	struct rdma_event_channel *channel, *of_server;
	struct rdma_cm_id *client, *listener, *server;
	struct rdma_cm_event *event;

	TWICE_NULL(channel = rdma_create_event_channel(), EMFILE);
	TWICE_ERRNO(rdma_create_id(channel, &client, NULL, RDMA_PS_TCP), ENOMEM);
	of_server = new_channel();
	listener = new_id(of_server, RDMA_PS_TCP);
	TWICE_ERRNO(rdma_bind_addr(listener, address("127.0.0.1", PORT)), EADDRINUSE);
	TWICE_ERRNO(rdma_listen(listener, 1), EADDRINUSE);
	TWICE_ERRNO(rdma_resolve_addr(client, NULL, address("127.0.0.1", PORT), TIMEOUT_MS), ENOMEM);
	TWICE_ERRNO(rdma_get_cm_event(channel, &event), EINTR);
	CHECK_EQ(event->event, RDMA_CM_EVENT_ADDR_RESOLVED);
	rdma_ack_cm_event(event);
	TWICE_ERRNO(rdma_resolve_route(client, TIMEOUT_MS), ENOMEM);
	EXPECT(channel, ROUTE_RESOLVED);
	CHECK_OK(rdma_create_qp(client, NULL, &init));
	TWICE_ERRNO(rdma_connect(client, NULL), ENOMEM);
	event = TAKE(of_server, CONNECT_REQUEST, 0);
	server = event->id;
	rdma_ack_cm_event(event);
	init.send_cq = init.recv_cq = NULL;
	CHECK_OK(rdma_create_qp(server, NULL, &init));
	/* librdmacm reacts as it does to the kernel's refusal. */
	REFUSED(rdma_accept(server, NULL), ENOMEM);
	CHECK_EQ(state_of(server->qp), IBV_QPS_ERR);
	TWICE_ERRNO(rdma_reject(server, NULL, 0), ENOMEM);
	rdma_ack_cm_event(TAKE(channel, REJECTED, BY_CONSUMER));
}

static void calls(void)
{
	static uint8_t buffer[64];
	struct ibv_send_wr *bad_send = NULL, send = { .wr_id = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
	struct ibv_recv_wr *bad_recv = NULL, recv = { 0 };
	struct ibv_comp_channel *channel;
	struct ibv_device **list;
	struct endpoint e = { 0 };
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *unused;

	TWICE_NULL(list = ibv_get_device_list(NULL), ENOMEM);
	TWICE_NULL(e.context = ibv_open_device(list[0]), ENOMEM);
	queries(e.context);
	TWICE_NULL(e.pd = ibv_alloc_pd(e.context), ENOMEM);
	CHECK(e.mr = ibv_reg_mr(e.pd, buffer, sizeof(buffer), ALL_ACCESS));
	TWICE_NULL(ibv_reg_mr(ibv_alloc_pd(e.context), buffer, sizeof(buffer), 0), EFAULT);
	TWICE_NULL(channel = ibv_create_comp_channel(e.context), EMFILE);
	TWICE_NULL(e.cq = ibv_create_cq(e.context, 8, NULL, channel, 0), ENOMEM);
	TWICE_NULL(e.qp = extended_qp(&e), ENOMEM);
	CHECK_EQ(to_init(e.qp), EINVAL);
	CHECK_EQ(state_of(e.qp), IBV_QPS_RESET);
	CHECK_OK(to_init(e.qp));
	connect_to(&e, address_of(&e));

	TWICE(ibv_req_notify_cq(e.cq, 0), EIO);
	TWICE(ibv_post_recv(e.qp, &recv, &bad_recv), ENOMEM);
	TWICE(ibv_post_send(e.qp, &send, &bad_send), ENOMEM);
	CHECK(bad_recv == &recv && bad_send == &send);
	CHECK_EQ(send_batch(e.qp, 2), ENOMEM);
	CHECK_OK(send_batch(e.qp, 3));
	TWICE_ERRNO(ibv_get_cq_event(channel, &cq, &unused), EINTR);
	ibv_ack_cq_events(cq, 1);
	CHECK_EQ(ibv_poll_cq(e.cq, 1, &wc), -EINVAL);
	/* What was refused has not been posted. */
	CHECK_COMPLETION(e.cq, 1, IBV_WC_SUCCESS);
	CHECK_COMPLETION(e.cq, 3, IBV_WC_SUCCESS);

	CHECK_EQ(ibv_destroy_qp(e.qp), EBUSY);
	CHECK_EQ(state_of(e.qp), IBV_QPS_RTS);
	CHECK_OK(ibv_destroy_qp(e.qp));
	TWICE(ibv_destroy_cq(e.cq), EBUSY);
	TWICE(ibv_dereg_mr(e.mr), EBUSY);
	TWICE(ibv_dealloc_pd(e.pd), EBUSY);
	connection_calls();
}

static struct endpoint extended_endpoint(struct ibv_context *context)
{
	struct endpoint e = create_endpoint(context, 8192, NULL);

	CHECK_OK(ibv_destroy_qp(e.qp));
	CHECK(e.qp = extended_qp(&e));
	CHECK_OK(to_init(e.qp));
	return e;
}

static void post_three(struct endpoint *e, struct endpoint *peer, enum ibv_wr_opcode opcode, bool is_batch)
{
	struct ibv_sge sge = { (uintptr_t)e->buffer, 8192, e->mr->lkey };
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(e->qp);
	struct ibv_send_wr list[3], *bad;

	if (is_batch)
		ibv_wr_start(ex);
	for (int i = 0; i < 3; i++) {
		/* An error is reported even for a request that is not signalled. */
		list[i] = (struct ibv_send_wr){
			.wr_id = i, .next = i < 2 ? &list[i + 1] : NULL, .sg_list = &sge, .num_sge = 1,
			.opcode = opcode, .send_flags = i ? 0 : IBV_SEND_SIGNALED,
			.wr.rdma = { (uintptr_t)peer->buffer, peer->mr->rkey },
		};
		if (!is_batch)
			continue;
		ex->wr_id = i;
		ex->wr_flags = list[i].send_flags;
		if (opcode == IBV_WR_SEND)
			ibv_wr_send(ex);
		else
			(opcode == IBV_WR_RDMA_READ ? ibv_wr_rdma_read : ibv_wr_rdma_write)(
				ex, peer->mr->rkey, (uintptr_t)peer->buffer);
		ibv_wr_set_sge_list(ex, 1, &sge);
	}
	CHECK_OK(is_batch ? ibv_wr_complete(ex) : ibv_post_send(e->qp, list, &bad));
	CHECK_EQ(list[1].send_flags, 0);
}

static void completion(struct ibv_context *context, int status, enum ibv_wr_opcode opcode, bool is_batch)
{
	struct endpoint e = extended_endpoint(context), peer = extended_endpoint(context);
	bool is_refused = status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR;
	struct ibv_async_event event;
	struct ibv_wc wc;

	connect_pair(&e, &peer);
	post_recv(&e, 9, 0, 1);
	post_recv(&peer, 0, 0, 8192);
	post_recv(&peer, 1, 0, 8192);
	post_three(&e, &peer, opcode, is_batch);
	CHECK_COMPLETION(e.cq, 0, IBV_WC_SUCCESS);
	CHECK_COMPLETION(e.cq, 1, status);
	CHECK_COMPLETION(e.cq, 2, IBV_WC_WR_FLUSH_ERR);
	CHECK_COMPLETION(e.cq, 9, IBV_WC_WR_FLUSH_ERR);
	CHECK_EQ(state_of(e.qp), IBV_QPS_ERR);
	if (opcode == IBV_WR_SEND)
		CHECK_COMPLETION(peer.cq, 0, IBV_WC_SUCCESS);
	CHECK_EQ(state_of(peer.qp), is_refused ? IBV_QPS_ERR : IBV_QPS_RTS);
	if (is_refused) {
		CHECK_COMPLETION(peer.cq, opcode == IBV_WR_SEND, IBV_WC_WR_FLUSH_ERR);
		CHECK_OK(ibv_get_async_event(context, &event));
		CHECK(event.element.qp == peer.qp);
		CHECK_EQ(event.event_type, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
		ibv_ack_async_event(&event);
	} else {
		CHECK_EQ(ibv_poll_cq(peer.cq, 1, &wc), 0);
	}
	destroy_endpoint(&e);
	destroy_endpoint(&peer);
}

/* A UD QP goes to SQE, from which it can go on. */
static void datagrams(struct ibv_context *context)
{
	struct endpoint e = create_endpoint(context, 64, NULL);
	struct ibv_qp_init_attr init = { .send_cq = e.cq, .recv_cq = e.cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_UD, .sq_sig_all = 1 };
	struct ibv_ah_attr path = { .grh.dgid = address_of(&e).gid, .is_global = 1, .port_num = 1 };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND };
	struct ibv_qp *qp = ibv_create_qp(e.pd, &init);

	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	CHECK(send.wr.ud.ah = ibv_create_ah(e.pd, &path));
	send.wr.ud.remote_qpn = qp->qp_num;
	for (send.wr_id = 1; send.wr_id <= 3; send.wr_id++) {
		CHECK_OK(ibv_post_send(qp, &send, &bad));
		CHECK_COMPLETION(e.cq, send.wr_id, send.wr_id == 2 ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_SUCCESS);
		CHECK_EQ(state_of(qp), send.wr_id == 2 ? IBV_QPS_SQE : IBV_QPS_RTS);
		CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	}
}

int main(int argc, char **argv)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };

	if (!strcmp(argv[1], "calls")) {
		calls();
		return 0;
	}
	struct ibv_context *context = open_device(NULL);

	if (!strcmp(argv[1], "later")) {
		struct endpoint e = create_endpoint(context, 64, NULL);

		connect_to(&e, address_of(&e));
		SAY("ready");
		while (next_line())
			SAY("%s", ibv_alloc_pd(context) ? "allocated" : strerror(errno));
	}
	if (!strcmp(argv[1], "datagrams"))
		datagrams(context);
	for (int i = 2; i < argc; i++)
		for (int way = 0; way < 6; way++)
			completion(context, atoi(argv[i]), opcodes[way / 2], way % 2);
	return 0;
}
