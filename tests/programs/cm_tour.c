/* A server and a client that connect in each way librdmacm has, and send over each connection. */
// cc: -lrdmacm
#include "cm.h"

/* The most private data that each message has room for. */
enum { IN_REQ = 56, IN_REP = 196, IN_REJ = 148, IN_SIDR_REQ = 180, IN_SIDR_REP = 136 };
enum { TOS = 0x68, ACK_TIMEOUT = 15, GRH = 40, SIZE = 200 };

/* The bytes depend on the length, so that no message passes for another. */
static const void *pattern(size_t length)
{
	static unsigned char bytes[255];

	for (size_t i = 0; i < length; i++)
		bytes[i] = length + i * 7;
	return bytes;
}

static struct rdma_conn_param private(size_t length)
{
	return (struct rdma_conn_param){ .private_data = pattern(length), .private_data_len = length,
					 .retry_count = 6, .rnr_retry_count = 7 };
}

/* Connected and datagram events have the private data in the same place. */
static void check_private(struct rdma_cm_event *event, size_t length)
{
	CHECK_EQ(event->param.conn.private_data_len, length);
	CHECK(!memcmp(event->param.conn.private_data, pattern(length), length));
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			      IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC,
			      &(struct ibv_qp_init_attr){ 0 }));
	return attr;
}

static char buffer[GRH + SIZE];

static struct ibv_mr *prepare(struct ibv_qp *qp)
{
	struct ibv_mr *mr = ibv_reg_mr(qp->pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_recv_wr *bad;

	CHECK(mr);
	memset(buffer, 0, sizeof(buffer));
	struct ibv_sge sge = { (uintptr_t)buffer, sizeof(buffer), mr->lkey };
	CHECK_OK(ibv_post_recv(qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }, &bad));
	return mr;
}

static struct ibv_wc completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	while (!ibv_poll_cq(cq, 1, &wc))
		poll(NULL, 0, 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	return wc;
}

static void receive(struct ibv_qp *qp, struct ibv_mr *mr)
{
	size_t offset = qp->qp_type == IBV_QPT_UD ? GRH : 0;

	CHECK_EQ(completion(qp->recv_cq).byte_len, offset + SIZE);
	CHECK(!memcmp(buffer + offset, pattern(SIZE), SIZE));
	CHECK_OK(ibv_dereg_mr(mr));
}

/* `to` is for a datagram. */
static void transmit(struct ibv_qp *qp, struct rdma_ud_param *to)
{
	struct ibv_mr *mr = ibv_reg_mr(qp->pd, memcpy(buffer, pattern(SIZE), SIZE), SIZE, 0);

	CHECK(mr);
	struct ibv_sge sge = { (uintptr_t)buffer, SIZE, mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
					.send_flags = IBV_SEND_SIGNALED };
	if (to) {
		CHECK(wr.wr.ud.ah = ibv_create_ah(qp->pd, &to->ah_attr));
		wr.wr.ud.remote_qpn = to->qp_num;
		wr.wr.ud.remote_qkey = to->qkey;
	}
	CHECK_OK(ibv_post_send(qp, &wr, &bad));
	completion(qp->send_cq);
	CHECK_OK(ibv_dereg_mr(mr));
}

/* A QP that librdmacm knows nothing of. */
static struct ibv_qp *external_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wishes = qp_wishes(IBV_QPT_RC);
	struct ibv_qp *qp;

	CHECK(wishes.send_cq = wishes.recv_cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0));
	CHECK(qp = ibv_create_qp(ibv_alloc_pd(id->verbs), &wishes));
	return qp;
}

static void make_ready(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state };
		int mask;

		CHECK_OK(rdma_init_qp_attr(id, &attr, &mask));
		CHECK_OK(ibv_modify_qp(qp, &attr, mask));
	}
}

/* The id gets a channel of its own, so that the next request cannot come between its events. */
static struct rdma_cm_id *request(struct rdma_cm_id *server, size_t length)
{
	struct rdma_cm_event *event = TAKE(server->channel, CONNECT_REQUEST, 0);
	struct rdma_cm_id *id = event->id;

	CHECK(event->listen_id == server);
	check_private(event, length);
	rdma_ack_cm_event(event);
	CHECK_OK(rdma_migrate_id(id, new_channel()));
	return id;
}

static struct rdma_cm_id *endpoint(const char *ip, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr wishes = qp_wishes(IBV_QPT_RC);
	struct rdma_cm_id *id;

	CHECK_OK(rdma_getaddrinfo(ip, "7472", &hints, &found));
	CHECK_OK(rdma_create_ep(&id, found, NULL, &wishes));
	rdma_freeaddrinfo(found);
	return id;
}

