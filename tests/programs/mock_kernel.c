/*
 * Preloaded, this plays the kernel's RDMA subsystem beneath libnl and libibverbs, whatever the
 * real kernel has. MOCK_KERNEL says which:
 *   absent   there is no NETLINK_RDMA
 *   empty    it answers, and lists no device
 *   siw      it lists siw0, which the stock provider matches only by its driver id
 * The device's node, /dev/infiniband/uverbs0, must be a link to /dev/zero.
 */
// cc: -shared -fPIC
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_netlink.h>

#include "check.h"

enum { INDEX = 7, ZERO_MAJOR = 1, ZERO_MINOR = 5 };

static bool kernel_is(const char *kind)
{
	return !strcmp(getenv("MOCK_KERNEL") ?: "absent", kind);
}

/* A NETLINK_USERSOCK socket stands in: it needs no privilege, and can send itself the replies. */
int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
		if (kernel_is("absent"))
			return errno = EPROTONOSUPPORT, -1;
		protocol = NETLINK_USERSOCK;
	}
	return syscall(SYS_socket, domain, type, protocol);
}

static bool is_stand_in(int fd)
{
	int domain, protocol;
	socklen_t size = sizeof(int);

	return !getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) && domain == AF_NETLINK &&
	       !getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) &&
	       protocol == NETLINK_USERSOCK;
}

struct reply {
	struct nlmsghdr header;
	char body[256];
};

static void put_bytes(struct reply *reply, const void *bytes, size_t size)
{
	memcpy((char *)reply + reply->header.nlmsg_len, bytes, size);
	reply->header.nlmsg_len += NLMSG_ALIGN(size);
}

static void put(struct reply *reply, uint16_t type, const void *value, size_t size)
{
	put_bytes(reply, &(struct nlattr){ NLA_HDRLEN + size, type }, NLA_HDRLEN);
	put_bytes(reply, value, size);
}

#define PUT(type, kind, value) put(&reply, RDMA_NLDEV_##type, &(kind){ value }, sizeof(kind))
#define PUT_STRING(type, text) put(&reply, RDMA_NLDEV_##type, text, sizeof(text))

static void deliver(int fd, struct reply *reply)
{
	struct sockaddr_nl self;
	socklen_t size = sizeof(self);

	CHECK_OK(getsockname(fd, (struct sockaddr *)&self, &size));
	reply->header.nlmsg_pid = self.nl_pid;
	CHECK(sendto(fd, reply, reply->header.nlmsg_len, 0, (struct sockaddr *)&self, size) > 0);
}

static bool names_our_device(const struct nlmsghdr *request)
{
	const char *at = NLMSG_DATA(request), *end = (const char *)request + request->nlmsg_len;

	for (; at < end; at += NLA_ALIGN(((const struct nlattr *)at)->nla_len))
		if (((const struct nlattr *)at)->nla_type == RDMA_NLDEV_ATTR_DEV_INDEX)
			return kernel_is("siw") && *(const uint32_t *)(at + NLA_HDRLEN) == INDEX;
	return false;
}

static void answer(int fd, const struct nlmsghdr *request)
{
	const struct reply blank = {
		.header = { NLMSG_HDRLEN, request->nlmsg_type, 0, request->nlmsg_seq, 0 },
	};
	int command = RDMA_NL_GET_OP(request->nlmsg_type);
	struct reply reply = blank;

	if (command == RDMA_NLDEV_CMD_GET) {
		if (kernel_is("siw")) {
			reply.header.nlmsg_flags = NLM_F_MULTI;
			PUT(ATTR_DEV_INDEX, uint32_t, INDEX);
			PUT_STRING(ATTR_DEV_NAME, "siw0");
			PUT(ATTR_PORT_INDEX, uint32_t, 1);
			PUT(ATTR_NODE_GUID, uint64_t, 0x0211223344556677);
			PUT(ATTR_DEV_NODE_TYPE, uint8_t, IBV_NODE_RNIC);
			deliver(fd, &reply);
			reply = blank;
		}
		reply.header.nlmsg_flags = NLM_F_MULTI;
		reply.header.nlmsg_type = NLMSG_DONE;
		put_bytes(&reply, &(int){ 0 }, sizeof(int));
	} else if (command == RDMA_NLDEV_CMD_GET_CHARDEV && names_our_device(request)) {
		PUT(ATTR_CHARDEV, uint64_t, ZERO_MAJOR << 8 | ZERO_MINOR);
		PUT(ATTR_CHARDEV_ABI, uint64_t, 1);
		PUT_STRING(ATTR_CHARDEV_NAME, "uverbs0");
		PUT(ATTR_UVERBS_DRIVER_ID, uint32_t, RDMA_DRIVER_SIW);
	} else if (command == RDMA_NLDEV_CMD_SYS_GET) {
		PUT(SYS_ATTR_COPY_ON_FORK, uint8_t, 1);
	} else {
		reply.header.nlmsg_type = NLMSG_ERROR;
		put_bytes(&reply, &(struct nlmsgerr){ -EINVAL, *request }, sizeof(struct nlmsgerr));
	}
	deliver(fd, &reply);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	if (!is_stand_in(fd))
		return syscall(SYS_sendmsg, fd, message, flags);
	CHECK_EQ(message->msg_iovlen, 1);
	answer(fd, message->msg_iov->iov_base);
	return message->msg_iov->iov_len;
}

ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	ssize_t size = syscall(SYS_recvmsg, fd, message, flags);

	/* The kernel sends from port 0. */
	if (size >= 0 && message->msg_name && is_stand_in(fd))
		((struct sockaddr_nl *)message->msg_name)->nl_pid = 0;
	return size;
}

/* A descriptor from which one record can be read. */
static int holding(const void *record, size_t size)
{
	int ends[2];

	CHECK_OK(pipe(ends));
	CHECK(syscall(SYS_write, ends[1], record, size) > 0);
	return ends[0];
}

/* /dev/zero takes no ioctl, so libibverbs falls back on commands that are written. */
ssize_t write(int fd, const void *bytes, size_t size)
{
	const struct ib_uverbs_cmd_hdr *header = bytes;
	struct stat node;

	if (fstat(fd, &node) || node.st_rdev != makedev(ZERO_MAJOR, ZERO_MINOR))
		return syscall(SYS_write, fd, bytes, size);

	void *response = (void *)(uintptr_t)*(const uint64_t *)(header + 1);
	struct ib_uverbs_async_event_desc event = { 1, IBV_EVENT_LID_CHANGE, 0 };

	switch (header->command) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		*(struct ib_uverbs_get_context_resp *)response = (struct ib_uverbs_get_context_resp){
			.async_fd = holding(&event, sizeof(event)),
			.num_comp_vectors = 1,
		};
		return size;
	case IB_USER_VERBS_CMD_QUERY_DEVICE:
		*(struct ib_uverbs_query_device_resp *)response = (struct ib_uverbs_query_device_resp){
			.fw_ver = 0x000100020003,
			.phys_port_cnt = 1,
		};
		return size;
	case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		((struct ib_uverbs_create_comp_channel_resp *)response)->fd = holding("kernel's", 8);
		return size;
	default:
		return errno = EOPNOTSUPP, -1;
	}
}
