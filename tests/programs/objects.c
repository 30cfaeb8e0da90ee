/* The states, sizes and lifetimes of verbs objects. */
#include <fcntl.h>

#include "objects.h"

static void busy(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_srq *srq = create_srq(b.pd, 1);

	CHECK(channel);
	replace_cq(&b, ibv_create_cq(context, 4, NULL, channel, 0));
	REPLACE_QP(&b, .srq = srq);
	CHECK_EQ(ibv_dealloc_pd(b.pd), EBUSY);
	CHECK_EQ(ibv_destroy_cq(b.cq), EBUSY);
	CHECK_EQ(ibv_destroy_srq(srq), EBUSY);
	CHECK_EQ(ibv_destroy_comp_channel(channel), EBUSY);

	/* The refusals have harmed nothing. */
	connect_pair(&a, &b);
	CHECK_OK(post_shared(srq, 1));
	CHECK_OK(ibv_req_notify_cq(b.cq, 0));
	deliver(1);
	CHECK(readable(channel->fd, MAX_WAIT_MS));
	CHECK_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);

	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK_OK(ibv_destroy_cq(b.cq));
	CHECK_OK(ibv_destroy_comp_channel(channel));
	CHECK_OK(ibv_dereg_mr(b.mr));
	CHECK_EQ(ibv_dealloc_pd(b.pd), EBUSY);
	CHECK_OK(ibv_destroy_srq(srq));
	CHECK_OK(ibv_dealloc_pd(b.pd));
}

static void bound_window(void)
{
	struct ibv_mr *mr = ibv_reg_mr(b.pd, b.buffer, SIZE, ALL_ACCESS | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED,
				    { mr, (uintptr_t)b.buffer, SIZE, IBV_ACCESS_REMOTE_WRITE } };

	CHECK(mr && mw);
	connect_pair(&a, &b);
	CHECK_OK(ibv_bind_mw(b.qp, mw, &bind));
	CHECK_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);
	CHECK_EQ(ibv_dereg_mr(mr), EBUSY);
	POST(&a, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)b.buffer, mw->rkey });
	CHECK_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
	CHECK_OK(ibv_dealloc_mw(mw));
	CHECK_OK(ibv_dereg_mr(mr));
}

static void domains(void)
{
	struct ibv_td *td = ibv_alloc_td(context, &(struct ibv_td_init_attr){});
	struct ibv_parent_domain_init_attr init = { .td = td };
	struct ibv_pd *base = b.pd;

	CHECK(td);
	CHECK_REFUSED(ibv_alloc_parent_domain(context, &init), EINVAL);
	init.pd = base;
	CHECK(b.pd = ibv_alloc_parent_domain(context, &init));
	/* The parent domain's QP uses a region of the domain that it stands for. */
	REPLACE_QP(&b, .srq = NULL);
	connect_pair(&a, &b);
	exchange(1);

	CHECK_EQ(ibv_dealloc_td(td), EBUSY);
	CHECK_EQ(ibv_dealloc_pd(b.pd), EBUSY);
	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK_OK(ibv_dereg_mr(b.mr));
	CHECK_EQ(ibv_dealloc_pd(base), EBUSY);
	CHECK_OK(ibv_dealloc_pd(b.pd));
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_OK(ibv_dealloc_pd(base));
}

static void send_queue_error(void)
{
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1,
				    .grh = { .dgid = address_of(&b).gid, .hop_limit = 1 } };
	struct ibv_ah *to_b = ibv_create_ah(a.pd, &path), *to_a = ibv_create_ah(b.pd, &path);
	struct endpoint wrong;

	CHECK(to_a && to_b);
	REPLACE_QP(&a, .qp_type = IBV_QPT_UD);
	REPLACE_QP(&b, .qp_type = IBV_QPT_UD);
	start_datagrams(a.qp);
	start_datagrams(b.qp);
	post_recv(&a, 3, 0, SIZE);
	post_recv(&b, 4, 0, SIZE);

	wrong = a;
	wrong.mr = b.mr;
	POST(&wrong, .wr_id = 1, .opcode = IBV_WR_SEND, .wr.ud = { to_b, b.qp->qp_num, QKEY });
	POST(&a, .wr_id = 2, .opcode = IBV_WR_SEND, .wr.ud = { to_b, b.qp->qp_num, QKEY });
	CHECK_COMPLETION(a.cq, 1, IBV_WC_LOC_PROT_ERR);
	CHECK_COMPLETION(a.cq, 2, IBV_WC_WR_FLUSH_ERR);
	CHECK_EQ(state_of(a.qp), IBV_QPS_SQE);

	POST(&b, .wr_id = 3, .opcode = IBV_WR_SEND, .wr.ud = { to_a, a.qp->qp_num, QKEY });
	CHECK_COMPLETION(b.cq, 3, IBV_WC_SUCCESS);
	CHECK_COMPLETION(a.cq, 3, IBV_WC_SUCCESS);

	move_to(a.qp, IBV_QPS_RTS);
	POST(&a, .wr_id = 4, .opcode = IBV_WR_SEND, .wr.ud = { to_b, b.qp->qp_num, QKEY });
	CHECK_COMPLETION(a.cq, 4, IBV_WC_SUCCESS);
	CHECK_COMPLETION(b.cq, 4, IBV_WC_SUCCESS);
}

