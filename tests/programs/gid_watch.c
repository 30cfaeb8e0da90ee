/* Prints each event with the GID table of port 1 as it is straight afterwards. */
#include <arpa/inet.h>

#include "verbs.h"

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_gid_entry table[256];
	struct ibv_async_event event;
	char address[INET6_ADDRSTRLEN];

	SAY("ready");
	while (!ibv_get_async_event(context, &event)) {
		ssize_t count = ibv_query_gid_table(context, table, 256, 0);

		printf("%s:", ibv_event_type_str(event.event_type));
		for (ssize_t i = 0; i < count; i++)
			printf(" %u=%s", table[i].gid_index,
			       inet_ntop(AF_INET6, &table[i].gid, address, sizeof(address)));
		SAY("%s", count < 0 ? " no table" : "");
		ibv_ack_async_event(&event);
	}
}
