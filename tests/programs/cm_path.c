/* Prints the path record of a route on InfiniBand, in the words of saquery. */
// cc: -lrdmacm
#include <arpa/inet.h>

#include "cm.h"

static void path(const char *ip)
{
	struct rdma_cm_id *id = resolve(new_id(new_channel(), RDMA_PS_UDP), ip);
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
	REFUSED(rdma_join_multicast(id, address("239.1.2.3", 0), NULL), EOPNOTSUPP);
}

static const struct scene scenes[] = {
	{ "path", path },
};
PLAY(scenes)
