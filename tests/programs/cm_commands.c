/*
 * Writes the commands that the installed librdmacm does not: those of later releases, and those for
 * a kernel without AF_IB.
 *   events                 rdma_write_cm_event
 *   services OWN PEER      rdma_resolve_addrinfo with RAI_SA, between these two GIDs
 *   ip                     the commands that take only IP addresses
 *   once user|internal|sa  prints the error number of one such command
 */
// cc: -rdynamic -libumad -Wno-missing-field-initializers
#include <arpa/inet.h>
#include <endian.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include "check.h"

enum { RESOLVE_IB_SERVICE = 23, WRITE_CM_EVENT, QUERY_SERVICE = 3, BY_ID = 1, BY_NAME };
enum { ADDR_RESOLVED, ROUTE_RESOLVED = 2, ADDRINFO_RESOLVED = 16, ADDRINFO_ERROR, USER, INTERNAL };

#define UID 0x1234
#define FIRST_SERVICE 0x13f1000
#define SERVICES 8

struct service {
	uint64_t id;
	uint8_t gid[16];
	uint16_t pkey, reserved;
	uint32_t lease;
	uint8_t key[16];
	char name[64];
	uint8_t data[64];
};

static int channel;

/* uhca stands in for the kernel in whatever defines this function. */
int rdma_create_event_channel(void)
{
	return open("/dev/infiniband/rdma_cm", O_RDWR);
}

/* Returns 0 or the error number. */
static int command(uint32_t number, const void *body, size_t size, size_t out)
{
	struct {
		struct rdma_ucm_cmd_hdr header;
		char body[512];
	} whole = { { number, size, out } };

	memcpy(whole.body, body, size);
	return write(channel, &whole, sizeof(whole.header) + size) < 0 ? errno : 0;
}

