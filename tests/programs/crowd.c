/* Local peers and resource limits: a peer costs no file descriptor, and no limit fails a request. */
#include <fcntl.h>
#include <sys/resource.h>

#include "operations.h"

enum { CLIENTS = 2000, FILES = 1024 };

static struct endpoint server;

static void limit(int resource, rlim_t value)
{
	struct rlimit now;

	CHECK_OK(getrlimit(resource, &now));
	now.rlim_cur = value;
	CHECK_OK(setrlimit(resource, &now));
}

static void take_all_files(void)
{
	while (dup(STDIN_FILENO) >= 0)
		;
	CHECK_EQ(errno, EMFILE);
}

static int open_files(void)
{
	int count = 0;

	for (int fd = 0; fd < FILES; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

/* One message over a new QP, which stays connected. */
static void exchange(struct partner partner, struct endpoint base, int sends)
{
	struct endpoint e = with_qp(base, IBV_QPT_RC, base.cq);
	struct address address = address_of(&e);

	trade(partner, &address, sizeof(address));
	connect_to(&e, address);
	post_recv(&e, 0, 0, 8);
	meet(partner);
	if (sends)
		CHECK_EQ(perform(&e, IBV_WR_SEND, entry(e.mr, 8, 8), (struct remote){ 0 }), 0);
	else
		received(&e, 8);
	meet(partner);
}

/* The clients come one by one, and stay. Every other one speaks first, and so makes the link. */
static struct partner start_clients(int count)
{
	const struct partner partner = fork_partner();
	int turn[2];

	if (partner.pid) {
		limit(RLIMIT_NOFILE, FILES);
		server = with_qp(open_side(), IBV_QPT_RC, NULL);
		return partner;
	}
	CHECK_OK(pipe(turn));
	for (int i = 0; i < count; i++) {
		if (!fork()) {
			CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
			exchange(partner, open_side(), i % 2);
			CHECK_EQ(write(turn[1], "", 1), 1);
			break;
		}
		CHECK_EQ(read(turn[0], &(char){ 0 }, 1), 1);
	}
	for (;;)
		pause();
}

static void serve(struct partner clients, int count)
{
	for (int i = 0; i < count; i++)
		exchange(clients, server, i % 2 == 0);
}

static void many_clients(void)
{
	const struct partner clients = start_clients(CLIENTS);
	const int before = open_files();

	serve(clients, CLIENTS);
	/* The thread that waits for the daemon's end may have opened its own since. */
	CHECK(open_files() <= before + 1);
}

static void no_files_left(void)
{
	const struct partner clients = start_clients(8);

	take_all_files();
	serve(clients, 8);
}

static void small_file_limit(void)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC };

	limit(RLIMIT_FSIZE, 1 << 20);
	CHECK(!ibv_create_qp(pd, &init) && errno == EFBIG);
	limit(RLIMIT_FSIZE, 2 << 20);
	CHECK(ibv_create_qp(pd, &init));
}

static void no_threads_left(void)
{
	struct ibv_context *context = open_device(NULL);
	struct rlimit before;

	CHECK_OK(getrlimit(RLIMIT_NPROC, &before));
	limit(RLIMIT_NPROC, 1);
	CHECK(!ibv_create_cq(context, 4, NULL, NULL, 0) && errno == EAGAIN);
	limit(RLIMIT_NPROC, before.rlim_cur);
	CHECK(ibv_create_cq(context, 4, NULL, NULL, 0));
}

CASES(CASE(many_clients), CASE(no_files_left), CASE(small_file_limit), CASE(no_threads_left))
