/*
 * Too few file descriptors or too little memory, at each step from opening a device to traffic.
 * A step that fails must succeed once the limit is lifted.
 */
// cc: -lrdmacm -rdynamic
#include <dlfcn.h>
#include <malloc.h>
#include <sys/resource.h>

#include "cm.h"
#include "operations.h"

enum { SIZE = 100000, AT_ONCE = 12, NO_FAILURE = 7 };

static uint8_t buffer[2 * SIZE];
static struct endpoint sides[2];
static struct ibv_comp_channel *channels[2];
static struct rdma_event_channel *events;
static struct rdma_cm_id *id;
static struct sockaddr *loopback;
static int is_limited, is_heap_empty;
static volatile size_t steps_begun;

/*
 * glibc aborts here if the heap is empty. So a thread of the library, however late it starts, must
 * be past this before the call that made it returns.
 */
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *library)
{
	__typeof__(&__cxa_thread_atexit_impl) next = dlsym(RTLD_NEXT, "__cxa_thread_atexit_impl");
	const size_t begun = steps_begun;

	CHECK(!is_heap_empty);
	if (gettid() != getpid()) {
		usleep(20000);
		CHECK_EQ(steps_begun, begun);
	}
	return next(destructor, object, library);
}

static bool open_context(struct endpoint *e)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	for (struct ibv_device **device = list; list && *device; device++)
		if (!strcmp(ibv_get_device_name(*device), "uhca0"))
			e->context = ibv_open_device(*device);
	if (list)
		ibv_free_device_list(list);
	return e->context;
}

static bool make_domain(struct endpoint *e)
{
	return (e->pd = ibv_alloc_pd(e->context));
}

static bool make_region(struct endpoint *e)
{
	e->buffer = buffer + (e - sides) * SIZE;
	return (e->mr = ibv_reg_mr(e->pd, e->buffer, SIZE, ALL_ACCESS));
}

static bool make_channel(struct endpoint *e)
{
	return (channels[e - sides] = ibv_create_comp_channel(e->context));
}

static bool make_cq(struct endpoint *e)
{
	return (e->cq = ibv_create_cq(e->context, 16, NULL, channels[e - sides], 0));
}

static bool make_qp(struct endpoint *e)
{
	struct ibv_qp_init_attr init = {
		.send_cq = e->cq, .recv_cq = e->cq, .cap = { 1 << 20, 1 << 20, 4, 4, 0 }, .qp_type = IBV_QPT_RC,
	};

	return (e->qp = ibv_create_qp(e->pd, &init));
}

static bool connect_side(struct endpoint *e)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET, .port_num = 1 };

	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_INIT;
	attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	e->ack_timeout = is_limited ? 12 : 16;
	return !ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) &&
	       !try_connect_to(e, address_of(&sides[e == sides]));
}

static bool transfer(struct endpoint *e)
{
	struct endpoint *to = &sides[e == sides];
	struct ibv_sge source = entry(e->mr, 0, SIZE), target = entry(to->mr, 0, SIZE);
	const enum ibv_wr_opcode opcode = e == sides ? IBV_WR_SEND : IBV_WR_RDMA_WRITE_WITH_IMM;
	struct ibv_send_wr *bad_send, send = request(opcode, &source, remote_at(to->mr, 0));
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &target, .num_sge = 1 };
	struct ibv_wc wc;

	fill(e->buffer, SIZE, e - sides);
	if (!connect_side(e) || !connect_side(to) || ibv_post_recv(to->qp, &receive, &bad_receive) ||
	    ibv_post_send(e->qp, &send, &bad_send))
		return false;
	for (long long last = now_ms() + MAX_WAIT_MS; !ibv_poll_cq(e->cq, 1, &wc); usleep(500))
		CHECK(now_ms() < last);
	if (wc.status)
		return false;
	wc = next_completion(to->cq);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.opcode, opcode == IBV_WR_SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
	CHECK_EQ(wc.byte_len, SIZE);
	CHECK(is_filled(to->buffer, SIZE, e - sides));
	return true;
}

static bool make_events(struct endpoint *e)
{
	return e && (events = rdma_create_event_channel());
}

static bool make_id(struct endpoint *e)
{
	return e && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP);
}

static bool resolve_address(struct endpoint *e)
{
	return e && !rdma_resolve_addr(id, NULL, loopback, TIMEOUT_MS);
}

#define BOTH(run) { #run, run, sides }, { #run, run, sides + 1 }
#define ONCE(run) { #run, run, sides }

static const struct step {
	const char *name;
	bool (*run)(struct endpoint *);
	struct endpoint *e;
} steps[] = {
	BOTH(open_context), BOTH(make_domain), BOTH(make_region), BOTH(make_channel), BOTH(make_cq),
	BOTH(make_qp), BOTH(transfer), ONCE(make_events), ONCE(make_id), ONCE(resolve_address),
};

