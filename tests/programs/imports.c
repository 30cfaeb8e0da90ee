/* Imported contexts, PDs, regions and device memory. The argument names a case. */
#include <sys/socket.h>
#include <sys/wait.h>

#include "regions.h"

static struct ibv_context *import(struct ibv_context *original)
{
	struct ibv_context *imported = ibv_import_device(dup(original->cmd_fd));

	CHECK(imported);
	CHECK(!strcmp(imported->device->name, original->device->name));
	return imported;
}

/* An endpoint in INIT with the PD, the region and the buffer of `original`. */
static struct endpoint import_endpoint(struct endpoint *original)
{
	struct endpoint e = { .context = import(original->context), .buffer = original->buffer };
	struct ibv_qp_init_attr init = { .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	CHECK(e.pd = ibv_import_pd(e.context, original->pd->handle));
	CHECK(e.mr = ibv_import_mr(e.pd, original->mr->handle));
	CHECK(!e.mr->addr && e.mr->length == SIZE && e.mr->rkey == original->mr->rkey);
	CHECK(init.send_cq = init.recv_cq = e.cq = ibv_create_cq(e.context, 8, NULL, NULL, 0));
	CHECK(e.qp = ibv_create_qp(e.pd, &init));
	move_to(e.qp, IBV_QPS_INIT);
	return e;
}

static int count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	int count = 0;

	CHECK(maps);
	for (int c; (c = getc(maps)) != EOF;)
		count += c == '\n';
	fclose(maps);
	return count;
}

/* The objects last until the last context on the file is closed. */
static void original_closed(void)
{
	struct endpoint original = create_endpoint(open_device(NULL), SIZE, NULL);
	struct ibv_dm *dm = try_alloc_dm(original.context, 64);
	uint32_t handle = dm->handle;

	CHECK_OK(ibv_memcpy_to_dm(dm, 0, &(uint64_t){ 7 }, 8));
	b = import_endpoint(&original);
	CHECK_OK(ibv_close_device(original.context));
	CHECK(dm = ibv_import_dm(b.context, handle));
	CHECK_EQ(dm_word(dm, 0), 7);
	int files = open_files(), mappings = count_mappings();

	for (int i = 0; i < 20; i++)
		CHECK_OK(ibv_close_device(import(b.context)));
	CHECK(open_files() == files && count_mappings() < mappings + 10);
	ibv_unimport_dm(dm);
	CHECK_OK(ibv_close_device(import_endpoint(&b).context));

	connect_pair(&a, &b);
	exchange(1);
	uint32_t rkey = b.mr->rkey;

	CHECK_REQUEST(&a, IBV_WR_RDMA_WRITE, in_buffer(&a, 0, 8), (uintptr_t)b.buffer, rkey);
	CHECK_OK(ibv_dereg_mr(b.mr));
	CHECK_EQ(request(&a, IBV_WR_RDMA_WRITE, in_buffer(&a, 0, 8), (uintptr_t)b.buffer, rkey),
		 IBV_WC_REM_ACCESS_ERR);
	CHECK_OK(ibv_close_device(b.context));
	CHECK(try_alloc_dm(context, max_dm_size()));
}

static void lifetimes(void)
{
	struct endpoint e = import_endpoint(&a);
	struct ibv_context *stranger = open_device(NULL);
	struct ibv_dm *dm = try_alloc_dm(context, 64), *copy;
	struct ibv_mr *mr;
	int other_file = open("/dev/full", O_RDWR);

	CHECK_REFUSED(ibv_import_device(other_file), EINVAL);
	CHECK_OK(close(other_file));
	CHECK_REFUSED(ibv_import_pd(stranger, a.pd->handle), ENOENT);
	CHECK_REFUSED(ibv_import_dm(stranger, dm->handle), ENOENT);

	/* To unimport leaves the object, and to destroy ends it for all. */
	ibv_unimport_mr(e.mr);
	CHECK(e.mr = ibv_import_mr(e.pd, a.mr->handle));
	CHECK_OK(ibv_dereg_mr(e.mr));
	CHECK_REFUSED(ibv_import_mr(e.pd, a.mr->handle), ENOENT);
	CHECK_EQ(ibv_dereg_mr(a.mr), ENOENT);
	ibv_unimport_mr(a.mr);

	CHECK(copy = ibv_import_dm(e.context, dm->handle));
	CHECK(mr = ibv_reg_dm_mr(e.pd, copy, 0, 64, DM_ACCESS));
	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_free_dm(copy));
	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, 0, 64, DM_ACCESS), ENOENT);
	ibv_unimport_dm(dm);

	CHECK_OK(ibv_destroy_qp(a.qp));
	CHECK_EQ(ibv_dealloc_pd(a.pd), EBUSY);
	CHECK_OK(ibv_destroy_qp(e.qp));
	CHECK_OK(ibv_dealloc_pd(e.pd));
	CHECK_REFUSED(ibv_reg_mr(a.pd, a.buffer, SIZE, 0), EINVAL);
	CHECK_REFUSED(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }), EINVAL);
	CHECK_REFUSED(ibv_import_pd(e.context, a.pd->handle), ENOENT);
	ibv_unimport_pd(a.pd);
}