static void flush(void)
{
	enum { COUNT = 10, RECEIVES = 100 };
	uint64_t next_send = 0, next_receive = RECEIVES;

	connect_pair(&a, &b);
	for (int id = 0; id < COUNT; id++) {
		/* Unsignalled requests are flushed too, and so are those posted afterwards. */
		struct ibv_send_wr *bad, wr = { .wr_id = id, .opcode = IBV_WR_SEND,
						.send_flags = id % 2 ? IBV_SEND_SIGNALED : 0 };

		if (id == COUNT - 2)
			move_to(a.qp, IBV_QPS_ERR);
		CHECK_OK(ibv_post_send(a.qp, &wr, &bad));
		post_recv(&a, RECEIVES + id, 0, LENGTH);
	}
	for (int i = 0; i < 2 * COUNT; i++) {
		struct ibv_wc wc = next_completion(a.cq);

		CHECK_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
		CHECK_EQ(wc.qp_num, a.qp->qp_num);
		CHECK_EQ(wc.wr_id, wc.wr_id < RECEIVES ? next_send++ : next_receive++);
	}
	CHECK_EQ(next_send, COUNT);
	CHECK(is_empty(a.cq));
}

static void reuse(void)
{
	for (int round = 1; round <= 4; round++) {
		connect_pair(&a, &b);
		exchange(round);
		/* These must leave no trace, whether they were flushed or not. */
		post_recv(&a, 99, 0, LENGTH);
		move_to(a.qp, IBV_QPS_SQD);
		post_send(&a, 99, 0, LENGTH);
		post_recv(&b, 99, 0, LENGTH);
		for (int side = 0; side < 2; side++) {
			struct ibv_qp *qp = side ? b.qp : a.qp;

			if (round % 2)
				move_to(qp, IBV_QPS_ERR);
			move_to(qp, IBV_QPS_RESET);
			CHECK_EQ(state_of(qp), IBV_QPS_RESET);
			move_to(qp, IBV_QPS_INIT);
		}
	}
}

static void resize_srq(void)
{
	struct ibv_srq *srq = create_srq(b.pd, 4);
	struct ibv_srq_attr attr;
	uint32_t id = 0;

	REPLACE_QP(&b, .srq = srq);
	connect_pair(&a, &b);
	for (uint32_t wanted = 4; wanted <= 40; wanted += 36) {
		CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = wanted }, IBV_SRQ_MAX_WR));
		CHECK_OK(ibv_query_srq(srq, &attr));
		CHECK(attr.max_wr >= wanted);
		while (id < attr.max_wr)
			CHECK_OK(post_shared(srq, id++));
		CHECK_EQ(post_shared(srq, id), ENOMEM);
	}
	attr.max_wr = 2;
	CHECK_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
	for (uint32_t i = 0; i < id; i++) {
		deliver(i);
		CHECK_COMPLETION(b.cq, i, IBV_WC_SUCCESS);
	}
	CHECK_OK(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR));
}

static void resize_cq(void)
{
	replace_cq(&b, ibv_create_cq(context, 3, NULL, NULL, 0));
	connect_pair(&a, &b);
	for (int id = 0; id < 40; id++) {
		if (id == 3) {
			CHECK_EQ(ibv_resize_cq(b.cq, 1), EINVAL);
			CHECK_OK(ibv_resize_cq(b.cq, 40));
			CHECK(b.cq->cqe >= 40);
		}
		post_recv(&b, id, 0, LENGTH);
		deliver(id);
	}
	for (int id = 0; id < 40; id++)
		CHECK_COMPLETION(b.cq, id, IBV_WC_SUCCESS);
	CHECK_OK(ibv_resize_cq(b.cq, 1));
	CHECK(b.cq->cqe < 40);
	exchange(40);
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	CHECK_OK(ibv_query_rt_values_ex(context, &values));
	CHECK_EQ(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_sec * 1000000000ULL + values.raw_clock.tv_nsec;
}

static void timestamps(void)
{
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){
		.cqe = 4,
		.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
			    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK });
	struct ibv_poll_cq_attr batch = {};
	uint64_t clock[3] = { device_clock() };
	time_t start = time(NULL);

	replace_cq(&b, ibv_cq_ex_to_cq(cq));
	connect_pair(&a, &b);
	CHECK_EQ(ibv_start_poll(cq, &batch), ENOENT);
	for (int id = 0; id < 2; id++) {
		post_recv(&b, id, 0, LENGTH);
		deliver(id);
		clock[id + 1] = device_clock();
	}
	for (int id = 0; id < 2; id++) {
		CHECK_OK(id ? ibv_next_poll(cq) : ibv_start_poll(cq, &batch));
		CHECK_EQ(cq->status, IBV_WC_SUCCESS);
		CHECK_EQ(cq->wr_id, id);
		CHECK_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
		CHECK_EQ(ibv_wc_read_byte_len(cq), LENGTH);
		CHECK_EQ(ibv_wc_read_qp_num(cq), b.qp->qp_num);
		/* The time is that of the completion, not of the poll. */
		uint64_t stamp = ibv_wc_read_completion_ts(cq);
		CHECK(clock[id] <= stamp && stamp <= clock[id + 1]);
		time_t wall = ibv_wc_read_completion_wallclock_ns(cq) / 1000000000;
		CHECK(start - 1 <= wall && wall <= time(NULL) + 1);
	}
	CHECK_EQ(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
}

