/* reach OWN PEER: whether the connection manager and the verbs find a way between two IPv4 addresses. */
// cc: -lrdmacm
#include "answers.h"
#include "cm.h"

int main(int argc, char **argv)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_event *event;

	CHECK_EQ(argc, 3);
	open_at(NULL, argv[1]);
	struct ibv_ah_attr attr = toward(argv[2]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	CHECK_OK(rdma_resolve_addr(new_id(channel, RDMA_PS_TCP), NULL, address(argv[2], PORT), 1000));
	MADE(ibv_create_ah(pd, &attr), ibv_destroy_ah, "handle");
	CHECK_OK(rdma_get_cm_event(channel, &event));
	STATUS(-event->status, "address");
}
