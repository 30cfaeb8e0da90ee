/* Prints the answers to edge cases of rdma_cm. Usage: cm_answers DEVICE ADDRESS */
// cc: -lrdmacm
#include "answers.h"
#include "cm.h"

static const char *own;
static struct rdma_event_channel *clients, *servers;
static int next_port = PORT;

/* Returns the id that the event is about. */
static struct rdma_cm_id *show_event(struct rdma_event_channel *channel, const char *name)
{
	struct rdma_cm_event *event;

	CHECK(has_event(channel, MAX_WAIT_MS));
	CHECK_OK(rdma_get_cm_event(channel, &event));
	const struct rdma_conn_param *p = &event->param.conn;
	struct rdma_cm_id *id = event->id;
	SAY("%s: %s %d, %d bytes, reads %d %d, retries %d %d", name, rdma_event_str(event->event), event->status,
	    p->private_data_len, p->responder_resources, p->initiator_depth, p->retry_count, p->rnr_retry_count);
	rdma_ack_cm_event(event);
	return id;
}

/* Each makes its calls on a fresh id. The last call gives the answer. */
#define FRESH(...)                                                       \
	do {                                                             \
		struct rdma_cm_id *id = new_id(clients, RDMA_PS_TCP);    \
		STATUS((__VA_ARGS__), "%s", #__VA_ARGS__);               \
		CHECK_OK(rdma_destroy_id(id));                           \
	} while (0)

static int bind_to(struct rdma_cm_id *id, const char *ip, int port)
{
	return rdma_bind_addr(id, address(ip, port));
}

static int option(struct rdma_cm_id *id, int name, size_t size)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &(int){ 1 }, size);
}

static int look_up(struct rdma_cm_id *id, const char *ip, int port)
{
	return rdma_resolve_addr(id, NULL, address(ip, port), TIMEOUT_MS);
}

static void resolved(struct rdma_cm_id *id, int port)
{
	CHECK_OK(look_up(id, own, port));
	EXPECT(clients, ADDR_RESOLVED);
}

static void single_calls(void)
{
	FRESH(bind_to(id, "0.0.0.0", 0));
	FRESH(bind_to(id, "::", 0));
	FRESH(bind_to(id, own, 0));
	FRESH(bind_to(id, own, 80));
	FRESH(bind_to(id, own, 1024));
	FRESH(bind_to(id, "127.0.0.1", 0));
	FRESH(bind_to(id, NOBODY, 0));
	FRESH(bind_to(id, "2001:db8::77", 0));
	FRESH(bind_to(id, "fe80::77", 0));
	FRESH(bind_to(id, "::ffff:192.0.2.1", 0));
	FRESH(bind_to(id, own, 0), bind_to(id, own, 0));
	FRESH(rdma_listen(id, 0));
	FRESH(rdma_listen(id, -1));
	FRESH(rdma_listen(id, 1), rdma_listen(id, 1));
	FRESH(rdma_listen(id, 1), look_up(id, own, 1));
	FRESH(rdma_reject(id, NULL, 0));
	FRESH(rdma_notify(id, IBV_EVENT_COMM_EST));
	FRESH(bind_to(id, own, 0), rdma_resolve_route(id, TIMEOUT_MS));
	FRESH(rdma_init_qp_attr(id, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, &(int){ 0 }));
	FRESH(option(id, RDMA_OPTION_ID_TOS, 1));
	FRESH(option(id, RDMA_OPTION_ID_TOS, 4));
	FRESH(option(id, RDMA_OPTION_ID_REUSEADDR, 1));
	FRESH(option(id, RDMA_OPTION_ID_REUSEADDR, 4));
	FRESH(option(id, RDMA_OPTION_ID_AFONLY, 4));
	FRESH(option(id, RDMA_OPTION_ID_ACK_TIMEOUT, 1));
	FRESH(option(id, 77, 4));
	FRESH(rdma_listen(id, 1), option(id, RDMA_OPTION_ID_REUSEADDR, 4));
	FRESH(rdma_listen(id, 1), option(id, RDMA_OPTION_ID_AFONLY, 4));
	FRESH(look_up(id, "198.51.100.1", 1));
	FRESH(look_up(id, "2001:db8:77::1", 1));
	FRESH(bind_to(id, own, 0), look_up(id, "2001:db8::1", 1));
	FRESH(resolved(id, 1), look_up(id, own, 1));
	FRESH(resolved(id, 1), rdma_resolve_route(id, 0));
	FRESH(resolved(id, 1), rdma_listen(id, 1));
	FRESH(resolved(id, 1), rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 9 }));
	FRESH(resolved(id, 1), rdma_disconnect(id));
	FRESH(resolved(id, 1), rdma_init_qp_attr(id, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, &(int){ 0 }));
	FRESH(resolved(id, 1), rdma_leave_multicast(id, address("239.1.1.1", 0)));
	FRESH(look_up(id, NOBODY, 1), show_event(clients, "nobody has the address"), 0);
}

