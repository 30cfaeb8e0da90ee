/*
 * Ways to make a careless daemon wait. Each lasts until standard input ends.
 *   stall linger|splice|fuse SOCKET    sends the daemon files whose close waits
 *   stall rtnl                         holds the RTNL lock, for the whole kernel
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <linux/userfaultfd.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "check.h"

static void fill(int socket)
{
	static char bytes[1 << 16];

	while (send(socket, bytes, sizeof(bytes), MSG_DONTWAIT) > 0)
		;
}

/* Its last close waits for an hour, since its peer reads nothing. */
static int lingering_socket(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);

	CHECK_OK(bind(listener, (void *)&address, sizeof(address)));
	CHECK_OK(listen(listener, 1));
	CHECK_OK(getsockname(listener, (void *)&address, &(socklen_t){ sizeof(address) }));
	CHECK_OK(connect(sender, (void *)&address, sizeof(address)));
	fill(sender);
	CHECK_OK(setsockopt(sender, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 3600 }, sizeof(struct linger)));
	return sender;
}

static _Atomic int splicer;

static void *splice_for_ever(void *pipe)
{
	int ends[2];

	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	fill(ends[0]);
	splicer = gettid();
	splice((long)pipe, NULL, ends[0], NULL, 1, 0);
	FAIL("the splice has ended");
}

/* Every write to it, and its last close, waits for the pipe's lock. */
static int locked_pipe(void)
{
	pthread_t thread;
	int ends[2];

	CHECK_OK(pipe(ends));
	CHECK_EQ(write(ends[1], "", 1), 1);
	splicer = 0;
	CHECK_OK(pthread_create(&thread, NULL, splice_for_ever, (void *)(long)ends[0]));
	while (!splicer || !is_asleep(splicer))
		usleep(100);
	return ends[1];
}

/* A file system of one file, which answers no FLUSH. */
static void *serve_fuse(void *argument)
{
	const int device = (long)argument;
	static char bytes[FUSE_MIN_READ_BUFFER + 65536];
	const struct fuse_in_header *in = (void *)bytes;

	while (read(device, bytes, sizeof(bytes)) > 0) {
		struct fuse_init_out init = { .major = 7, .minor = 31, .max_write = 4096 };
		struct fuse_open_out opened = { 0 };
		struct fuse_out_header out = { .unique = in->unique };
		struct iovec parts[2] = { { &out, sizeof(out) } };

		if (in->opcode == FUSE_FLUSH || in->opcode == FUSE_INTERRUPT)
			continue;
		if (in->opcode == FUSE_INIT)
			parts[1] = (struct iovec){ &init, sizeof(init) };
		else if (in->opcode == FUSE_OPEN)
			parts[1] = (struct iovec){ &opened, sizeof(opened) };
		else
			out.error = -ENOSYS;
		out.len = sizeof(out) + parts[1].iov_len;
		CHECK_EQ(writev(device, parts, 2), out.len);
	}
	return NULL;
}

/* Every close of it waits. The server ends with standard input, which ends the waits. */
static int fuse_file(void)
{
	static int file;
	char options[80];

	if (file)
		return file;
	int device = open("/dev/fuse", O_RDWR);
	snprintf(options, sizeof(options), "fd=%d,rootmode=100644,user_id=0,group_id=0,allow_other", device);
	CHECK_OK(mknod("mount-point", S_IFREG | 0644, 0));
	CHECK_OK(unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	CHECK_OK(mount("stall", "mount-point", "fuse", 0, options));
	if (!fork()) {
		pthread_t thread;

		CHECK_OK(pthread_create(&thread, NULL, serve_fuse, (void *)(long)device));
		poll(&(struct pollfd){ STDIN_FILENO, 0, 0 }, 1, -1);
		_exit(0);
	}
	close(device);
	CHECK((file = open("mount-point", O_RDONLY)) > 0);
	return file;
}

static void send_file(int socket, int file)
{
	char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct msghdr message = {
		.msg_iov = &(struct iovec){ "?", 1 },
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = sizeof(control),
	};
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	*header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(header), &file, sizeof(int));
	CHECK_EQ(sendmsg(socket, &message, 0), 1);
}

/* The daemon must be stopped, so that it has the last reference. It reads the first and not the second. */
static void send_files(const char *path, int (*make)(void))
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int daemon = socket(AF_UNIX, SOCK_SEQPACKET, 0);

	strncpy(address.sun_path, path, sizeof(address.sun_path) - 1);
	CHECK_OK(connect(daemon, (void *)&address, sizeof(address)));
	for (int i = 0; i < 2; i++) {
		int file = make();

		send_file(daemon, file);
		if (make != fuse_file)
			close(file);
	}
}

/* The kernel fills the page under the lock. */
static void *list_interfaces(void *page)
{
	CHECK_OK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCGIFCONF, &(struct ifconf){ 4096, { page } }));
	return NULL;
}

static void hold_rtnl(void)
{
	void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct uffdio_register range = { { (uintptr_t)page, 4096 }, UFFDIO_REGISTER_MODE_MISSING, 0 };
	int faults = syscall(SYS_userfaultfd, 0);
	struct uffd_msg fault;
	pthread_t thread;

	CHECK_OK(ioctl(faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	CHECK_OK(ioctl(faults, UFFDIO_REGISTER, &range));
	CHECK_OK(pthread_create(&thread, NULL, list_interfaces, page));
	CHECK_EQ(read(faults, &fault, sizeof(fault)), sizeof(fault));
}

int main(int argc, char **argv)
{
	CHECK(argc >= 2);
	if (!strcmp(argv[1], "rtnl"))
		hold_rtnl();
	for (int i = 0; argc > 2 && i < 4; i++)
		send_files(argv[2], *argv[1] == 'l' ? lingering_socket : *argv[1] == 's' ? locked_pipe : fuse_file);
	SAY("stalling");
	while (next_line())
		;
	_exit(0);
}
