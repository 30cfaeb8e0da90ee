/* Path records: those of the subnet administrator, and the program's own. */
// cc: -lrdmacm
#include "cm.h"

/* Prints the path record of a route on InfiniBand, in the words of saquery. */
static void path(const char *ip)
{
	struct rdma_cm_id *id = resolve(new_id(new_channel(), RDMA_PS_TCP), ip);
	struct ibv_sa_path_rec *record = id->route.path_rec;
	char gid[INET6_ADDRSTRLEN];

	SAY("dgid %s", inet_ntop(AF_INET6, &record->dgid, gid, sizeof(gid)));
	SAY("sgid %s", inet_ntop(AF_INET6, &record->sgid, gid, sizeof(gid)));
	SAY("dlid %u", ntohs(record->dlid));
	SAY("slid %u", ntohs(record->slid));
	SAY("pkey 0x%X", ntohs(record->pkey));
	SAY("sl 0x%X", record->sl);
	SAY("mtu 0x%X", record->mtu_selector << 6 | record->mtu);
	SAY("rate 0x%X", record->rate_selector << 6 | record->rate);
	SAY("pkt_life 0x%X", record->packet_life_time_selector << 6 | record->packet_life_time);
	REFUSED(rdma_join_multicast(id, address("239.1.2.3", 0), NULL), EINVAL);
}

static struct ibv_qp_attr attributes(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(id->qp, &attr, IBV_QP_AV | IBV_QP_ALT_PATH, &init));
	return attr;
}

/* Connects to itself along a path of its own making, behind an alternate one that Linux ignores. */
static void own(const char *ip)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, ip, 0);
	struct ibv_sa_path_rec *found = resolve(new_id(new_channel(), RDMA_PS_TCP), ip)->route.path_rec;
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	const int sl = found->dlid ? 2 : 0;
	struct ibv_path_data paths[2] = { {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_ALTERNATE | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = { .sgid = found->sgid, .dgid = found->dgid, .slid = found->slid,
			  .dlid = found->dlid, .flowlabel_hoplimit = htonl(found->hop_limit),
			  .pkey = found->pkey, .qosclass_sl = htons(sl), .mtu = IBV_MTU_512,
			  .rate = found->rate, .packetlifetime = 13 },
	} };
	struct rdma_cm_event *event;

	paths[1] = paths[0];
	paths[1].flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
	paths[1].path.mtu = IBV_MTU_256;
#define SET_PATH(len) rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, paths, len)
	REFUSED(SET_PATH(sizeof(paths)), EINVAL);
	CHECK_OK(rdma_resolve_addr(id, NULL, address(ip, PORT), TIMEOUT_MS));
	EXPECT(id->channel, ADDR_RESOLVED);
	REFUSED(SET_PATH(sizeof(paths) - 1), EINVAL);
	REFUSED(SET_PATH(sizeof(*paths)), EINVAL);
	CHECK_OK(SET_PATH(sizeof(paths)));
	EXPECT(id->channel, ROUTE_RESOLVED);
	CHECK_EQ(id->route.num_paths, 1);

	CHECK_OK(rdma_connect(given_qp(id), NULL));
	event = TAKE(server->channel, CONNECT_REQUEST, 0);
	CHECK_OK(rdma_accept(given_qp(event->id), NULL));
	EXPECT(id->channel, ESTABLISHED);
	for (int side = 0; side < 2; side++) {
		const struct ibv_qp_attr attr = attributes(side ? event->id : id);

		CHECK_EQ(attr.path_mtu, IBV_MTU_256);
		CHECK_EQ(attr.ah_attr.sl, sl);
		CHECK_EQ(attr.timeout, 14);
		CHECK_EQ(attr.alt_port_num, 0);
	}
}

/* Prints how the subnet administrator's refusal, or its silence, is reported. */
static void lost(const char *ip)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	struct rdma_cm_event *event;

	CHECK_OK(rdma_resolve_addr(id, NULL, address(ip, PORT), TIMEOUT_MS));
	EXPECT(id->channel, ADDR_RESOLVED);
	CHECK_OK(rdma_resolve_route(id, atoi(getenv("MILLIS"))));
	CHECK_OK(rdma_get_cm_event(id->channel, &event));
	SAY("%s %d", rdma_event_str(event->event), event->status);
}

/* Linux has no netdev for an AF_IB address, and so no route from an Ethernet port. */
static void ethernet(const char *gid)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);

	REFUSED(rdma_bind_addr(id, address(gid, PORT)), ENODEV);
	CHECK_OK(rdma_resolve_addr(id, NULL, address(gid, PORT), TIMEOUT_MS));
	EXPECT(id->channel, ADDR_RESOLVED);
	CHECK(id->verbs);
	CHECK_EQ(rdma_get_local_addr(id)->sa_family, AF_IB);
	REFUSED(rdma_resolve_route(id, TIMEOUT_MS), ENODEV);
	CHECK_EQ(ntohs(rdma_get_src_port(listener(RDMA_PS_IB, "gid=::", 0))), PORT);
}

static const struct scene scenes[] = {
	{ "path", path }, { "own", own }, { "lost", lost }, { "ethernet", ethernet },
};
PLAY(scenes)
