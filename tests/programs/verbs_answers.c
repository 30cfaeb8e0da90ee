/* Prints the answers to edge cases of the verbs. Usage: verbs_answers DEVICE ADDRESS */
#include "answers.h"

static const struct { enum ibv_qp_type type; const char *name; } types[] = {
	{ IBV_QPT_RC, "RC" }, { IBV_QPT_UC, "UC" }, { IBV_QPT_UD, "UD" },
};
static const char *const states[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
static const char *const bits[] = {
	"STATE", "CUR_STATE", "SQD_NOTIFY", "ACCESS", "PKEY_INDEX", "PORT", "QKEY", "AV", "PATH_MTU",
	"TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_RD_ATOMIC", NULL, "MIN_RNR_TIMER", "SQ_PSN",
	"MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP", "DEST_QPN",
};

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static uint8_t *buffer;

static void advance(struct ibv_qp *qp, enum ibv_qp_state goal, uint32_t peer)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= goal; state++) {
		struct ibv_qp_attr attr = attributes(state, peer);

		if (state <= IBV_QPS_RTS || state == goal)
			CHECK_OK(ibv_modify_qp(qp, &attr, needed(qp->qp_type, state)));
	}
}

static struct ibv_qp *qp_on(struct ibv_cq *own, enum ibv_qp_type type, enum ibv_qp_state state)
{
	struct ibv_qp_init_attr init = plain_qp(type, own);
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	CHECK(qp);
	advance(qp, state, qp->qp_num);
	/* Soft-RoCE drains in a tasklet, and refuses changes until that has run. */
	for (int tries = 0; state == IBV_QPS_SQD; tries++) {
		struct ibv_qp_attr attr;

		CHECK(tries < 1000000);
		CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
		if (!attr.sq_draining)
			break;
	}
	return qp;
}

static int modify(enum ibv_qp_type type, enum ibv_qp_state from, struct ibv_qp_attr attr, int mask)
{
	struct ibv_qp *qp = qp_on(cq, type, from);

	attr.cur_qp_state = from;
	const int status = ibv_modify_qp(qp, &attr, mask);
	CHECK_OK(ibv_destroy_qp(qp));
	return status;
}

static void transitions(enum ibv_qp_type type, const char *name)
{
	for (int from = 0; from <= IBV_QPS_ERR; from++)
		for (int to = 0; from != IBV_QPS_SQE && to <= IBV_QPS_ERR; to++)
			STATUS(modify(type, from, attributes(to, 2), to == from + 1 ? needed(type, to) : IBV_QP_STATE),
			       "%s from %s to %s", name, states[from], states[to]);
	for (int from = 0; from <= IBV_QPS_RTS; from++) {
		const int to = from == IBV_QPS_RTS ? from : from + 1;
		const int mask = to == from ? IBV_QP_STATE : needed(type, to);

		for (size_t bit = 0; bit < COUNT(bits); bit++)
			if (bits[bit])
				STATUS(modify(type, from, attributes(to, 2), mask ^ 1 << bit), "%s from %s to %s %s %s",
				       name, states[from], states[to], mask >> bit & 1 ? "without" : "with", bits[bit]);
	}
}

