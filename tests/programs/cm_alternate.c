/*
 * Sends its own listener a REQ with an alternate path, through libibumad, as no program on
 * librdmacm can. The argument is an address that the first port has.
 */
// cc: -lrdmacm -libumad
#include <infiniband/umad.h>
#include <infiniband/umad_cm.h>

#include "cm.h"

#define ALTERNATE_LID 77
#define ALTERNATE_SL 5
#define ALTERNATE_TIMEOUT 9

struct path {
	uint16_t local_lid, remote_lid;
	uint8_t local_gid[16], remote_gid[16];
	uint8_t flow_and_rate[4], traffic_class, hop_limit, sl, timeout;
};

static void send_request(const struct sockaddr_ib *own)
{
	const int file = umad_open_port(NULL, 0), agent = umad_register(file, UMAD_CLASS_CM, 2, 0, NULL);
	void *message = umad_alloc(1, umad_size() + 256);
	struct umad_packet *mad = umad_get_mad(message);
	struct path paths[2] = { { .sl = 0x08, .timeout = 14 << 3 } };
	umad_port_t port;

	CHECK(agent >= 0);
	CHECK_OK(umad_get_port(NULL, 0, &port));
	mad->mad_hdr = (struct umad_hdr){ 1, UMAD_CLASS_CM, 2, UMAD_METHOD_SEND,
					  .attr_id = htons(UMAD_CM_ATTR_REQ) };
	/* These are the communication id, the service, the QP number, the P_Key and the MTU. */
	mad->data[3] = 1;
	memcpy(&mad->data[8], &own->sib_sid, 8);
	mad->data[34] = 99;
	memcpy(&mad->data[48], &own->sib_pkey, 2);
	mad->data[50] = IBV_MTU_1024 << 4;
	paths[0].local_lid = paths[0].remote_lid = htons(port.base_lid);
	memcpy(paths[0].local_gid, &own->sib_addr, 16);
	memcpy(paths[0].remote_gid, &own->sib_addr, 16);
	paths[1] = paths[0];
	paths[1].local_lid = htons(ALTERNATE_LID);
	paths[1].sl |= ALTERNATE_SL << 4;
	paths[1].timeout = ALTERNATE_TIMEOUT << 3;
	memcpy(&mad->data[52], paths, sizeof(paths));
	umad_set_addr(message, port.base_lid, 1, 0, UMAD_QKEY);
	CHECK_OK(umad_send(file, agent, message, 256, 0, 0));
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, argv[1], 0), *id;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS };
	struct ibv_qp_init_attr init;
	int mask;

	send_request((struct sockaddr_ib *)rdma_get_local_addr(server));
	id = TAKE(server->channel, CONNECT_REQUEST, 0)->id;
	CHECK_EQ(id->route.num_paths, 2);
	CHECK_EQ(ntohs(id->route.path_rec[1].dlid), ALTERNATE_LID);
	CHECK_OK(rdma_init_qp_attr(id, &attr, &mask));
	CHECK(mask & IBV_QP_PATH_MIG_STATE);
	CHECK_EQ(attr.path_mig_state, IBV_MIG_REARM);

	CHECK_OK(rdma_accept(given_qp(id), NULL));
	CHECK_OK(ibv_query_qp(id->qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE, &init));
	CHECK(attr.path_mig_state != IBV_MIG_MIGRATED);
	CHECK_EQ(attr.alt_port_num, 1);
	CHECK_EQ(attr.alt_timeout, ALTERNATE_TIMEOUT);
	CHECK_EQ(attr.alt_ah_attr.dlid, ALTERNATE_LID);
	CHECK_EQ(attr.alt_ah_attr.sl, ALTERNATE_SL);
}
