/* Prints the P_Key and the GIDs of port 1, after checking that every way to ask agrees. */
#include <arpa/inet.h>
#include <net/if.h>

#include "verbs.h"

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_gid_entry table[256], entry;
	struct ibv_port_attr port;
	union ibv_gid gid;
	__be16 pkey;

	CHECK_OK(ibv_query_port(context, 1, &port));
	CHECK_OK(ibv_query_pkey(context, 1, 0, &pkey));
	CHECK_EQ(ibv_get_pkey_index(context, 1, pkey), 0);
	SAY("pkey: %#x", ntohs(pkey));
	CHECK(ibv_query_pkey(context, 1, port.pkey_tbl_len, &pkey));

	ssize_t count = ibv_query_gid_table(context, table, 256, 0);
	CHECK(count > 0);
	for (struct ibv_gid_entry *listed = table; listed < table + count; listed++) {
		char address[INET6_ADDRSTRLEN], netdev[IF_NAMESIZE];

		CHECK_EQ(listed->gid_type, IBV_GID_TYPE_ROCE_V2);
		CHECK_OK(ibv_query_gid_ex(context, 1, listed->gid_index, &entry, 0));
		CHECK(!memcmp(&entry, listed, sizeof(entry)));
		CHECK_OK(ibv_query_gid(context, 1, listed->gid_index, &gid));
		CHECK(!memcmp(&gid, &listed->gid, sizeof(gid)));
		CHECK(if_indextoname(listed->ndev_ifindex, netdev));
		SAY("gid %u: %s on %s", listed->gid_index,
		    inet_ntop(AF_INET6, &gid, address, sizeof(address)), netdev);
	}
	CHECK_EQ(ibv_query_gid_ex(context, 1, port.gid_tbl_len - 1, &entry, 0), ENODATA);
	CHECK(ibv_query_gid(context, 1, port.gid_tbl_len, &gid));
	CHECK(ibv_query_port(context, 2, &port));
}