#define WITH(to, change)                                                                             \
	do {                                                                                         \
		struct ibv_qp_attr attr = attributes(IBV_QPS_##to, 2);                               \
		attr.change;                                                                         \
		STATUS(modify(IBV_QPT_RC, attr.qp_state - 1, attr, needed(IBV_QPT_RC, attr.qp_state)), \
		       #to " with %s", #change);                                                     \
	} while (0)

#define HANDLE(change)                                                                   \
	do {                                                                             \
		struct ibv_ah_attr attr = to_self;                                       \
		change;                                                                  \
		MADE(ibv_create_ah(pd, &attr), ibv_destroy_ah, "create_ah with %s", #change); \
	} while (0)

static void values(void)
{
	WITH(INIT, port_num = 0);
	WITH(INIT, port_num = 2);
	WITH(INIT, pkey_index = 1);
	WITH(INIT, qp_access_flags = 0);
	WITH(RTR, ah_attr.is_global = 0);
	WITH(RTR, ah_attr.port_num = 0);
	WITH(RTR, ah_attr.port_num = 2);
	WITH(RTR, ah_attr.grh.sgid_index = 9);
	WITH(RTR, ah_attr.grh.hop_limit = 0);
	WITH(RTR, ah_attr.grh.flow_label = -1);
	WITH(RTR, ah_attr.sl = 16);
	WITH(RTR, ah_attr = toward(NOBODY));
	WITH(RTR, ah_attr = toward("198.51.100.1"));
	WITH(RTR, ah_attr.grh.dgid = (union ibv_gid){ 0 });
	WITH(RTR, path_mtu = 0);
	WITH(RTR, path_mtu = IBV_MTU_256);
	WITH(RTR, path_mtu = IBV_MTU_4096);
	WITH(RTR, path_mtu = 6);
	WITH(RTR, rq_psn = -1);
	WITH(RTR, dest_qp_num = 0);
	WITH(RTR, dest_qp_num = 0xffffff);
	WITH(RTR, min_rnr_timer = 31);
	WITH(RTR, min_rnr_timer = 32);
	WITH(RTR, max_dest_rd_atomic = 0);
	WITH(RTR, max_dest_rd_atomic = 255);
	WITH(RTS, sq_psn = -1);
	WITH(RTS, timeout = 0);
	WITH(RTS, timeout = 31);
	WITH(RTS, timeout = 32);
	WITH(RTS, retry_cnt = 8);
	WITH(RTS, rnr_retry = 8);
	WITH(RTS, max_rd_atomic = 0);
	WITH(RTS, max_rd_atomic = 255);
	HANDLE(attr.sl = 0);
	HANDLE(attr.is_global = 0);
	HANDLE(attr.port_num = 0);
	HANDLE(attr.grh.sgid_index = 9);
	HANDLE(attr = toward(NOBODY));
	HANDLE(attr = toward("239.1.1.1"));

	struct ibv_qp *qp = qp_on(cq, IBV_QPT_RC, IBV_QPS_RTS);
	struct ibv_qp_attr attr;
	CHECK_OK(ibv_query_qp(qp, &attr, 0x1fffff, &(struct ibv_qp_init_attr){ 0 }));
	SAY("query_qp: state %d mtu %d hops %d access %x timeout %d retries %d %d rnr timer %d reads %d %d migration %d",
	    attr.qp_state, attr.path_mtu, attr.ah_attr.grh.hop_limit, attr.qp_access_flags, attr.timeout,
	    attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer, attr.max_rd_atomic, attr.max_dest_rd_atomic,
	    attr.path_mig_state);
	CHECK_OK(ibv_destroy_qp(qp));
}

#define REGION(...) MADE((ibv_reg_mr_iova2)(pd, __VA_ARGS__), ibv_dereg_mr, "reg_mr %s", #__VA_ARGS__)
#define AT(address, length) address, length, (uintptr_t)(address)

static void regions(void)
{
	uint8_t *read_only = map(PAGE, PROT_READ, MAP_PRIVATE), *write_only = map(PAGE, PROT_WRITE, MAP_PRIVATE);
	uint8_t *closed = map(PAGE, PROT_NONE, MAP_PRIVATE), *holed = map_private(3 * PAGE);

	CHECK_OK(munmap(holed + PAGE, PAGE));
	REGION(AT(holed, 3 * PAGE), 0);
	REGION(AT(holed, PAGE), 0);
	REGION(AT(holed, PAGE + 1), 0);
	REGION(AT(NULL, 0), 0);
	REGION(AT(NULL, 1), 0);
	REGION(AT(buffer, 0), 0);
	REGION(AT(buffer + 1, 0), 0);
	REGION(AT(buffer, SIZE_MAX), 0);
	REGION(AT(closed, 1), 0);
	REGION(AT(write_only, 1), IBV_ACCESS_LOCAL_WRITE);
	REGION(buffer, 8, 0, 0);
	REGION(buffer, 8, 1, 0);
	REGION(buffer + 1, 8, PAGE + 1, 0);
	REGION(AT(buffer, 8), IBV_ACCESS_RELAXED_ORDERING);
	REGION(AT(buffer, 8), 1 << 12);
	for (unsigned access = 0; access < 32; access++) {
		MADE(ibv_reg_mr(pd, buffer, 8, access), ibv_dereg_mr, "reg_mr with access %#x", access);
		if (!(access & IBV_ACCESS_REMOTE_READ))
			MADE(ibv_reg_mr(pd, read_only, 8, access), ibv_dereg_mr, "reg_mr read-only with access %#x", access);
	}
}

#define QP(change)                                                                         \
	do {                                                                               \
		struct ibv_qp_init_attr init = plain_qp(IBV_QPT_RC, cq);                   \
		init.change;                                                               \
		MADE(ibv_create_qp(pd, &init), ibv_destroy_qp, "create_qp with %s", #change); \
	} while (0)
#define CQ(size, vector) \
	MADE(ibv_create_cq(context, size, NULL, NULL, vector), ibv_destroy_cq, "create_cq " #size " " #vector)
#define SRQ(...)                                                                                 \
	MADE(ibv_create_srq(pd, (&(struct ibv_srq_init_attr){ .attr = { __VA_ARGS__ } })), ibv_destroy_srq, \
	     "create_srq " #__VA_ARGS__)
#define CALL(...) STATUS((__VA_ARGS__), "%s", #__VA_ARGS__)

static void objects(void)
{
	const union ibv_gid group = toward("239.1.1.1").grh.dgid;
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *other = ibv_create_cq(context, 4, NULL, channel, 0);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 7, 1, 0 } });
	struct ibv_qp_init_attr init = plain_qp(IBV_QPT_UD, other);
	struct ibv_gid_entry entry;
	union ibv_gid gid;
	__be16 pkey;

	CQ(0, 0);
	CQ(1, 0);
	CQ(-1, 0);
	CQ(limits.max_cqe + 1, 0);
	CQ(1, -1);
	CQ(1, context->num_comp_vectors - 1);
	CQ(1, context->num_comp_vectors);
	QP(cap = (struct ibv_qp_cap){ 0 });
	QP(cap.max_send_wr = limits.max_qp_wr + 1);
	QP(cap.max_recv_wr = limits.max_qp_wr + 1);
	QP(cap.max_send_sge = limits.max_sge);
	QP(cap.max_send_sge = limits.max_sge + 1);
	QP(cap.max_recv_sge = limits.max_sge + 1);
	QP(cap.max_inline_data = 1 << 20);
	QP(qp_type = 0);
	QP(qp_type = 77);
	QP(srq = srq);
	SRQ(0, 1, 0);
	SRQ(1, 0, 0);
	SRQ(1, 1, 0);
	SRQ(limits.max_srq_wr + 1, 1, 0);
	SRQ(1, limits.max_srq_sge + 1, 0);

	init.srq = srq;
	struct ibv_qp *ud = ibv_create_qp(pd, &init), *rc = qp_on(cq, IBV_QPT_RC, IBV_QPS_INIT);
	CHECK(ud);
	advance(ud, IBV_QPS_RTS, 0);
	CALL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT));
	CALL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 99 }, IBV_SRQ_LIMIT));
	CALL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 0 }, IBV_SRQ_MAX_WR));
	CALL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 15 }, IBV_SRQ_MAX_WR));
	CALL(ibv_resize_cq(other, 0));
	CALL(ibv_resize_cq(other, 64));
	CALL(ibv_resize_cq(other, limits.max_cqe + 1));
	CALL(ibv_req_notify_cq(cq, 0));
	CALL(ibv_poll_cq(cq, 0, NULL));
	CALL(ibv_destroy_srq(srq));
	CALL(ibv_destroy_cq(other));
	CALL(ibv_destroy_comp_channel(channel));
	CALL(ibv_dealloc_pd(pd));
	CALL(ibv_attach_mcast(rc, &group, 0));
	CALL(ibv_attach_mcast(ud, &to_self.grh.dgid, 0));
	STATUS(ibv_detach_mcast(ud, &group, 0), "detach_mcast before attach_mcast");
	STATUS(ibv_attach_mcast(ud, &group, 0), "attach_mcast");
	STATUS(ibv_attach_mcast(ud, &group, 0), "attach_mcast again");
	STATUS(ibv_destroy_qp(ud), "destroy_qp while attached");
	STATUS(ibv_detach_mcast(ud, &group, 0), "detach_mcast");
	STATUS(ibv_detach_mcast(ud, &group, 0), "detach_mcast again");
	CALL(ibv_query_port(context, 0, &(struct ibv_port_attr){ 0 }));
	CALL(ibv_query_port(context, 2, &(struct ibv_port_attr){ 0 }));
	CALL(ibv_query_gid(context, 1, 9, &gid));
	CALL(!!ibv_query_gid(context, 2, 0, &gid));
	CALL(ibv_query_gid_ex(context, 1, 9, &entry, 0));
	CALL(ibv_query_gid_ex(context, 1, 1 << 20, &entry, 0));
	CALL(ibv_query_gid_ex(context, 2, 0, &entry, 0));
	CALL(ibv_query_gid_ex(context, 1, 0, &entry, 1));
	CALL(ibv_query_pkey(context, 1, 0, &pkey));
	CALL(ibv_query_pkey(context, 1, 1, &pkey));
}