/* Imports the last of the devices, and reads an event on both contexts. */
static void events(void)
{
	struct ibv_context *original = open_device("uhca1"), *both[] = { original, import(original) };
	struct ibv_async_event event;

	SAY("imported");
	for (int i = 0; i < 2; i++) {
		CHECK_OK(ibv_get_async_event(both[i], &event));
		CHECK_EQ(event.event_type, IBV_EVENT_PORT_ERR);
		ibv_ack_async_event(&event);
	}
}

/* The two processes take turns, and tell each other handles. */
static int peer;

static void tell(uint32_t number)
{
	CHECK_EQ(write(peer, &number, sizeof(number)), sizeof(number));
}

static uint32_t hear(void)
{
	uint32_t number;

	CHECK_EQ(read(peer, &number, sizeof(number)), sizeof(number));
	return number;
}

/* Sends `fd`, or for -1 receives one. */
static int pass_file(int fd)
{
	union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {
		.header = { .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 }, .msg_iovlen = 1,
				  .msg_control = &control, .msg_controllen = sizeof(control) };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
	CHECK_EQ(fd < 0 ? recvmsg(peer, &message, 0) : sendmsg(peer, &message, 0), 1);
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

static void importer(void)
{
	struct ibv_dm *dm, *own;
	struct ibv_mr *mr;

	CHECK(context = ibv_import_device(pass_file(-1)));
	a = create_endpoint(context, SIZE, NULL);
	b = create_endpoint(context, SIZE, NULL);
	/* The other process's PD must not be taken for one of these. */
	CHECK_REFUSED(ibv_import_pd(context, hear()), EOPNOTSUPP);
	CHECK_REFUSED(ibv_import_mr(a.pd, hear()), EOPNOTSUPP);
	CHECK(dm = ibv_import_dm(context, hear()));
	CHECK(mr = ibv_reg_dm_mr(b.pd, dm, 0, 64, DM_ACCESS));
	connect_with_atomics(&a, &b);
	CHECK_REQUEST(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, in_buffer(&a, 0, 8), 0, mr->rkey);
	CHECK(own = try_alloc_dm(context, 8));
	CHECK_OK(ibv_memcpy_to_dm(own, 0, a.buffer, 8));
	tell(own->handle);
	hear();
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_free_dm(dm));
	exit(0);
}

static void executed_importer(void)
{
	peer = STDIN_FILENO;
	importer();
}

static void share(bool executes)
{
	struct ibv_dm *dm = try_alloc_dm(context, max_dm_size() / 2), *theirs;
	int ends[2], status;

	CHECK_OK(ibv_memcpy_to_dm(dm, 0, &(uint64_t){ 41 }, 8));
	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
	pid_t child = fork();

	peer = ends[!child];
	CHECK_OK(close(ends[!!child]));
	if (!child && !executes)
		importer();
	if (!child) {
		dup2(peer, STDIN_FILENO);
		CHECK_OK(execl("/proc/self/exe", "imports", "executed_importer", NULL));
	}
	pass_file(context->cmd_fd);
	tell(a.pd->handle);
	tell(a.mr->handle);
	tell(dm->handle);
	CHECK(theirs = ibv_import_dm(context, hear()));
	CHECK_EQ(dm_word(dm, 0), 42);
	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	tell(0);
	CHECK(waitpid(child, &status, 0) == child && !status);
	CHECK_EQ(dm_word(theirs, 0), 41);
	CHECK_OK(ibv_free_dm(theirs));
	ibv_unimport_dm(dm);
	CHECK(dm = try_alloc_dm(context, max_dm_size()));
	CHECK_OK(ibv_free_dm(dm));
}

static void other_process(void)
{
	share(false);
	share(true);
}

int main(int argc, char **argv)
{
	return run_named(argc, argv, (struct named_case[]){
		CASE(original_closed), CASE(lifetimes), CASE(events), CASE(other_process),
		CASE(executed_importer), {} });
}