static void limit(int resource, rlim_t most)
{
	struct rlimit limits;

	CHECK_OK(getrlimit(resource, &limits));
	limits.rlim_cur = most < limits.rlim_max ? most : limits.rlim_max;
	CHECK_OK(setrlimit(resource, &limits));
	is_limited = most != RLIM_INFINITY;
}

static void lift(void)
{
	limit(RLIMIT_NOFILE, RLIM_INFINITY);
	limit(RLIMIT_AS, RLIM_INFINITY);
	is_heap_empty = false;
}

/* The stack is grown first: the kernel would kill for that, whatever the library does. */
static void leave_memory(size_t bytes)
{
	volatile char stack[512 * 1024];
	FILE *statm = fopen("/proc/self/statm", "r");
	size_t pages;

	stack[0] = 0;
	CHECK_EQ(fscanf(statm, "%zu", &pages), 1 + stack[0]);
	fclose(statm);
	limit(RLIMIT_AS, pages * PAGE + bytes);
}

static void few_files(size_t trial, size_t step)
{
	if (!step)
		limit(RLIMIT_NOFILE, STDERR_FILENO + 1 + trial);
}

static void little_memory(size_t trial, size_t step)
{
	if (!step)
		leave_memory(trial * 192 * 1024);
}

static void empty_heap(size_t trial, size_t step)
{
	static void *volatile hoard;

	if (step != trial)
		return;
	leave_memory(0);
	for (size_t size = 1 << 16; size; size -= size > 1024 ? size / 2 : 8)
		while ((hoard = malloc(size)))
			;
	is_heap_empty = true;
}

static int set_up(void (*restrict_at)(size_t trial, size_t step), size_t trial)
{
	int failures = 0;

	for (size_t i = 0; i < COUNT(steps); i++) {
		steps_begun++;
		restrict_at(trial, i);
		if (steps[i].run(steps[i].e))
			continue;
		lift();
		if (failures++ || !steps[i].run(steps[i].e))
			FAIL("trial %zu: %s fails without a limit: %s", trial, steps[i].name, strerror(errno));
	}
	return failures ? 0 : NO_FAILURE;
}

/* Gives each trial a process, until a whole batch meets no failure. */
static void walk(void (*restrict_at)(size_t trial, size_t step))
{
	int failed = 0, before;
	size_t trial = 0;

	closefrom(STDERR_FILENO + 1);
	loopback = address("127.0.0.1", PORT);
	do {
		before = failed;
		for (int i = 0; i < AT_ONCE; i++, trial++)
			if (!fork())
				exit(set_up(restrict_at, trial));
		for (int status; wait(&status) > 0; failed += !status)
			if (status && status != W_EXITCODE(NO_FAILURE, 0))
				FAIL("a trial before %zu ended with status %#x", trial, status);
	} while (failed > before);
	CHECK(failed >= 10);
	SAY("%d of %zu trials met a failure", failed, trial);
}

static void files(void)
{
	walk(few_files);
}

static void memory(void)
{
	walk(little_memory);
}

static void heap(void)
{
	/* Or the library's threads would have heaps of their own. */
	CHECK(mallopt(M_ARENA_MAX, 1));
	walk(empty_heap);
}

static bool post_receive(struct endpoint *e)
{
	struct ibv_sge sges[4] = { entry(e->mr, 0, 8) };
	struct ibv_recv_wr *bad, wr = { .sg_list = sges, .num_sge = 4 };

	return !(errno = ibv_post_recv(e->qp, &wr, &bad));
}

/* The peer has no receive request, so they pile up. */
static bool post_request(struct endpoint *e)
{
	struct ibv_sge sge = entry(e->mr, 0, 8);
	struct ibv_send_wr *bad, wr = request(IBV_WR_SEND, &sge, (struct remote){ 0 });

	return !(errno = ibv_post_send(e->qp, &wr, &bad));
}

/* Objects and requests are added until ENOMEM. Then the device still closes. */
static void hoarding(void)
{
	bool (*const adders[])(struct endpoint *) = {
		make_domain, make_region, make_cq, make_qp, post_receive, post_request,
	};

	loopback = address("127.0.0.1", PORT);
	for (size_t i = 0; i < COUNT(adders); i++) {
		int status, count = 0;

		if (!fork()) {
			CHECK_EQ(set_up(empty_heap, COUNT(steps)), NO_FAILURE);
			struct endpoint e = sides[0];
			for (leave_memory(2 << 20); adders[i](sides); count++)
				sides[0] = e;
			CHECK(errno == ENOMEM && count > 100 && count < 1 << 18);
			exit(ibv_close_device(e.context));
		}
		CHECK(wait(&status) > 0);
		if (status)
			FAIL("kind %zu ended with status %#x", i, status);
	}
}

CASES(CASE(files), CASE(memory), CASE(heap), CASE(hoarding))
