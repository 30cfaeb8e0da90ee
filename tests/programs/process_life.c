/* fork, exec and exit while traffic runs, and buffers as memcheck sees them. */
#include <dirent.h>

#include "operations.h"

static struct endpoint a, b;
static volatile int rounds, is_over;

static void *talk(void *unused)
{
	for (; !is_over; rounds++) {
		const uint32_t size = rounds % 8 ? 100 : BUFFER / 2;

		fill(a.buffer, size, rounds);
		post_recv(&b, 0, 0, size);
		CHECK_EQ(perform(&a, IBV_WR_SEND, entry(a.mr, 0, size), (struct remote){ 0 }), 0);
		received(&b, size);
		CHECK_EQ(perform(&a, IBV_WR_RDMA_READ, entry(a.mr, size, size), remote_at(b.mr, 0)), 0);
		CHECK(is_filled(a.buffer + size, size, rounds));
		CHECK_OK(ibv_dereg_mr(region(a.pd, a.buffer, size, 0)));
	}
	return unused;
}

static void await_traffic(void)
{
	for (const int seen = rounds; rounds == seen;)
		usleep(100);
}

static pthread_t start_traffic(void)
{
	pthread_t thread;

	open_pair(&a, &b);
	CHECK_OK(pthread_create(&thread, NULL, talk, NULL));
	await_traffic();
	return thread;
}

static void in_child(void (*run)(void))
{
	pid_t pid = fork();
	int status;

	if (!pid)
		run(), exit(0);
	CHECK_EQ(waitpid(pid, &status, 0), pid);
	CHECK_EQ(status, 0);
}

static void nothing(void)
{
}

static void use_inherited(void)
{
	struct ibv_sge sge = entry(a.mr, 0, 8);
	struct ibv_send_wr *bad, wr = request(IBV_WR_SEND, &sge, (struct remote){ 0 });

	CHECK_EQ(ibv_post_send(a.qp, &wr, &bad), EIO);
	CHECK(ibv_poll_cq(b.cq, 1, &(struct ibv_wc){ 0 }) < 0);
	CHECK_OK(ibv_dereg_mr(region(a.pd, a.buffer, 8, 0)));
	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK_OK(ibv_destroy_cq(b.cq));
	CHECK_OK(ibv_dereg_mr(b.mr));
	CHECK_OK(ibv_dealloc_pd(b.pd));
	CHECK_OK(ibv_close_device(b.context));
	CHECK_OK(ibv_close_device(a.context));
}

static void open_afresh(void)
{
	start_traffic();
}

static void execute(void)
{
	CHECK_OK(execl("/proc/self/exe", "process_life", "executed", NULL));
}

static void executed(void)
{
	DIR *fds = opendir("/proc/self/fd");

	for (struct dirent *fd; (fd = readdir(fds));)
		CHECK(atoi(fd->d_name) <= STDERR_FILENO || atoi(fd->d_name) == dirfd(fds));
	start_traffic();
}

static void forks(void)
{
	void (*const children[])(void) = { nothing, use_inherited, open_afresh, execute };

	closefrom(STDERR_FILENO + 1);
	pthread_t thread = start_traffic();
	for (size_t i = 0; i < 4 * COUNT(children); i++) {
		in_child(children[i % COUNT(children)]);
		await_traffic();
	}
	is_over = 1;
	CHECK_OK(pthread_join(thread, NULL));
}

static void exit_at_any_moment(void)
{
	start_traffic();
	usleep(rand() % 2000);
}

static void exits(void)
{
	for (int seed = 0; seed < 10; seed++) {
		srand(seed);
		in_child(exit_at_any_moment);
	}
}

/* Under memcheck: it is no error to send undefined bytes, and all that arrives is defined. */
static void definedness(void)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	const uint32_t sizes[] = { 61, 61, 5000, 100000 };
	struct partner partner = fork_partner();
	struct endpoint e = open_side();

	e = connect_partner(partner, e);
	for (size_t i = 0; i < COUNT(opcodes) * COUNT(sizes); i++) {
		const enum ibv_wr_opcode opcode = opcodes[i / COUNT(sizes)];
		const uint32_t size = sizes[i % COUNT(sizes)];
		const int is_target = !partner.pid != (opcode == IBV_WR_RDMA_READ);
		uint8_t *bytes = malloc(size);
		struct ibv_mr *mr = region(e.pd, bytes, size, EVERY_RIGHT);
		struct ibv_sge sge = entry(mr, 0, size);
		struct remote remote = { 0 };
		volatile int ones = 0;

		remote.address = sge.addr, remote.key = mr->rkey;
		if (!is_target)
			fill(bytes, size / 2, i);
		else if (opcode == IBV_WR_SEND)
			post_scatter(&e, &sge, 1);
		trade(partner, &remote, sizeof(remote.address) + sizeof(remote.key));
		/* The second part could go under the grant that the first has earned. */
		for (int part = 0; partner.pid && part < (opcode == IBV_WR_SEND ? 1 : 2); part++) {
			sge.length = opcode != IBV_WR_SEND && !part ? 1 : size;
			CHECK_EQ(perform(&e, opcode, sge, remote), IBV_WC_SUCCESS);
		}
		if (is_target && opcode == IBV_WR_SEND)
			received(&e, size);
		meet(partner);
		for (uint32_t at = 0; is_target && at < size; at++)
			if (bytes[at] == 1)
				ones++;
		CHECK(!is_target || is_filled(bytes, size / 2, i));
		CHECK_OK(ibv_dereg_mr(mr));
		free(bytes);
	}
	a = e;
	part(partner);
}

CASES(CASE(forks), CASE(executed), CASE(exits), CASE(definedness))
