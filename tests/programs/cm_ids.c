/* Ids within one process: binding, the backlog, channels, and misuse. */
// cc: -lrdmacm
#include <pthread.h>
#include <stdatomic.h>

#include "cm.h"

static const char *wildcard(const char *ip)
{
	return strchr(ip, ':') ? "::" : "0.0.0.0";
}

static struct rdma_cm_id *with_flag(struct rdma_cm_id *id, int option, int value)
{
	CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof(value)));
	return id;
}

static void binding(const char *ip)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *a = new_id(channel, RDMA_PS_TCP), *b = new_id(channel, RDMA_PS_TCP);
	struct rdma_cm_id *datagram = new_id(channel, RDMA_PS_UDP);

	REFUSED(rdma_bind_addr(a, address(strchr(ip, ':') ? "2001:db8:9::9" : "203.0.113.9", 0)),
		EADDRNOTAVAIL);
	CHECK_OK(rdma_bind_addr(a, address(ip, 0)));
	int port = ntohs(rdma_get_src_port(a));
	CHECK(port >= 1024 && a->verbs && a->port_num == 1);
	check_address(rdma_get_local_addr(a), address(ip, port));
	REFUSED(rdma_bind_addr(a, address(ip, 0)), EINVAL);
	REFUSED(rdma_bind_addr(b, address(ip, port)), EADDRINUSE);
	/* Linux too gives this, and not EADDRINUSE, where a wildcard is involved. */
	REFUSED(rdma_bind_addr(b, address(wildcard(ip), port)), EADDRNOTAVAIL);
	CHECK_OK(rdma_bind_addr(datagram, address(ip, port)));
	destroy(a);
	CHECK_OK(rdma_bind_addr(b, address(wildcard(ip), port)));
	CHECK(!b->verbs);
	a = new_id(channel, RDMA_PS_TCP);
	REFUSED(rdma_bind_addr(a, address(ip, port)), EADDRNOTAVAIL);
	CHECK_OK(rdma_bind_addr(a, address(wildcard(ip), 0)));
	CHECK(rdma_get_src_port(a) && ntohs(rdma_get_src_port(a)) != port);
	destroy(a), destroy(b), destroy(datagram);

	/* Ids can share an address, but not with a listener. */
	struct rdma_cm_id *sharing[3];
	for (int i = 0; i < 3; i++)
		sharing[i] = with_flag(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR, 1);
	CHECK_OK(rdma_bind_addr(sharing[0], address(ip, PORT)));
	CHECK_OK(rdma_bind_addr(sharing[1], address(ip, PORT)));
	REFUSED(rdma_listen(sharing[0], 1), EADDRINUSE);
	destroy(sharing[1]);
	CHECK_OK(rdma_listen(sharing[0], 1));
	REFUSED(rdma_bind_addr(sharing[2], address(ip, PORT)), EADDRINUSE);
	destroy(sharing[0]), destroy(sharing[2]);

	for (int apart = 0; apart < 2; apart++) {
		a = new_id(channel, RDMA_PS_TCP);
		b = with_flag(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_AFONLY, apart);
		CHECK_OK(rdma_bind_addr(a, address("0.0.0.0", PORT)));
		CHECK_EQ(rdma_bind_addr(b, address("::", PORT)), apart ? 0 : -1);
		destroy(a), destroy(b);
	}
}

static struct rdma_cm_id *caller(const char *ip)
{
	struct rdma_cm_id *id = given_qp(resolve(new_id(new_channel(), RDMA_PS_TCP), ip));

	CHECK_OK(rdma_connect(id, NULL));
	return id;
}

static void turn_away(struct rdma_event_channel *channel, struct rdma_cm_id *from)
{
	struct rdma_cm_event *event = TAKE(channel, CONNECT_REQUEST, 0);
	struct rdma_cm_id *id = event->id;

	CHECK_EQ(rdma_get_dst_port(id), rdma_get_src_port(from));
	rdma_ack_cm_event(event);
	destroy(id);
	rdma_ack_cm_event(TAKE(from->channel, REJECTED, BY_CONSUMER));
}

/* A request beyond the backlog is dropped, and gets in when it is repeated. */
static void backlog(const char *ip)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, ip, 2), *callers[3];

	for (int i = 0; i < 3; i++)
		callers[i] = caller(ip);
	struct rdma_cm_id *marker = new_id(server->channel, RDMA_PS_TCP);
	CHECK_OK(rdma_resolve_addr(marker, NULL, address(ip, PORT), TIMEOUT_MS));
	turn_away(server->channel, callers[0]);
	turn_away(server->channel, callers[1]);
	EXPECT(server->channel, ADDR_RESOLVED);
	turn_away(server->channel, callers[2]);

	/* A listener takes its unread requests along. */
	struct rdma_event_channel *channel = server->channel;
	struct rdma_cm_id *late = caller(ip);
	CHECK(has_event(channel, -1));
	destroy(server);
	CHECK(!has_event(channel, 0));
	rdma_ack_cm_event(TAKE(late->channel, REJECTED, BY_CONSUMER));
}

