/* What the library leaves in a process: no descriptor and no thread that the program did not ask for. */
// cc: -lrdmacm
#include <dirent.h>
#include <dlfcn.h>
#include <sys/stat.h>

#include "cm.h"
#include "operations.h"

enum { SOCKETS = 32 };

static int entries(const char *path)
{
	DIR *directory = opendir(path);
	int count = 0;

	CHECK(directory);
	for (struct dirent *found; (found = readdir(directory));)
		count += found->d_name[0] != '.';
	closedir(directory);
	return count;
}

static void exchange(struct endpoint *a, struct endpoint *b)
{
	fill(a->buffer, BUFFER, 1);
	post_recv(b, 0, 0, 100);
	CHECK_EQ(perform(a, IBV_WR_SEND, entry(a->mr, 0, 100), (struct remote){ 0 }), 0);
	received(b, 100);
	CHECK_EQ(perform(a, IBV_WR_RDMA_WRITE, entry(a->mr, 0, BUFFER), remote_at(b->mr, 0)), 0);
	CHECK(is_filled(b->buffer, BUFFER, 1));
}

static void close_side(struct endpoint *e)
{
	e->buffer = NULL;
	destroy_endpoint(e);
	CHECK_OK(ibv_close_device(e->context));
}

static void use_and_close(void)
{
	struct endpoint a, b;

	open_pair(&a, &b);
	exchange(&a, &b);
	close_side(&a);
	close_side(&b);
}

static void list(void)
{
	ibv_free_device_list(ibv_get_device_list(NULL));
}

static void in_child(void (*run)(void))
{
	pid_t pid = fork();
	int status;

	if (!pid)
		alarm(MAX_WAIT_MS / 1000), run(), exit(0);
	CHECK_EQ(waitpid(pid, &status, 0), pid);
	CHECK_EQ(status, 0);
}

/* The library's threads are told to end at every point of their start. */
static void brief_uses(void)
{
	for (int i = 0; i < 200; i++) {
		struct endpoint e = create_endpoint(open_device(NULL), 64, NULL);

		destroy_endpoint(&e);
		CHECK_OK(ibv_close_device(e.context));
	}
}

static void nothing_stays(void)
{
	void (*const uses[])(void) = { list, use_and_close, brief_uses, use_and_close };
	const int descriptors = entries("/proc/self/fd");

	for (size_t i = 0; i < COUNT(uses); i++) {
		uses[i]();
		CHECK_EQ(entries("/proc/self/fd"), descriptors);
		CHECK_EQ(entries("/proc/self/task"), 1);
	}
}

/* As a daemon does at its start. The numbers that the library had are the program's now. */
static void reuse_descriptors(void)
{
	struct stat before[SOCKETS], after;
	int sockets[SOCKETS];

	closefrom(STDERR_FILENO + 1);
	for (int i = 0; i < SOCKETS; i += 2)
		CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets + i));
	for (int i = 0; i < SOCKETS; i++)
		CHECK(!fstat(sockets[i], before + i) && write(sockets[i], "x", 1) == 1);
	use_and_close();
	for (int i = 0; i < SOCKETS; i++) {
		CHECK(!fstat(sockets[i], &after) && after.st_ino == before[i].st_ino);
		CHECK_EQ(read(sockets[i], (char[2]){ 0 }, 2), 1);
	}
}

static void closed_descriptors(void)
{
	struct endpoint a, b;

	list();
	reuse_descriptors();
	open_pair(&a, &b);
	in_child(reuse_descriptors);
	exchange(&a, &b);
}

static void *after_main(void *main_thread)
{
	static struct endpoint a, b;

	CHECK_OK(pthread_join((pthread_t)main_thread, NULL));
	open_pair(&a, &b);
	exchange(&a, &b);
	return NULL;
}

static void leave_to_a_thread(void)
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, after_main, (void *)pthread_self()));
	pthread_exit(NULL);
}

static void leave_with_nothing_open(void)
{
	use_and_close();
	pthread_exit(NULL);
}

static void main_leaves(void)
{
	in_child(leave_with_nothing_open);
	in_child(leave_to_a_thread);
}

static void without_proc(void)
{
	struct endpoint a, b;

	CHECK(access("/proc/self", F_OK));
	open_pair(&a, &b);
	exchange(&a, &b);
	CHECK(ibv_reg_mr(a.pd, map(PAGE, PROT_WRITE, MAP_PRIVATE), PAGE, IBV_ACCESS_LOCAL_WRITE));
	CHECK(!ibv_reg_mr(a.pd, map(PAGE, PROT_NONE, MAP_PRIVATE), PAGE, 0) && errno == EFAULT);
	CHECK(!ibv_reg_mr(a.pd, map(PAGE, PROT_READ, MAP_PRIVATE), PAGE, IBV_ACCESS_LOCAL_WRITE));
}

static struct ibv_context *inherited;

static void use_inherited_context(void)
{
	struct endpoint sides[2];

	for (int i = 0; i < 2; i++) {
		sides[i] = (struct endpoint){ .context = inherited, .buffer = map_private(BUFFER) };
		CHECK(sides[i].pd = ibv_alloc_pd(inherited));
		sides[i].mr = region(sides[i].pd, sides[i].buffer, BUFFER, EVERY_RIGHT);
	}
	reconnect(sides, sides + 1);
	exchange(sides, sides + 1);
}

static void use_librdmacm(void)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 } };
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);

	CHECK_OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", 1), TIMEOUT_MS));
	EXPECT(channel, ADDR_RESOLVED);
	CHECK_OK(rdma_create_qp(id, NULL, &init));
}

/* The parent ends first, as in daemon(). */
static void use_as_an_orphan(void)
{
	const pid_t parent = getpid();

	use_inherited_context();
	if (fork())
		_exit(0);
	while (getppid() == parent)
		usleep(100);
	use_inherited_context();
	SAY("the orphan has sent");
}

static void pre_fork(void)
{
	struct endpoint a, b;

	open_pair(&a, &b);
	inherited = a.context;
	rdma_free_devices(rdma_get_devices(NULL));
	for (int i = 0; i < 2; i++) {
		in_child(use_inherited_context);
		in_child(use_librdmacm);
		exchange(&a, &b);
		use_librdmacm();
	}
	in_child(use_as_an_orphan);
}

/* The test has put a copy of libibverbs, under a name of its own, into the working directory. */
static void second_copy(void)
{
	void *copy = dlopen("./libcopy-of-verbs.so", RTLD_NOW);
	struct ibv_port_attr port;

	CHECK(copy);
	typeof(ibv_get_device_list) *get_list = dlsym(copy, "ibv_get_device_list");
	typeof(ibv_open_device) *open = dlsym(copy, "ibv_open_device");
	CHECK(get_list != ibv_get_device_list);
	use_and_close();
	struct ibv_device **devices = get_list(NULL);
	CHECK(devices && devices[0]);
	struct ibv_context *context = open(devices[0]);
	CHECK(context);
	CHECK_OK(ibv_query_port(context, 1, &port));
	CHECK_EQ(port.state, IBV_PORT_ACTIVE);
	use_and_close();
}

CASES(CASE(nothing_stays), CASE(closed_descriptors), CASE(main_leaves), CASE(without_proc),
      CASE(pre_fork), CASE(second_copy))