/* Starts a batch of writes, each of one byte to the offset that is its id. */
static void start_writes(struct ibv_qp_ex *qp, int count)
{
	ibv_wr_start(qp);
	for (int id = 0; id < count; id++) {
		qp->wr_id = id;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.buffer + id);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer + 100, 1);
	}
}

static void batches(void)
{
	struct ibv_qp_ex *qp;

	REPLACE_QP(&a, .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		   .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_SEND);
	CHECK(qp = ibv_qp_to_qp_ex(a.qp));
	connect_pair(&a, &b);
	a.buffer[100] = 0xee;

	start_writes(qp, 20);
	ibv_wr_abort(qp);
	start_writes(qp, QUEUE_DEPTH + 1);
	CHECK_EQ(ibv_wr_complete(qp), ENOMEM);
	start_writes(qp, 20);
	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, a.buffer, SIZE);
	CHECK_EQ(ibv_wr_complete(qp), EINVAL);
	/* Anything that was posted would complete before this. */
	exchange(200);
	CHECK_EQ(b.buffer[LENGTH], 0);

	start_writes(qp, QUEUE_DEPTH);
	CHECK_OK(ibv_wr_complete(qp));
	for (int id = 0; id < QUEUE_DEPTH; id++) {
		CHECK_COMPLETION(a.cq, id, IBV_WC_SUCCESS);
		CHECK_EQ(b.buffer[id], 0xee);
	}
}

static void closed_context(void)
{
	struct endpoint gone = create_endpoint(open_device(NULL), SIZE, NULL);
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE,
				     .wr.rdma = { (uintptr_t)gone.buffer, gone.mr->rkey } };

	connect_pair(&a, &gone);
	a.buffer[0] = 1;
	post(&a, write);
	CHECK_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
	CHECK_OK(ibv_close_device(gone.context));
	a.buffer[0] = 2;
	post(&a, write);
	CHECK_COMPLETION(a.cq, 0, IBV_WC_RETRY_EXC_ERR);
	CHECK_EQ(gone.buffer[0], 1);
}

static void unsupported(void)
{
	const enum ibv_qp_type types[] = { IBV_QPT_RAW_PACKET, IBV_QPT_DRIVER };
	struct ibv_srq_init_attr_ex srq = { .attr = { 1, 1, 0 }, .srq_type = IBV_SRQT_TM, .pd = a.pd,
					    .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD };
	struct ibv_wq_init_attr wq = { .max_wr = 1, .max_sge = 1, .pd = a.pd, .cq = a.cq };
	struct ibv_flow_attr flow = { .size = sizeof(flow), .port = 1 };

	for (size_t i = 0; i < sizeof(types) / sizeof(*types); i++) {
		struct ibv_qp_init_attr init = { .send_cq = a.cq, .recv_cq = a.cq,
						 .cap = { 1, 1, 1, 1, 0 }, .qp_type = types[i] };

		CHECK_REFUSED(ibv_create_qp(a.pd, &init), EOPNOTSUPP);
	}
	CHECK_REFUSED(ibv_create_srq_ex(context, &srq), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_flow(a.qp, &flow), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_wq(context, &wq), EOPNOTSUPP);
}

int main(int argc, char **argv)
{
	return run_named(argc, argv, (struct named_case[]){
		CASE(busy), CASE(bound_window), CASE(domains), CASE(send_queue_error), CASE(flush),
		CASE(reuse), CASE(resize_srq), CASE(resize_cq), CASE(timestamps), CASE(batches),
		CASE(closed_context), CASE(unsupported), {} });
}
