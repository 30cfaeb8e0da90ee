/*
 * What no stock tool does to a fabric, through the stock libibmad:
 *   route SWITCH_LID LID PORT    changes one entry of a forwarding table; port 255 is no route
 *   join, leave                  asks the SA about IPoIB's broadcast group, and prints its MLID
 *   alias GUID                   gives the local port a second GUID
 */
// cc: -libmad
#include <arpa/inet.h>
#include <infiniband/mad.h>
#include <infiniband/umad_sa_mcm.h>

#include "check.h"

static struct ibmad_port *port;

static void route(int switch_lid, int lid, int out)
{
	ib_portid_t target = { .lid = switch_lid };
	uint8_t block[IB_SMP_DATA_SIZE] = { 0 };

	CHECK(smp_query_via(block, &target, IB_ATTR_LINEARFORWTBL, lid / 64, 0, port));
	block[lid % 64] = out;
	CHECK(smp_set_via(block, &target, IB_ATTR_LINEARFORWTBL, lid / 64, 0, port));
	CHECK_EQ(block[lid % 64], out);
}

static void alias(uint64_t guid)
{
	ib_portid_t self = { 0 };
	uint64_t block[IB_SMP_DATA_SIZE / 8] = { 0 };

	CHECK(smp_query_via(block, &self, IB_ATTR_GUID_INFO, 0, 0, port));
	block[1] = htobe64(guid);
	CHECK(smp_set_via(block, &self, IB_ATTR_GUID_INFO, 0, 0, port));
}

static void membership(unsigned method)
{
	union {
		struct umad_sa_mcmember_record record;
		uint8_t bytes[IB_MAD_SIZE];
	} data = { .record = { .pkey = 0xffff, .scope_state = 1 } };
	ib_sa_call_t call = {
		.attrid = IB_SA_ATTR_MCRECORD,
		.method = method,
		.mask = UMAD_SA_MCM_COMP_MASK_MGID | UMAD_SA_MCM_COMP_MASK_PORT_GID |
			UMAD_SA_MCM_COMP_MASK_PKEY | UMAD_SA_MCM_COMP_MASK_JOIN_STATE,
	};
	ib_portid_t self = { 0 }, manager = { 0 };
	int number;

	CHECK_EQ(inet_pton(AF_INET6, "ff12:401b:ffff::ffff:ffff", data.record.mgid), 1);
	CHECK_OK(ib_resolve_self_via(&self, &number, &data.record.portgid, port));
	CHECK_OK(ib_resolve_smlid_via(&manager, 0, port));
	CHECK(sa_rpc_call(port, &data, &manager, &call, 0));
	SAY("mlid: %u", ntohs(data.record.mlid));
}

int main(int argc, char **argv)
{
	int classes[] = { IB_SMI_CLASS, IB_SMI_DIRECT_CLASS, IB_SA_CLASS };

	CHECK(port = mad_rpc_open_port(NULL, 0, classes, 3));
	if (argc == 5 && !strcmp(argv[1], "route"))
		route(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
	else if (argc == 3 && !strcmp(argv[1], "alias"))
		alias(strtoull(argv[2], NULL, 0));
	else if (argc == 2 && !strcmp(argv[1], "join"))
		membership(IB_MAD_METHOD_SET);
	else if (argc == 2 && !strcmp(argv[1], "leave"))
		membership(IB_MAD_METHOD_DELETE);
	else
		FAIL("unknown arguments");
	mad_rpc_close_port(port);
}
