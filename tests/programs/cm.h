/* What the programs on librdmacm share. */
#pragma once

#include <arpa/inet.h>
#include <endian.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <unistd.h>

#include "check.h"

#define PORT 7471
#define TIMEOUT_MS 2000
/* The reason in a REJ that a program has caused. */
#define BY_CONSUMER 28

#define REFUSED(call, error)                                                       \
	do {                                                                       \
		CHECK_EQ(call, -1);                                                \
		CHECK_EQ(errno, error);                                            \
	} while (0)

/* Reads GID or GID/P_KEY. The port is one of RDMA_PS_TCP. */
static inline struct sockaddr_ib gid_address(const char *text, int port)
{
	struct sockaddr_ib out = { .sib_family = AF_IB, .sib_sid_mask = UINT64_MAX };
	unsigned pkey = 0xffff;
	char gid[64];

	CHECK(sscanf(text, "%63[^/]/%x", gid, &pkey) >= 1);
	CHECK_EQ(inet_pton(AF_INET6, gid, &out.sib_addr), 1);
	out.sib_pkey = htons(pkey);
	out.sib_sid = htobe64(RDMA_IB_IP_PS_TCP | port);
	return out;
}

/*
 * Valid for the next few calls. A link-local address is written as fe80::1%v0, and one of AF_IB as
 * gid=fe80::1.
 */
static inline struct sockaddr *address(const char *ip, int port)
{
	static struct sockaddr_storage ring[4];
	static unsigned next;
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;
	struct sockaddr_storage *out = &ring[next++ % 4];

	if (!strncmp(ip, "gid=", 4)) {
		*(struct sockaddr_ib *)out = gid_address(ip + 4, port);
		return (struct sockaddr *)out;
	}
	CHECK_EQ(getaddrinfo(ip, NULL, &hints, &found), 0);
	memcpy(out, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	/* The port has the same place in both families. */
	((struct sockaddr_in *)out)->sin_port = htons(port);
	return (struct sockaddr *)out;
}

static inline void check_address(struct sockaddr *found, struct sockaddr *wanted)
{
	char text[2][128];

	for (int i = 0; i < 2; i++) {
		char host[96], port[8];

		CHECK_EQ(getnameinfo(i ? wanted : found, sizeof(struct sockaddr_in6), host, sizeof(host),
				     port, sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV), 0);
		snprintf(text[i], sizeof(text[i]), "%s port %s", host, port);
	}
	if (strcmp(text[0], text[1]))
		FAIL("the address is %s, not %s", text[0], text[1]);
}

static inline struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	CHECK(channel);
	return channel;
}

static inline struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK_OK(rdma_create_id(channel, &id, NULL, space));
	return id;
}

/* The next event, which must be this one. The caller acknowledges it. */
#define TAKE(channel, kind, status) take(channel, RDMA_CM_EVENT_##kind, status, __LINE__)
#define EXPECT(channel, kind) rdma_ack_cm_event(TAKE(channel, kind, 0))

static inline struct rdma_cm_event *take(struct rdma_event_channel *channel,
					 enum rdma_cm_event_type kind, int status, int line)
{
	struct rdma_cm_event *event;

	CHECK_OK(rdma_get_cm_event(channel, &event));
	if (event->event != kind || event->status != status)
		FAIL("line %d: %s %d, not %s %d", line, rdma_event_str(event->event), event->status,
		     rdma_event_str(kind), status);
	return event;
}

static inline bool has_event(struct rdma_event_channel *channel, int timeout_ms)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, timeout_ms) == 1;
}

static inline struct rdma_cm_id *listener(enum rdma_port_space space, const char *ip, int backlog)
{
	struct rdma_cm_id *id = new_id(new_channel(), space);

	CHECK_OK(rdma_bind_addr(id, address(ip, PORT)));
	CHECK_OK(rdma_listen(id, backlog));
	return id;
}

static inline struct rdma_cm_id *resolve(struct rdma_cm_id *id, const char *ip)
{
	CHECK_OK(rdma_resolve_addr(id, NULL, address(ip, PORT), TIMEOUT_MS));
	EXPECT(id->channel, ADDR_RESOLVED);
	CHECK_OK(rdma_resolve_route(id, TIMEOUT_MS));
	EXPECT(id->channel, ROUTE_RESOLVED);
	return id;
}

static inline struct ibv_qp_init_attr qp_wishes(enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){ .qp_type = type, .cap = { 2, 2, 1, 1, 0 } };
}

/* librdmacm adds the CQs, and a completion channel for each. */
static inline struct rdma_cm_id *given_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wishes = qp_wishes(id->qp_type);

	CHECK_OK(rdma_create_qp(id, NULL, &wishes));
	return id;
}

static inline void destroy(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	CHECK_OK(rdma_destroy_id(id));
}

/* For an id with a channel of its own. */
static inline void destroy_both(struct rdma_cm_id *id)
{
	struct rdma_event_channel *channel = id->channel;

	destroy(id);
	rdma_destroy_event_channel(channel);
}

struct scene {
	const char *name;
	void (*play)(const char *ip);
};

/* The arguments are the name of a scene and an address. */
#define PLAY(scenes)                                                               \
	int main(int argc, char **argv)                                            \
	{                                                                          \
		CHECK_EQ(argc, 3);                                                 \
		for (size_t i = 0; i < sizeof(scenes) / sizeof(*scenes); i++)      \
			if (!strcmp(scenes[i].name, argv[1]))                      \
				return scenes[i].play(argv[2]), 0;                 \
		FAIL("no scene %s", argv[1]);                                      \
	}