static void posting(enum ibv_qp_type type, const char *name)
{
	for (int state = 0; state <= IBV_QPS_ERR; state++) {
		struct ibv_sge sge = entry(mr, 0, 8);
		struct ibv_send_wr send = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad_send;
		struct ibv_recv_wr receive = { .sg_list = &sge, .num_sge = 1 }, *bad_receive;

		if (state == IBV_QPS_SQE)
			continue;
		struct ibv_cq *own = ibv_create_cq(context, 16, NULL, NULL, 0);
		struct ibv_qp *qp = qp_on(own, type, state);
		CHECK(send.wr.ud.ah = ibv_create_ah(pd, &to_self));
		STATUS(ibv_post_recv(qp, &receive, &bad_receive), "%s post_recv in %s", name, states[state]);
		STATUS(ibv_post_send(qp, &send, &bad_send), "%s post_send in %s", name, states[state]);
		CHECK_OK(ibv_destroy_qp(qp));
	}
}

/* A request between two fresh QPs, for a case to change. */
struct trial {
	struct ibv_qp *from, *to;
	struct ibv_sge local, landing;
	struct ibv_send_wr wr;
	/* Whether a receive is posted, and whether the case completes it. */
	int posts_receive, awaits_receive;
};

static struct trial trial(enum ibv_qp_type type, enum ibv_wr_opcode opcode)
{
	struct trial t = { .local = entry(mr, 0, 8), .landing = entry(mr, 1024, 256), .posts_receive = 1 };