static void shared_ports(void)
{
	const char *const ips[] = { "0.0.0.0", "::", "127.0.0.1", own };
	const char *const names[] = { "0.0.0.0", "::", "127.0.0.1", "its own" };

	for (size_t i = 0; i < 2 * COUNT(ips) * COUNT(ips); i++, next_port++) {
		const size_t first = i % COUNT(ips), second = i / COUNT(ips) % COUNT(ips);
		const int reuses = i >= COUNT(ips) * COUNT(ips);
		struct rdma_cm_id *ids[] = { new_id(clients, RDMA_PS_TCP), new_id(clients, RDMA_PS_TCP) };

		for (int k = 0; k < 2 * reuses; k++)
			CHECK_OK(option(ids[k], RDMA_OPTION_ID_REUSEADDR, 4));
		CHECK_OK(bind_to(ids[0], ips[first], next_port));
		STATUS(bind_to(ids[1], ips[second], next_port), "bind %s after %s%s", names[second], names[first],
		       reuses ? " with REUSEADDR" : "");
		CHECK_OK(rdma_destroy_id(ids[0]) || rdma_destroy_id(ids[1]));
	}
}

static void give_qp(struct rdma_cm_id *id)
{
	CHECK_OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC }));
}

static struct rdma_cm_id *routed(void)
{
	struct rdma_cm_id *id = new_id(clients, RDMA_PS_TCP);

	resolved(id, next_port);
	CHECK_OK(rdma_resolve_route(id, TIMEOUT_MS));
	EXPECT(clients, ROUTE_RESOLVED);
	return id;
}

/* Starts afresh, on new channels and a new port, with a listener if `ip` is not NULL. */
static struct rdma_cm_id *client_of(const char *ip)
{
	clients = new_channel(), servers = new_channel(), next_port++;
	if (ip) {
		struct rdma_cm_id *listener = new_id(servers, RDMA_PS_TCP);

		CHECK_OK(bind_to(listener, ip, next_port) || rdma_listen(listener, 4));
	}
	struct rdma_cm_id *id = routed();
	give_qp(id);
	return id;
}

static struct rdma_conn_param *with_bytes(uint8_t count)
{
	static const char bytes[256];
	static struct rdma_conn_param param = {
		.private_data = bytes, .responder_resources = 2, .initiator_depth = 4, .retry_count = 5, .rnr_retry_count = 6,
	};

	param.private_data_len = count;
	return &param;
}

static void show_qp(struct rdma_cm_id *id, const char *name)
{
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(id->qp, &attr, 0x1fffff, &(struct ibv_qp_init_attr){ 0 }));
	SAY("%s: state %d retries %d %d reads %d %d access %x hops %d flow label %d", name, attr.qp_state,
	    attr.retry_cnt, attr.rnr_retry, attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.qp_access_flags,
	    attr.ah_attr.grh.hop_limit, !!attr.ah_attr.grh.flow_label);
}

static void connections(void)
{
	struct rdma_cm_id *client = client_of(NULL), *server;

	STATUS(rdma_connect(client, with_bytes(57)), "connect with 57 bytes");
	STATUS(rdma_connect(client = client_of(NULL), with_bytes(56)), "connect with 56 bytes");
	show_event(clients, "nobody listens");
	STATUS(rdma_disconnect(client), "disconnect after REJECTED");

	CHECK_OK(rdma_connect(client_of("127.0.0.1"), with_bytes(0)));
	server = show_event(servers, "a listener on 127.0.0.1");
	STATUS(rdma_reject(server, "x", 1), "reject");
	show_event(clients, "the rejected client");
	STATUS(rdma_reject(server, NULL, 0), "reject again");

	CHECK_OK(rdma_connect(client = client_of(own), with_bytes(8)));
	STATUS(rdma_connect(client, with_bytes(8)), "connect twice");
	give_qp(server = show_event(servers, "a request with 8 bytes"));
	STATUS(rdma_accept(server, with_bytes(196)), "accept with 196 bytes");
	show_event(clients, "the accepted client");
	show_event(servers, "the accepting server");
	show_qp(client, "the client's QP");
	show_qp(server, "the server's QP");
	STATUS(rdma_notify(server, IBV_EVENT_COMM_EST), "notify when established");
	STATUS(rdma_reject(server, NULL, 0), "reject when established");
	STATUS(rdma_disconnect(client), "disconnect");
	show_event(servers, "the server that is left");
	STATUS(rdma_disconnect(server), "disconnect in answer");
	show_event(clients, "the client that has left");
	show_event(clients, "the client at last");
	STATUS(rdma_disconnect(client), "disconnect again");

	CHECK_OK(rdma_connect(client_of(own), with_bytes(0)));
	give_qp(server = show_event(servers, "a request with no bytes"));
	STATUS(rdma_accept(server, with_bytes(197)), "accept with 197 bytes");

	CHECK_OK(rdma_connect(client_of(own), with_bytes(0)));
	CHECK_OK(rdma_destroy_id(show_event(servers, "a request that is dropped")));
	show_event(clients, "the dropped client");

	CHECK_OK(rdma_connect(client = client_of(own), with_bytes(0)));
	give_qp(server = show_event(servers, "the first request of a QP"));
	CHECK_OK(rdma_accept(server, with_bytes(0)));
	EXPECT(clients, ESTABLISHED);
	EXPECT(servers, ESTABLISHED);
	struct rdma_event_channel *first = clients;
	clients = new_channel();
	CHECK_OK(rdma_connect(routed(), &(struct rdma_conn_param){ .qp_num = client->qp->qp_num }));
	show_event(clients, "the second request of a QP");
	show_event(first, "the stale connection");
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	open_at(argv[1], own = argv[2]);
	clients = new_channel();
	single_calls();
	shared_ports();
	connections();
}
