/* UD on a loopback interface that has 127.0.0.1 and ::1. */
#include <arpa/inet.h>
#include <netinet/ip.h>

#include "operations.h"

enum { GRH = sizeof(struct ibv_grh), SIZE = 100, OUTBOX = 4096, HOPS = 9, CLASS = 0x28 };

static const char IPV4[] = "::ffff:127.0.0.1", IPV6[] = "::1";

static union ibv_gid gid_of(const char *text)
{
	union ibv_gid gid;

	CHECK_EQ(inet_pton(AF_INET6, text, &gid), 1);
	return gid;
}

static struct endpoint open_ud(void)
{
	struct endpoint e = with_qp(open_side(), IBV_QPT_UD, NULL);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };

	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return e;
}

static struct ibv_ah *route(struct endpoint *e, const char *from, const char *to)
{
	struct ibv_ah_attr attr = {
		.grh = { .dgid = gid_of(to), .hop_limit = HOPS, .traffic_class = CLASS },
		.is_global = 1,
		.port_num = 1,
	};
	union ibv_gid source = gid_of(from), gid;
	struct ibv_ah *ah;

	for (;; attr.grh.sgid_index++) {
		CHECK(attr.grh.sgid_index < 8);
		CHECK_OK(ibv_query_gid(e->context, 1, attr.grh.sgid_index, &gid));
		if (!memcmp(&gid, &source, sizeof(gid)))
			break;
	}
	CHECK(ah = ibv_create_ah(e->pd, &attr));
	return ah;
}

static void send_to(struct endpoint *e, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey, int seed)
{
	struct ibv_sge sge = entry(e->mr, OUTBOX, SIZE);
	struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, (struct remote){ 0 });

	wr.wr.ud.ah = ah;
	wr.wr.ud.remote_qpn = qpn;
	wr.wr.ud.remote_qkey = qkey;
	fill(e->buffer + OUTBOX, SIZE, seed);
	CHECK_EQ(complete(e, wr), 0);
}

static void make_room(struct endpoint *e)
{
	post_recv(e, 0, 0, GRH + SIZE);
}

static struct ibv_wc expect(struct endpoint *e, int seed)
{
	struct ibv_wc wc = received(e, GRH + SIZE);

	CHECK(wc.wc_flags & IBV_WC_GRH);
	CHECK(is_filled(e->buffer + GRH, SIZE, seed));
	return wc;
}

/* The UDP header, BTH, DETH, payload and ICRC. */
enum { IP_PAYLOAD = 8 + 12 + 8 + SIZE + 4 };

static void check_header(const uint8_t *bytes, const char *from, const char *to)
{
	union ibv_gid source = gid_of(from), destination = gid_of(to);

	if (from == IPV4) {
		/* RoCEv2 puts an IPv4 header in the last 20 of the 40 bytes. */
		const struct iphdr *ip = (const void *)(bytes + 20);

		CHECK(ip->version == 4 && ip->ihl == 5 && ip->protocol == IPPROTO_UDP);
		CHECK_EQ(ntohs(ip->tot_len), 20 + IP_PAYLOAD);
		CHECK_EQ(ip->ttl, HOPS);
		CHECK_EQ(ip->tos, CLASS);
		CHECK(!memcmp(&ip->saddr, source.raw + 12, 4));
		CHECK(!memcmp(&ip->daddr, destination.raw + 12, 4));
	} else {
		const struct ibv_grh *grh = (const void *)bytes;

		CHECK_EQ(ntohl(grh->version_tclass_flow) >> 20, 0x600 | CLASS);
		CHECK_EQ(ntohs(grh->paylen), IP_PAYLOAD);
		CHECK_EQ(grh->next_hdr, IPPROTO_UDP);
		CHECK_EQ(grh->hop_limit, HOPS);
		CHECK(!memcmp(&grh->sgid, &source, 16) && !memcmp(&grh->dgid, &destination, 16));
	}
}

static void reply(const char *address)
{
	struct partner partner = fork_partner();
	struct endpoint e = open_ud();
	uint32_t peer = e.qp->qp_num;

	make_room(&e);
	trade(partner, &peer, sizeof(peer));
	if (partner.pid) {
		send_to(&e, route(&e, address, address), peer, QKEY, 1);
		CHECK_EQ(expect(&e, 2).src_qp, peer);
	} else {
		struct ibv_wc wc = expect(&e, 1);
		struct ibv_ah *ah;

		check_header(e.buffer, address, address);
		CHECK_EQ(wc.sl, address == IPV4 ? 10 : 9);
		CHECK(ah = ibv_create_ah_from_wc(e.pd, &wc, (void *)e.buffer, 1));
		send_to(&e, ah, wc.src_qp, QKEY, 2);
	}
	part(partner);
}

static void reply_ipv4(void)
{
	reply(IPV4);
}

static void reply_ipv6(void)
{
	reply(IPV6);
}

static void qkey_mismatch(void)
{
	struct endpoint a = open_ud(), b = open_ud();
	struct ibv_ah *ah = route(&a, IPV4, IPV4);

	make_room(&b);
	send_to(&a, ah, b.qp->qp_num, QKEY + 1, 1);
	send_to(&a, ah, b.qp->qp_num, QKEY, 2);
	expect(&b, 2);

	/* The top bit stands for the sending QP's own Q_Key. */
	make_room(&b);
	send_to(&a, ah, b.qp->qp_num, 0x80000000, 3);
	expect(&b, 3);
}

/* Each process has a member that stays and one that leaves. */
static void multicast(const char *address, const char *name)
{
	struct partner partner = fork_partner();
	struct endpoint sender = open_ud(), stays = open_ud(), leaves = open_ud();
	struct ibv_ah *ah = route(&sender, address, name);
	union ibv_gid group = gid_of(name);

	CHECK_OK(ibv_attach_mcast(stays.qp, &group, 0));
	/* A second attachment brings no second copy. */
	CHECK_OK(ibv_attach_mcast(stays.qp, &group, 0));
	CHECK_OK(ibv_attach_mcast(leaves.qp, &group, 0));
	CHECK_EQ(ibv_destroy_qp(leaves.qp), EBUSY);
	for (int i = 0; i < 2; i++) {
		make_room(&stays);
		make_room(&leaves);
	}
	meet(partner);
	if (partner.pid)
		send_to(&sender, ah, 0xffffff, QKEY, 1);
	expect(&stays, 1);
	expect(&leaves, 1);
	check_header(stays.buffer, address, name);

	CHECK_OK(ibv_detach_mcast(leaves.qp, &group, 0));
	CHECK_EQ(ibv_detach_mcast(leaves.qp, &group, 0), EINVAL);
	meet(partner);
	if (partner.pid)
		send_to(&sender, ah, 0xffffff, QKEY, 2);
	expect(&stays, 2);
	send_to(&sender, route(&sender, address, address), leaves.qp->qp_num, QKEY, 3);
	expect(&leaves, 3);
	CHECK_OK(ibv_destroy_qp(leaves.qp));
	part(partner);
}

static void multicast_ipv4(void)
{
	multicast(IPV4, "::ffff:239.1.2.3");
}

static void multicast_ipv6(void)
{
	multicast(IPV6, "ff05::1:2345");
}

CASES(CASE(reply_ipv4), CASE(reply_ipv6), CASE(qkey_mismatch), CASE(multicast_ipv4),
      CASE(multicast_ipv6))