#define COMMAND(name, type, out, ...)                                              \
	command(RDMA_USER_CM_CMD_##name, &(struct rdma_ucm_##type){ __VA_ARGS__ }, \
		sizeof(struct rdma_ucm_##type), out)

static uint32_t create(void)
{
	uint32_t id;

	CHECK_OK(COMMAND(CREATE_ID, create_id, sizeof(id), UID, (uintptr_t)&id, RDMA_PS_IB, IBV_QPT_RC));
	return id;
}

static int write_event(uint32_t id, uint32_t event, int status, uint64_t argument)
{
	const struct {
		uint32_t id, reserved, event, status;
		uint64_t argument;
		char rest_of_union[296];
	} body = { id, 0, event, status, argument };

	return command(WRITE_CM_EVENT, &body, sizeof(body), 0);
}

static int resolve_service(uint32_t id, uint64_t service_id, const char *name)
{
	struct {
		uint32_t id, reserved;
		uint64_t service_id;
		char name[64];
		uint32_t flags, padding;
	} body = { .id = id, .service_id = service_id, .flags = *name ? BY_NAME : BY_ID };

	strcpy(body.name, name);
	return command(RESOLVE_IB_SERVICE, &body, sizeof(body), 0);
}

/* Takes the next event, which must be this one, and returns its argument. */
static uint64_t expect(uint32_t id, uint32_t kind, int status)
{
	struct rdma_ucm_event_resp event;
	uint64_t argument;

	CHECK_OK(COMMAND(GET_EVENT, get_event, sizeof(event), (uintptr_t)&event));
	CHECK_EQ(event.event, kind);
	CHECK_EQ((int)event.status, status);
	CHECK_EQ(event.id, id);
	CHECK_EQ(event.uid, UID);
	memcpy(&argument, &event.param, sizeof(argument));
	return argument;
}

static int is_readable(void)
{
	return poll(&(struct pollfd){ .fd = channel, .events = POLLIN }, 1, 0);
}

static void events(void)
{
	const uint32_t one = create(), other = create();
	uint32_t reported;

	CHECK_EQ(write_event(one, ADDR_RESOLVED, 0, 0), EINVAL);
	CHECK_EQ(write_event(0, USER, 0, 0), ENOENT);
	CHECK(!is_readable());
	CHECK_OK(write_event(one, USER, -7, 0x1122334455667788));
	CHECK_OK(write_event(other, INTERNAL, 0, ADDRINFO_RESOLVED));
	CHECK(is_readable());
	CHECK_EQ(expect(one, USER, -7), 0x1122334455667788);
	CHECK_EQ(expect(other, INTERNAL, 0), ADDRINFO_RESOLVED);
	for (int count = 0; count < 65536; count++)
		CHECK_OK(write_event(one, USER, 0, count));
	CHECK_EQ(write_event(one, USER, 0, 0), ENOMEM);
	CHECK_EQ(expect(one, USER, 0), 0);
	CHECK_OK(COMMAND(DESTROY_ID, destroy_id, sizeof(reported), (uintptr_t)&reported, one));
	CHECK_EQ(reported, 2);
	CHECK(!is_readable());
}

static uint32_t bound(const char *gid)
{
	struct rdma_ucm_bind bind = { .id = create(), .addr_size = sizeof(struct sockaddr_ib) };
	struct sockaddr_ib own = { .sib_family = AF_IB };

	CHECK_EQ(inet_pton(AF_INET6, gid, &own.sib_addr), 1);
	memcpy(&bind.addr, &own, sizeof(own));
	CHECK_OK(command(RDMA_USER_CM_CMD_BIND, &bind, sizeof(bind), 0));
	return bind.id;
}

/* Registers services that have one name, and more records than a datagram holds. */
static void offer(const char *gid, struct service *records)
{
	const int file = umad_open_port(NULL, 0);
	const int agent = umad_register(file, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, 1, NULL);
	void *message = umad_alloc(1, umad_size() + 256);
	umad_port_t port;

	CHECK(agent >= 0);
	CHECK_OK(umad_get_port(NULL, 0, &port));
	for (int i = 0, len = 256; i < SERVICES; i++, len = 256) {
		struct umad_sa_packet *mad = memset(umad_get_mad(message), 0, len);

		records[i] = (struct service){ .id = htobe64(FIRST_SERVICE + i), .pkey = 0xffff,
					       .lease = UINT32_MAX, .name = "store", .data = { i } };
		CHECK_EQ(inet_pton(AF_INET6, gid, records[i].gid), 1);
		mad->mad_hdr = (struct umad_hdr){ 1, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION,
						  UMAD_METHOD_SET, .tid = htobe64(i + 1),
						  .attr_id = htons(UMAD_SA_ATTR_SERVICE_REC) };
		mad->comp_mask = htobe64(0xd7);
		memcpy(mad->data, &records[i], sizeof(*records));
		umad_set_addr(message, port.sm_lid, 1, 0, UMAD_QKEY);
		CHECK_OK(umad_send(file, agent, message, len, 5000, 0));
		CHECK_EQ(umad_recv(file, message, &len, -1), agent);
		CHECK_EQ(umad_status(message), 0);
		CHECK_EQ(mad->mad_hdr.status, 0);
	}
}

static void services(const char *own, const char *peer)
{
	struct service offered[SERVICES];
	struct {
		uint32_t count, reserved;
		struct service records[SERVICES];
	} found = { 0 };
	struct {
		uint32_t count, reserved;
		struct ib_path_rec_data data;
	} paths;
	struct rdma_ucm_query_addr_resp addresses;
	struct sockaddr_ib destination;
	uint32_t id = bound(own);
	unsigned seen = 0;

#define QUERY(option, reply, size) COMMAND(QUERY, query, size, (uintptr_t)&reply, id, option)
	CHECK_EQ(resolve_service(create(), 1, ""), EINVAL);
	CHECK_OK(resolve_service(id, 0, "store"));
	expect(id, ADDRINFO_ERROR, -ENOENT);
	CHECK_EQ(QUERY(QUERY_SERVICE, found, sizeof(found)), ENODATA);

	offer(peer, offered);
	CHECK_OK(resolve_service(id, 0, "store"));
	expect(id, ADDRINFO_RESOLVED, 0);
	CHECK_OK(QUERY(QUERY_SERVICE, found, sizeof(found) - 1));
	CHECK_EQ(found.count, SERVICES);
	CHECK_EQ(found.records[SERVICES - 1].id, 0);
	CHECK_OK(QUERY(QUERY_SERVICE, found, sizeof(found)));
	for (int i = 0; i < SERVICES; i++) {
		const int index = found.records[i].data[0] % SERVICES;

		CHECK(!memcmp(&found.records[i], &offered[index], sizeof(*offered)));
		seen |= 1 << index;
	}
	CHECK_EQ(seen, (1 << SERVICES) - 1);

	id = bound(own);
	CHECK_OK(resolve_service(id, FIRST_SERVICE + 3, ""));
	expect(id, ADDRINFO_RESOLVED, 0);
	CHECK_OK(QUERY(RDMA_USER_CM_QUERY_ADDR, addresses, sizeof(addresses)));
	memcpy(&destination, &addresses.dst_addr, sizeof(destination));
	CHECK_EQ(destination.sib_family, AF_IB);
	CHECK_EQ(be64toh(destination.sib_sid), FIRST_SERVICE + 3);
	CHECK_OK(COMMAND(RESOLVE_ROUTE, resolve_route, 0, id, 5000));
	expect(id, ROUTE_RESOLVED, 0);
	CHECK_OK(QUERY(RDMA_USER_CM_QUERY_PATH, paths, sizeof(paths)));
	CHECK_EQ(paths.count, 1);
	CHECK(!memcmp(&paths.data.path_rec[2], offered->gid, sizeof(offered->gid)));
}

static void ip(void)
{
	const struct sockaddr_in6 loopback = { AF_INET6, htons(7471), .sin6_addr = in6addr_loopback };
	struct rdma_ucm_query_route_resp route;
	const uint32_t id = create();

	CHECK_EQ(COMMAND(BIND_IP, bind_ip, 0, .addr = { AF_IB }, .id = id), EINVAL);
	CHECK_OK(COMMAND(BIND_IP, bind_ip, 0, .addr = { AF_INET6, htons(7000) }, .id = id));
	CHECK_OK(COMMAND(RESOLVE_IP, resolve_ip, 0, .dst_addr = loopback, .id = id, .timeout_ms = 2000));
	expect(id, ADDR_RESOLVED, 0);
	CHECK_OK(COMMAND(RESOLVE_ROUTE, resolve_route, 0, id, 2000));
	expect(id, ROUTE_RESOLVED, 0);
	CHECK_OK(COMMAND(QUERY_ROUTE, query, sizeof(route), (uintptr_t)&route, id));
	CHECK_EQ(route.num_paths, 1);
	CHECK_EQ(ntohs(route.src_addr.sin6_port), 7000);
	CHECK(!memcmp(&route.dst_addr, &loopback, sizeof(loopback)));
}

int main(int argc, char **argv)
{
	CHECK(argc >= 2 && ibv_get_device_list(NULL));
	channel = rdma_create_event_channel();
	CHECK(channel >= 0);
	if (!strcmp(argv[1], "events"))
		events();
	else if (!strcmp(argv[1], "ip"))
		ip();
	else if (!strcmp(argv[1], "services") && argc == 4)
		services(argv[2], argv[3]);
	else if (argc == 3 && !strcmp(argv[2], "sa"))
		SAY("%d", resolve_service(create(), 1, ""));
	else if (argc == 3)
		SAY("%d", write_event(create(), strcmp(argv[2], "user") ? INTERNAL : USER, 0, 0));
	else
		FAIL("no scene %s", argv[1]);
}
