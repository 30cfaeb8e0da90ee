/* xrc_objects CASE: the rules of XRC's objects, within one process. */
#include <dirent.h>
#include <sys/wait.h>

#include "xrc.h"

#define CHECK_FAILS(call, error) CHECK(!(call) && errno == (error))

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_xrcd *xrcd;

static const struct ibv_send_wr SEND = { .opcode = IBV_WR_SEND };

static struct ibv_qp *connect_sender_to(struct ibv_qp *receiver)
{
	struct ibv_qp *sender = to_init(create_send_qp(pd, cq));

	connect_xrc(receiver, xrc_address(sender));
	connect_xrc(sender, xrc_address(receiver));
	return sender;
}

static void post_empty_receive(struct ibv_srq *srq)
{
	struct ibv_recv_wr wr = {}, *bad;

	CHECK_OK(ibv_post_srq_recv(srq, &wr, &bad));
}

static void *next_event(enum ibv_event_type type)
{
	struct ibv_async_event event;

	CHECK_OK(ibv_get_async_event(context, &event));
	CHECK_EQ(event.event_type, type);
	ibv_ack_async_event(&event);
	return event.element.qp;
}

static int count_entries(const char *path)
{
	DIR *directory = opendir(path);
	int count = 0;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void files(void)
{
	int fd = open("domain", O_RDONLY | O_CREAT, 0600), same, status;
	struct ibv_xrcd *first, *second;
	struct ibv_qp *qp, *again;

	CHECK(fd >= 0 && !link("domain", "alias") && (same = open("alias", O_RDONLY)) >= 0);
	CHECK_FAILS(open_xrcd(context, 999, O_CREAT), EBADF);
	CHECK_FAILS(open_xrcd(context, fd, 0), EAGAIN);
	CHECK(first = open_xrcd(context, fd, O_CREAT | O_EXCL));
	CHECK_FAILS(open_xrcd(context, same, O_CREAT | O_EXCL), EINVAL);
	CHECK(qp = create_receive_qp(first));
	CHECK(second = open_xrcd(context, same, 0));
	CHECK(again = open_receive_qp(second, qp->qp_num));
	CHECK_FAILS(open_receive_qp(xrcd, qp->qp_num), EINVAL);
	CHECK_FAILS(open_receive_qp(second, qp->qp_num ^ 1), EINVAL);

	/* A child that destroys what it has inherited takes nothing from itself or its parent. */
	if (!fork()) {
		struct ibv_qp *own = open_receive_qp(open_xrcd(context, fd, 0), qp->qp_num);

		CHECK(own && !ibv_destroy_qp(qp) && !ibv_close_xrcd(first));
		CHECK_EQ(query(to_init(own)).qp_state, IBV_QPS_INIT);
		CHECK_OK(ibv_destroy_qp(own));
		_exit(0);
	}
	CHECK(wait(&status) > 0 && !status);
	CHECK_EQ(ibv_close_xrcd(first), EBUSY);
	CHECK(!ibv_destroy_qp(qp) && !ibv_close_xrcd(first));
	CHECK_EQ(query(again).qp_state, IBV_QPS_INIT);
	CHECK(!ibv_destroy_qp(again) && !ibv_close_xrcd(second));
	CHECK_FAILS(open_xrcd(context, fd, 0), EAGAIN);
}

static void refusals(void)
{
	struct ibv_srq *srq = create_xrc_srq(xrcd, pd, cq);
	struct ibv_srq *basic = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC };
	struct ibv_qp *receiver = to_init(create_receive_qp(xrcd)), *sender = connect_sender_to(receiver);
	struct ibv_send_wr send = SEND, *bad_send;
	struct ibv_recv_wr receive = {}, *bad;
	struct ibv_device_attr device;

	CHECK(srq && basic && !ibv_query_device(context, &device) && device.device_cap_flags & IBV_DEVICE_XRC);
	CHECK_EQ(ibv_get_srq_num(basic, &(uint32_t){ 0 }), EOPNOTSUPP);
	CHECK_FAILS(create_xrc_srq(NULL, pd, cq), EINVAL);
	CHECK_FAILS(create_xrc_srq(xrcd, pd, NULL), EINVAL);
	CHECK_FAILS(create_xrc_srq(open_xrcd(open_device(NULL), -1, O_CREAT), pd, cq), EINVAL);
	CHECK_FAILS(ibv_create_qp(pd, &init), EINVAL);
	init.qp_type = IBV_QPT_XRC_RECV;
	CHECK_FAILS(ibv_create_qp(pd, &init), EINVAL);
	CHECK_FAILS(open_receive_qp(xrcd, sender->qp_num), EINVAL);
	CHECK_EQ(ibv_post_send(receiver, &send, &bad_send), EINVAL);
	CHECK_EQ(ibv_post_recv(receiver, &receive, &bad), EINVAL);
	CHECK_EQ(ibv_post_recv(sender, &receive, &bad), EINVAL);
	CHECK(!ibv_destroy_qp(receiver) && !ibv_destroy_qp(sender));
	CHECK(ibv_close_xrcd(xrcd) == EBUSY && ibv_destroy_cq(cq) == EBUSY);
	CHECK(!ibv_destroy_srq(srq) && !ibv_close_xrcd(xrcd) && !ibv_destroy_cq(cq));
}

static void full_domain(void)
{
	struct ibv_qp *last = NULL;

	for (int count = 0; count < 4096; count++)
		CHECK(last = create_receive_qp(xrcd));
	CHECK_FAILS(create_receive_qp(xrcd), ENOMEM);
	CHECK(!ibv_destroy_qp(last) && create_receive_qp(xrcd));
}

