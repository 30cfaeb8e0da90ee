/*
 * netlink
 *
 * Joins RDMA netlink's group of notifications, as `rdma monitor` does since iproute2 6.12, and prints
 * each. Before that it checks that the socket behaves as the kernel's does.
 */
#include <errno.h>
#include <poll.h>
#include <stdint.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

#include "check.h"

enum { PORT = 4242, GROUP_NOTIFY = 4, EVENT_TYPE = 102, REQUESTS = 2000 };

static const void *find(const struct nlmsghdr *message, int type)
{
	const char *at = NLMSG_DATA(message), *end = (const char *)message + message->nlmsg_len;

	for (; at < end; at += NLA_ALIGN(((const struct nlattr *)at)->nla_len))
		if (((const struct nlattr *)at)->nla_type == type)
			return at + NLA_HDRLEN;
	return NULL;
}

static const struct nlmsghdr *next(int fd, int flags)
{
	static struct nlmsghdr buffer[256];
	struct sockaddr_nl from = { .nl_pid = 1 };
	socklen_t size = sizeof(from);
	ssize_t peeked = recv(fd, NULL, 0, flags | MSG_PEEK | MSG_TRUNC);

	CHECK(peeked > 0);
	CHECK_EQ(recvfrom(fd, buffer, sizeof(buffer), flags, (struct sockaddr *)&from, &size), peeked);
	CHECK(size == sizeof(from) && from.nl_family == AF_NETLINK && from.nl_pid == 0);
	return buffer;
}

/* Far more replies are asked for than the socket holds, and none is lost or late. */
static void check_replies(int fd)
{
	static struct nlmsghdr requests[REQUESTS];

	for (int i = 0; i < REQUESTS; i++)
		requests[i] = (struct nlmsghdr){
			NLMSG_HDRLEN, RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET),
			NLM_F_REQUEST, i, 0
		};
	CHECK_EQ(send(fd, requests, sizeof(requests), 0), sizeof(requests));
	for (int i = 0; i < REQUESTS; i++) {
		const struct nlmsghdr *reply = next(fd, MSG_DONTWAIT);

		CHECK(reply->nlmsg_seq == (unsigned)i && reply->nlmsg_pid == PORT);
		CHECK(find(reply, RDMA_NLDEV_SYS_ATTR_NETNS_MODE));
	}
	CHECK_EQ(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0), 0);
}

/* The number of a closed socket serves the program's next one like any other. */
static void check_reuse(void)
{
	int fd = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_RDMA), pair[2];
	char byte;

	CHECK_OK(close(fd));
	CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
	CHECK(pair[0] == fd || pair[1] == fd);
	CHECK_EQ(send(fd, "x", 1, 0), 1);
	CHECK_EQ(recv(pair[pair[0] == fd], &byte, 1, MSG_DONTWAIT), 1);
}

int main(void)
{
	static const char *const events[] = { "register", "unregister", "attach", "detach", "", "rename" };
	struct sockaddr_nl own = { .nl_family = AF_NETLINK, .nl_pid = PORT };
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), group = GROUP_NOTIFY;

	setlinebuf(stdout);
	CHECK_OK(bind(fd, (struct sockaddr *)&own, sizeof(own)));
	check_replies(fd);
	check_reuse();
	CHECK_OK(setsockopt(fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, &group, sizeof(group)));
	puts("listening");
	for (;;) {
		const struct nlmsghdr *news = next(fd, 0);

		printf("%s %s %s\n", events[*(const uint8_t *)find(news, EVENT_TYPE)],
		       (const char *)find(news, RDMA_NLDEV_ATTR_DEV_NAME),
		       (const char *)find(news, RDMA_NLDEV_ATTR_NDEV_NAME) ?: "-");
	}
}