static void migration(const char *ip)
{
	struct rdma_event_channel *old = new_channel(), *new = new_channel();
	struct rdma_cm_id *moves = new_id(old, RDMA_PS_TCP), *stays = new_id(old, RDMA_PS_TCP);

	CHECK_OK(rdma_resolve_addr(moves, NULL, address(ip, PORT), TIMEOUT_MS));
	CHECK(has_event(old, -1));
	CHECK_OK(rdma_resolve_addr(stays, NULL, address(ip, PORT), TIMEOUT_MS));
	CHECK_OK(rdma_migrate_id(moves, new));
	for (int i = 0; i < 2; i++) {
		struct rdma_cm_event *event = TAKE(i ? new : old, ADDR_RESOLVED, 0);

		CHECK(event->id == (i ? moves : stays));
		rdma_ack_cm_event(event);
	}
	CHECK(!has_event(old, 0) && !has_event(new, 0));
	/* Without a channel the id is synchronous. */
	CHECK_OK(rdma_migrate_id(moves, NULL));
	CHECK_OK(rdma_resolve_route(moves, TIMEOUT_MS));
	CHECK_EQ(moves->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
	destroy(moves), destroy(stays);

	/* A request that waits goes with its listener, and outlives the old channel. */
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, ip, 1), *client = caller(ip);
	old = server->channel;
	CHECK(has_event(old, -1));
	CHECK_OK(rdma_migrate_id(server, new));
	CHECK(!has_event(old, 0));
	rdma_destroy_event_channel(old);
	struct rdma_cm_event *event = TAKE(new, CONNECT_REQUEST, 0);
	CHECK_OK(rdma_accept(given_qp(event->id), NULL));
	rdma_ack_cm_event(event);
	EXPECT(client->channel, ESTABLISHED);
	EXPECT(new, ESTABLISHED);
}

/* Each refusal leaves the id fit for the right call. */
static void misuse(const char *ip)
{
	static const char data[255];
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, ip, 1);
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	int wide = 1;

	REFUSED(rdma_resolve_route(server, TIMEOUT_MS), EINVAL);
	REFUSED(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &wide, sizeof(wide)), EINVAL);
	REFUSED(rdma_set_option(id, RDMA_OPTION_ID, 99, &wide, sizeof(wide)), ENOSYS);
	given_qp(resolve(id, ip));
	REFUSED(rdma_listen(id, 1), EINVAL);
	REFUSED(rdma_connect(id, &(struct rdma_conn_param){ .private_data = data, .private_data_len = 57 }),
		EINVAL);
	CHECK_OK(rdma_connect(id, NULL));
	REFUSED(rdma_connect(id, NULL), EINVAL);
	struct rdma_cm_event *event = TAKE(server->channel, CONNECT_REQUEST, 0);
	REFUSED(rdma_reject(event->id, data, 149), EINVAL);
	CHECK_OK(rdma_reject(event->id, data, 148));
	rdma_ack_cm_event(event);
	rdma_ack_cm_event(TAKE(id->channel, REJECTED, BY_CONSUMER));
}

static atomic_bool has_polled, is_destroyed;
static bool reads_on;

/* Causes an event for which, as for DISCONNECTED, librdmacm makes no further call on the id. */
static void resolve_in_vain(struct rdma_cm_id *id)
{
	CHECK_OK(rdma_resolve_addr(id, NULL, address("192.0.2.77", PORT), 1));
	CHECK(has_event(id->channel, -1));
}

/* Polls before each read, as rping does. The main thread destroys the id after the second poll. */
static void *poll_and_read(void *argument)
{
	struct rdma_cm_id *id = argument;
	struct rdma_event_channel *channel = id->channel;

	resolve_in_vain(id);
	rdma_ack_cm_event(TAKE(channel, ADDR_ERROR, -ETIMEDOUT));
	resolve_in_vain(id);
	has_polled = true;
	while (reads_on ? !is_asleep(getpid()) : !is_destroyed)
		sched_yield();
	CHECK_EQ(has_event(channel, 0), reads_on);
	if (reads_on)
		rdma_ack_cm_event(TAKE(channel, ADDR_ERROR, -ETIMEDOUT));
	return NULL;
}

static void idle_poller(const char *ip)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	pthread_t thread;

	(void)ip;
	CHECK_OK(pthread_create(&thread, NULL, poll_and_read, id));
	while (!has_polled)
		sched_yield();
	destroy(id);
	is_destroyed = true;
	CHECK_OK(pthread_join(thread, NULL));
}

static void poller(const char *ip)
{
	reads_on = true;
	idle_poller(ip);
}

/* Says whose the event channel is. The verbs devices are there in any case. */
static void owner(const char *ip)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct rdma_event_channel *channel = rdma_create_event_channel();
	char link[32], target[64] = "";

	(void)ip;
	CHECK(devices && devices[0]);
	if (channel) {
		snprintf(link, sizeof(link), "/proc/self/fd/%d", channel->fd);
		CHECK(readlink(link, target, sizeof(target) - 1) > 0);
	}
	SAY("%s", !channel || !strcmp(target, "/dev/infiniband/rdma_cm") ? "kernel" : "uhca");
}

static const struct scene scenes[] = {
	{ "binding", binding }, { "backlog", backlog }, { "migration", migration },
	{ "misuse", misuse },	{ "owner", owner },	{ "poller", poller },
	{ "idle-poller", idle_poller },
};
PLAY(scenes)