/* The PD of the SRQ that a request names decides on its key, and both handles hear of the error. */
static void keys(void)
{
	static uint64_t word;
	struct ibv_pd *other_pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = ibv_reg_mr(other_pd, &word, 8, XRC_ACCESS);
	struct ibv_srq *wrong = create_xrc_srq(xrcd, pd, cq), *right = create_xrc_srq(xrcd, other_pd, cq);
	struct ibv_qp *receiver = to_init(create_receive_qp(xrcd));
	struct ibv_qp *again = open_receive_qp(xrcd, receiver->qp_num), *sender = connect_sender_to(receiver);
	struct ibv_sge sge = { (uintptr_t)"written", 8, 0 };
	struct ibv_send_wr write = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
				     .send_flags = IBV_SEND_INLINE, .wr.rdma = { (uintptr_t)&word, mr->rkey } };
	struct ibv_qp_attr seen = query(again), made = query(receiver);

	CHECK(seen.qp_state == IBV_QPS_RTS && seen.dest_qp_num == sender->qp_num && seen.rq_psn == 0xffffe0);
	CHECK(seen.ah_attr.is_global && !memcmp(&seen.ah_attr.grh.dgid, &made.ah_attr.grh.dgid, 16));
	CHECK_EQ(outcome_of(sender, srq_number(right), write), IBV_WC_SUCCESS);
	CHECK(!strcmp((char *)&word, "written"));
	word = 0;
	CHECK_EQ(outcome_of(sender, srq_number(wrong), write), IBV_WC_REM_ACCESS_ERR);
	CHECK(next_event(IBV_EVENT_QP_ACCESS_ERR) == receiver && next_event(IBV_EVENT_QP_ACCESS_ERR) == again);
	CHECK(!word && query(again).qp_state == IBV_QPS_ERR);
}

/* A QP that is reset after each refusal works again. */
static void wrong_srqs(void)
{
	struct ibv_srq *own = create_xrc_srq(xrcd, pd, cq), *gone = create_xrc_srq(xrcd, pd, cq);
	struct ibv_srq *foreign = create_xrc_srq(open_xrcd(context, -1, O_CREAT), pd, cq);
	struct ibv_qp *receiver = create_receive_qp(xrcd);
	struct ibv_cq *receive_cq = cq;
	uint32_t numbers[] = { 0, srq_number(gone), srq_number(foreign), receiver->qp_num };

	CHECK(!ibv_destroy_srq(gone) && (cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
	post_empty_receive(foreign);
	for (int index = 0; index < 4; index++) {
		struct ibv_qp *sender = connect_sender_to(to_init(receiver));

		post_empty_receive(own);
		CHECK_EQ(outcome_of(sender, srq_number(own), SEND), IBV_WC_SUCCESS);
		CHECK_EQ(outcome_of(sender, numbers[index], SEND), IBV_WC_REM_INV_REQ_ERR);
		CHECK(next_event(IBV_EVENT_QP_REQ_ERR) == receiver);
		CHECK_OK(ibv_modify_qp(receiver, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
		CHECK_EQ(next_completion(receive_cq).qp_num, receiver->qp_num);
	}
}

static void srq_limit(void)
{
	struct ibv_srq *srq = create_xrc_srq(xrcd, pd, ibv_create_cq(context, 8, NULL, NULL, 0));
	struct ibv_qp *sender = connect_sender_to(to_init(create_receive_qp(xrcd)));

	post_empty_receive(srq);
	CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	CHECK_EQ(outcome_of(sender, srq_number(srq), SEND), IBV_WC_SUCCESS);
	CHECK(next_event(IBV_EVENT_SRQ_LIMIT_REACHED) == srq);
}

/* Closing the device ends what is left on it, with every thread and descriptor. */
static void closed_device(void)
{
	int fd = open("domain", O_RDONLY | O_CREAT, 0600), threads, fds;

	CHECK_OK(ibv_close_device(context));
	threads = count_entries("/proc/self/task");
	fds = count_entries("/proc/self/fd");
	for (int turn = 0; turn < 2; turn++) {
		context = open_device(NULL);
		CHECK(xrcd = open_xrcd(context, fd, O_CREAT | O_EXCL));
		CHECK(create_receive_qp(xrcd));
		CHECK(create_xrc_srq(xrcd, ibv_alloc_pd(context), ibv_create_cq(context, 8, NULL, NULL, 0)));
		CHECK_OK(ibv_close_device(context));
	}
	CHECK(threads == 3 && count_entries("/proc/self/task") == threads);
	CHECK_EQ(count_entries("/proc/self/fd"), fds);
}

/* A device that cannot do XRC neither says that it can, nor makes any of its objects. */
static void unsupported(void)
{
	struct ibv_device_attr_ex device;

	CHECK_OK(ibv_query_device_ex(context, NULL, &device));
	CHECK(!(device.orig_attr.device_cap_flags & IBV_DEVICE_XRC) && !device.xrc_odp_caps);
	CHECK_FAILS(open_xrcd(context, -1, O_CREAT), EOPNOTSUPP);
	CHECK_FAILS(create_send_qp(pd, cq), EOPNOTSUPP);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { { "files", files }, { "refusals", refusals }, { "full_domain", full_domain },
		      { "keys", keys }, { "wrong_srqs", wrong_srqs }, { "srq_limit", srq_limit },
		      { "closed_device", closed_device }, { "unsupported", unsupported } };

	context = open_device(NULL);
	CHECK(argc == 2 && (pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
	CHECK((xrcd = open_xrcd(context, -1, O_CREAT)) || !strcmp(argv[1], "unsupported"));
	for (size_t index = 0; index < sizeof(cases) / sizeof(*cases); index++) {
		if (!strcmp(argv[1], cases[index].name)) {
			cases[index].run();
			return 0;
		}
	}
	FAIL("no case %s", argv[1]);
}