	t.from = qp_on(ibv_create_cq(context, 16, NULL, NULL, 0), type, IBV_QPS_RESET);
	t.to = qp_on(ibv_create_cq(context, 16, NULL, NULL, 0), type, IBV_QPS_RESET);
	advance(t.from, IBV_QPS_RTS, t.to->qp_num);
	advance(t.to, IBV_QPS_RTS, t.from->qp_num);
	t.wr = request(opcode, NULL, remote_at(mr, 2048));
	t.awaits_receive = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	if (type == IBV_QPT_UD) {
		CHECK(t.wr.wr.ud.ah = ibv_create_ah(pd, &to_self));
		t.wr.wr.ud.remote_qpn = t.to->qp_num;
		t.wr.wr.ud.remote_qkey = QKEY;
	}
	return t;
}

static void finish(struct trial t, const char *name)
{
	struct ibv_recv_wr receive = { .sg_list = &t.landing, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr *bad;

	t.wr.sg_list = &t.local;
	if (t.posts_receive)
		CHECK_OK(ibv_post_recv(t.to, &receive, &bad_receive));
	const int status = ibv_post_send(t.from, &t.wr, &bad);
	printf("%s: %s", name, status_name(status));
	if (!status) {
		struct ibv_wc wc = next_completion(t.from->send_cq);

		printf(", %s", ibv_wc_status_str(wc.status));
		if (!wc.status)
			printf(" of opcode %d", wc.opcode);
	}
	if (!status && t.awaits_receive) {
		struct ibv_wc wc = next_completion(t.to->recv_cq);

		printf(", received with %s", ibv_wc_status_str(wc.status));
		if (!wc.status)
			printf(" opcode %d, %u bytes, immediate %d", wc.opcode, wc.byte_len, !!(wc.wc_flags & IBV_WC_WITH_IMM));
	}
	SAY("");
	CHECK_OK(ibv_destroy_qp(t.from));
	CHECK_OK(ibv_destroy_qp(t.to));
}

#define TRY(type, opcode, ...)                                           \
	do {                                                             \
		struct trial t = trial(IBV_QPT_##type, IBV_WR_##opcode); \
		__VA_ARGS__;                                             \
		finish(t, #type " " #opcode " " #__VA_ARGS__);           \
	} while (0)

static void allow(struct ibv_qp *qp, unsigned access)
{
	CHECK_OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_access_flags = access }, IBV_QP_ACCESS_FLAGS));
}