static void serve(const char *ip)
{
	struct rdma_cm_id *connected = listener(RDMA_PS_TCP, strchr(ip, ':') ? "::" : "0.0.0.0", 1);
	struct rdma_cm_id *datagram = listener(RDMA_PS_UDP, ip, 1);
	struct rdma_cm_id *synchronous = endpoint(ip, RAI_PASSIVE), *id;

	CHECK_OK(rdma_listen(synchronous, 1));
	SAY("listening");

	id = request(connected, IN_REQ);
	CHECK_OK(rdma_reject(id, pattern(IN_REJ), IN_REJ));
	destroy_both(id);

	for (int round = 0; round < 2; round++) {
		id = given_qp(request(connected, IN_REQ));
		check_address(rdma_get_local_addr(id), address(ip, PORT));
		CHECK_EQ(ntohs(rdma_get_dst_port(id)), PORT + 9);
		struct ibv_mr *mr = prepare(id->qp);
		struct rdma_conn_param terms = private(IN_REP);
		terms.responder_resources = 3, terms.initiator_depth = 2;
		CHECK_OK(rdma_accept(id, &terms));
		EXPECT(id->channel, ESTABLISHED);
		receive(id->qp, mr);
		EXPECT(id->channel, DISCONNECTED);
		struct ibv_qp_attr attr = query(id->qp);
		CHECK_EQ(attr.ah_attr.grh.traffic_class, TOS);
		CHECK_EQ(attr.retry_cnt, 6);
		CHECK_EQ(attr.max_dest_rd_atomic, 3);
		CHECK_EQ(attr.max_rd_atomic, 2);
		CHECK_OK(rdma_disconnect(id));
		destroy_both(id);
	}

	id = request(connected, IN_REQ);
	struct ibv_qp *qp = external_qp(id);
	struct rdma_conn_param terms = private(IN_REP);
	make_ready(id, qp);
	terms.qp_num = qp->qp_num;
	CHECK_OK(rdma_accept(id, &terms));
	EXPECT(id->channel, ESTABLISHED);
	transmit(qp, NULL);
	CHECK_OK(rdma_disconnect(id));
	EXPECT(id->channel, DISCONNECTED);
	destroy_both(id);

	CHECK_OK(rdma_get_request(synchronous, &id));
	struct ibv_mr *mr = prepare(id->qp);
	CHECK_OK(rdma_accept(id, NULL));
	receive(id->qp, mr);
	EXPECT(id->channel, DISCONNECTED);
	rdma_destroy_ep(id);

	id = request(datagram, IN_SIDR_REQ);
	CHECK_OK(rdma_reject(id, NULL, 0));
	destroy_both(id);
	id = given_qp(request(datagram, IN_SIDR_REQ));
	mr = prepare(id->qp);
	terms = private(IN_SIDR_REP);
	CHECK_OK(rdma_accept(id, &terms));
	receive(id->qp, mr);
	destroy_both(id);
}

static struct rdma_cm_id *dial(struct rdma_cm_id *id, const char *ip, size_t length)
{
	given_qp(resolve(id, ip));
	check_address(rdma_get_peer_addr(id), address(ip, PORT));
	struct rdma_conn_param terms = private(length);
	terms.responder_resources = 2, terms.initiator_depth = 3;
	CHECK_OK(rdma_connect(id, &terms));
	return id;
}

static void call(const char *ip)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *id = dial(new_id(channel, RDMA_PS_TCP), ip, IN_REQ);
	struct rdma_cm_event *event = TAKE(channel, REJECTED, BY_CONSUMER);

	check_private(event, IN_REJ);
	rdma_ack_cm_event(event);
	destroy(id);

	/* The second time it is at once, and from the same port. */
	for (int round = 0; round < 2; round++) {
		id = new_id(channel, RDMA_PS_TCP);
		CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ TOS }, 1));
		CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
					 &(uint8_t){ ACK_TIMEOUT }, 1));
		CHECK_OK(rdma_bind_addr(id, address(strchr(ip, ':') ? "::" : "0.0.0.0", PORT + 9)));
		dial(id, ip, IN_REQ);
		check_private(event = TAKE(channel, ESTABLISHED, 0), IN_REP);
		rdma_ack_cm_event(event);
		struct ibv_qp_attr attr = query(id->qp);
		CHECK_EQ(attr.qp_state, IBV_QPS_RTS);
		CHECK_EQ(attr.ah_attr.grh.traffic_class, TOS);
		CHECK_EQ(attr.timeout, ACK_TIMEOUT);
		CHECK_EQ(attr.max_dest_rd_atomic, 2);
		CHECK_EQ(attr.max_rd_atomic, 3);
		transmit(id->qp, NULL);
		CHECK_OK(rdma_disconnect(id));
		EXPECT(channel, DISCONNECTED);
		CHECK_EQ(query(id->qp).qp_state, IBV_QPS_ERR);
		destroy(id);
	}

	id = resolve(new_id(channel, RDMA_PS_TCP), ip);
	struct ibv_qp *qp = external_qp(id);
	struct rdma_conn_param terms = private(IN_REQ);
	terms.qp_num = qp->qp_num;
	CHECK_OK(rdma_connect(id, &terms));
	check_private(event = TAKE(channel, CONNECT_RESPONSE, 0), IN_REP);
	rdma_ack_cm_event(event);
	make_ready(id, qp);
	struct ibv_mr *mr = prepare(qp);
	CHECK_OK(rdma_establish(id));
	receive(qp, mr);
	EXPECT(channel, DISCONNECTED);
	destroy(id);

	id = endpoint(ip, 0);
	CHECK_OK(rdma_connect(id, NULL));
	transmit(id->qp, NULL);
	CHECK_OK(rdma_disconnect(id));
	rdma_destroy_ep(id);

	/* The status of a SIDR_REP that rejects. */
	id = dial(new_id(channel, RDMA_PS_UDP), ip, IN_SIDR_REQ);
	rdma_ack_cm_event(TAKE(channel, UNREACHABLE, 2));
	destroy(id);
	id = dial(new_id(channel, RDMA_PS_UDP), ip, IN_SIDR_REQ);
	check_private(event = TAKE(channel, ESTABLISHED, 0), IN_SIDR_REP);
	CHECK_EQ(event->param.ud.qkey, RDMA_UDP_QKEY);
	transmit(id->qp, &event->param.ud);
	rdma_ack_cm_event(event);
	pause_at("done");
}

static const struct scene scenes[] = { { "serve", serve }, { "call", call } };
PLAY(scenes)