static void requests(void)
{
	struct ibv_mr *no_rights = region(pd, buffer, BUFFER, 0);
	struct ibv_mr *foreign = region(ibv_alloc_pd(context), buffer, BUFFER, EVERY_RIGHT);

	TRY(RC, SEND);
	TRY(RC, SEND_WITH_IMM);
	TRY(RC, RDMA_WRITE);
	TRY(RC, RDMA_WRITE_WITH_IMM);
	TRY(RC, RDMA_READ);
	TRY(RC, ATOMIC_FETCH_AND_ADD);
	TRY(RC, ATOMIC_CMP_AND_SWP);
	TRY(UC, SEND);
	TRY(UC, RDMA_WRITE_WITH_IMM);
	TRY(UD, SEND);
	TRY(UD, SEND_WITH_IMM);
	TRY(RC, SEND, t.wr.num_sge = 0);
	TRY(RC, SEND, t.wr.num_sge = 99);
	TRY(RC, SEND, t.local.length = 256);
	TRY(RC, SEND, t.local.length = 257);
	TRY(RC, SEND, t.wr.send_flags |= IBV_SEND_IP_CSUM);
	TRY(RC, SEND, t.wr.send_flags |= IBV_SEND_FENCE | IBV_SEND_SOLICITED);
	TRY(RC, SEND, t.wr.send_flags |= IBV_SEND_INLINE, t.local.lkey = 0);
	TRY(RC, SEND, t.wr.send_flags |= IBV_SEND_INLINE, t.local.length = 4096);
	TRY(RC, SEND, t.posts_receive = t.awaits_receive = 0);
	TRY(RC, SEND, t.local.lkey ^= 1, t.awaits_receive = 0);
	TRY(RC, SEND, t.local.lkey = foreign->lkey, t.awaits_receive = 0);
	TRY(RC, SEND, t.local.addr -= 1, t.awaits_receive = 0);
	TRY(RC, SEND, t.landing.lkey ^= 1);
	TRY(RC, SEND, t.landing.lkey = no_rights->lkey);
	TRY(RC, RDMA_WRITE, t.wr.wr.rdma.rkey ^= 1);
	TRY(RC, RDMA_WRITE, t.wr.wr.rdma.rkey ^= 1, t.wr.num_sge = 0);
	TRY(RC, RDMA_WRITE, t.wr.wr.rdma.rkey = no_rights->lkey);
	TRY(RC, RDMA_WRITE, t.wr.wr.rdma.rkey = foreign->rkey);
	TRY(RC, RDMA_WRITE, t.wr.wr.rdma.remote_addr += BUFFER - 2048 - 8);
	TRY(RC, RDMA_WRITE, t.wr.wr.rdma.remote_addr += BUFFER - 2048 - 7);
	TRY(RC, RDMA_WRITE, allow(t.to, IBV_ACCESS_REMOTE_READ));
	TRY(RC, RDMA_WRITE_WITH_IMM, t.wr.num_sge = 0);
	TRY(RC, RDMA_WRITE_WITH_IMM, t.posts_receive = t.awaits_receive = 0);
	TRY(RC, RDMA_READ, t.wr.num_sge = 0);
	TRY(RC, RDMA_READ, t.wr.wr.rdma.rkey ^= 1);
	TRY(RC, RDMA_READ, t.local.lkey = no_rights->lkey);
	TRY(RC, RDMA_READ, allow(t.to, IBV_ACCESS_REMOTE_WRITE));
	TRY(RC, ATOMIC_FETCH_AND_ADD, t.wr.wr.atomic.remote_addr += 4);
	TRY(RC, ATOMIC_FETCH_AND_ADD, t.wr.wr.atomic.rkey ^= 1);
	TRY(RC, ATOMIC_FETCH_AND_ADD, t.local.length = 4);
	TRY(RC, ATOMIC_FETCH_AND_ADD, allow(t.to, IBV_ACCESS_REMOTE_WRITE));
	TRY(UC, SEND, t.posts_receive = t.awaits_receive = 0);
	TRY(UC, RDMA_WRITE, t.wr.wr.rdma.rkey ^= 1);
	TRY(UD, SEND, t.wr.num_sge = 0);
	TRY(UD, SEND, t.local.length = 216);
	TRY(UD, SEND, t.posts_receive = t.awaits_receive = 0);
	TRY(UD, SEND, t.wr.wr.ud.remote_qkey ^= 1, t.awaits_receive = 0);
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	open_at(argv[1], argv[2]);
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(cq = ibv_create_cq(context, 64, NULL, NULL, 0));
	mr = region(pd, buffer = map_private(BUFFER), BUFFER, EVERY_RIGHT);
	for (size_t i = 0; i < COUNT(types); i++) {
		transitions(types[i].type, types[i].name);
		posting(types[i].type, types[i].name);
	}
	values();
	regions();
	objects();
	requests();
}
