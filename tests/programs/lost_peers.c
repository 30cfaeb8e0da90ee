/* Peers that are killed or stopped, and processes that come in their place. */
#include <dirent.h>
#include <fcntl.h>

#include "operations.h"

enum { LARGE = 1 << 18, WINDOW = 4, ROUNDS = 4, ACK_TIMEOUT = 14 };

/* Both sides make these requests, so the victim is requester and responder at once. */
static const struct load {
	enum ibv_wr_opcode opcode;
	uint32_t size;
} loads[] = {
	{ IBV_WR_SEND, 64 },	{ IBV_WR_RDMA_WRITE, 64 },    { IBV_WR_RDMA_READ, 64 },
	{ IBV_WR_SEND, LARGE }, { IBV_WR_RDMA_WRITE, LARGE }, { IBV_WR_RDMA_READ, LARGE },
};

struct talk {
	struct partner partner;
	struct endpoint e;
	struct load load;
	struct remote remote;
	int sends, receives, completed;
	enum ibv_wc_status failure;
};

static struct talk begin(struct partner partner, struct endpoint base, struct load load)
{
	struct talk t = { .partner = partner, .load = load };

	base.buffer = map_private(2 * LARGE);
	base.mr = region(base.pd, base.buffer, 2 * LARGE, EVERY_RIGHT);
	base.ack_timeout = partner.pid ? ACK_TIMEOUT : 20;
	t.e = connect_partner(partner, base);
	t.remote = remote_at(base.mr, LARGE);
	trade(partner, &t.remote, sizeof(t.remote));
	return t;
}

/* Keeps the queues filled until the first error. Says whether any request is still out. */
static int advance(struct talk *t)
{
	struct ibv_sge sge = entry(t->e.mr, 0, t->load.size);
	struct ibv_send_wr wr = request(t->load.opcode, &sge, t->remote);
	struct ibv_wc wc;

	for (; !t->failure && t->receives < 2 * WINDOW; t->receives++)
		post_recv(&t->e, 0, LARGE, LARGE);
	for (; !t->failure && t->sends < WINDOW; t->sends++)
		post(&t->e, &wr);
	if (ibv_poll_cq(t->e.cq, 1, &wc)) {
		--*(wc.wr_id ? &t->sends : &t->receives);
		t->completed += !!wc.wr_id;
		t->failure = t->failure ?: wc.status;
	}
	return !t->failure || t->sends || t->receives;
}

static void end(struct talk *t)
{
	CHECK_OK(ibv_dereg_mr(t->e.mr));
	CHECK_OK(munmap(t->e.buffer, 2 * LARGE));
	CHECK_OK(ibv_destroy_qp(t->e.qp));
	CHECK_OK(ibv_destroy_cq(t->e.cq));
}

static void strike(pid_t pid, int signal)
{
	siginfo_t info;

	CHECK_OK(kill(pid, signal));
	CHECK_OK(waitid(P_PID, pid, &info, WEXITED | WSTOPPED));
	CHECK_EQ(info.si_status, signal);
}

static int mapped_links(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];
	int count = 0;

	while (fgets(line, sizeof(line), maps))
		count += !!strstr(line, "uhca-link");
	fclose(maps);
	return count;
}

/* The UDP sockets are left out: they belong to no peer, and are opened as flows first need them. */
static int open_files(void)
{
	DIR *fds = opendir("/proc/self/fd");
	int count = 0;

	for (struct dirent *fd; (fd = readdir(fds));) {
		int family = 0;

		getsockopt(atoi(fd->d_name), SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){ 4 });
		count += family != AF_INET && family != AF_INET6;
	}
	closedir(fds);
	return count;
}

static void round_of(struct endpoint base, int signal, int waits_for_error)
{
	struct talk talks[COUNT(loads)];
	int moments[COUNT(loads)], left = COUNT(loads);
	/* Only on the wire does a peer that is stopped look like one that is dead. */
	const int dies_later = signal == SIGSTOP && waits_for_error && !getenv("UHCA_WIRE");

	for (size_t i = 0; i < COUNT(loads); i++) {
		struct partner partner = fork_partner();

		talks[i] = begin(partner, partner.pid ? base : open_side(), loads[i]);
		moments[i] = 1 + rand() % (loads[i].size == LARGE ? 4 : 40);
		if (partner.pid)
			continue;
		CHECK_EQ(read(partner.socket, &(char){ 0 }, 1), 1);
		for (;; sched_yield())
			advance(&talks[i]);
	}
	for (size_t i = 0; i < COUNT(loads); i++)
		CHECK_EQ(write(talks[i].partner.socket, "", 1), 1);
	for (long long last = now_ms() + MAX_WAIT_MS; left; sched_yield()) {
		CHECK(now_ms() < last);
		for (size_t i = 0; i < COUNT(loads); i++) {
			struct talk *t = &talks[i];

			if (!t->partner.pid)
				continue;
			int is_busy = advance(t);
			if (moments[i] && t->completed >= moments[i]) {
				strike(t->partner.pid, signal);
				if (dies_later)
					strike(t->partner.pid, SIGKILL);
				moments[i] = 0;
				/* Under a grant these need no owner, but a send does. */
				if (signal == SIGSTOP && t->load.size < LARGE)
					t->load.opcode = IBV_WR_SEND;
			}
			CHECK(!moments[i] || !t->failure);
			if (moments[i] || (is_busy && waits_for_error))
				continue;
			if (waits_for_error)
				CHECK_EQ(t->failure, IBV_WC_RETRY_EXC_ERR);
			end(t);
			if (signal == SIGSTOP && !dies_later)
				strike(t->partner.pid, SIGKILL);
			close(t->partner.socket);
			t->partner.pid = 0;
			left--;
		}
	}
}

static void signalled(void)
{
	struct endpoint base = open_side();
	int files = INT32_MAX;

	srand(atoi(getenv("SEED")));
	for (int round = 0; round < ROUNDS; round++) {
		round_of(base, round & 1 ? SIGSTOP : SIGKILL, round & 2);
		for (long long last = now_ms() + MAX_WAIT_MS; mapped_links() || open_files() > files; usleep(1000))
			CHECK(now_ms() < last);
		/* The first round makes what the process keeps for good. */
		if (!round)
			files = open_files();
	}
}

/* Needs a PID namespace of its own, and the right to choose the next id in it. */
static void id_reused(void)
{
	static uint8_t target[LARGE];
	struct partner victim = fork_partner();
	struct endpoint e = open_side();
	struct remote remote = remote_at(region(e.pd, target, LARGE, EVERY_RIGHT), 0);

	e.ack_timeout = ACK_TIMEOUT;
	e = connect_partner(victim, e);
	trade(victim, &remote, sizeof(remote));
	/* Its child keeps the link open, so nothing tells that the victim has gone. */
	if (!victim.pid) {
		meet(victim);
		if (fork())
			meet(victim);
		pause();
	}
	memset(e.buffer, 0xee, BUFFER);
	for (int i = 0; i < 4; i++)
		CHECK_EQ(perform(&e, IBV_WR_RDMA_WRITE, entry(e.mr, 0, 64), remote), IBV_WC_SUCCESS);
	meet(victim);
	meet(victim);
	strike(victim.pid, SIGKILL);

	CHECK(dprintf(open("/proc/sys/kernel/ns_last_pid", O_WRONLY), "%d", victim.pid - 1) > 0);
	struct partner heir = fork_partner();
	if (!heir.pid)
		region(open_side().pd, target, LARGE, EVERY_RIGHT);
	meet(heir);
	if (heir.pid) {
		CHECK_EQ(heir.pid, victim.pid);
		CHECK_EQ(perform(&e, IBV_WR_RDMA_WRITE, entry(e.mr, 0, 64), remote), IBV_WC_RETRY_EXC_ERR);
	}
	meet(heir);
	CHECK(!memchr(target, 0xee, LARGE));
	part(heir);
}

/*
 * The victim's number passes to a process that connects to the survivor with the PSN that the
 * survivor sends next. The test has that number's block given out next.
 */
static void number_reused(void)
{
	struct partner victim = fork_partner();
	struct endpoint e = open_side();

	e.ack_timeout = ACK_TIMEOUT;
	e = connect_partner(victim, e);
	if (!victim.pid) {
		post_recv(&e, 0, 0, 64);
		pause();
	}
	post_send(&e, 1, 0, 64);
	CHECK_COMPLETION(e.cq, 1, IBV_WC_SUCCESS);
	struct address survivor = address_of(&e);
	struct ibv_qp_attr attr;
	CHECK_OK(ibv_query_qp(e.qp, &attr, IBV_QP_DEST_QPN, &(struct ibv_qp_init_attr){ 0 }));
	strike(victim.pid, SIGKILL);
	pause_at("killed");

	struct partner heir = fork_partner();
	if (!heir.pid) {
		struct endpoint base = open_side();

		e = with_qp(base, IBV_QPT_RC, NULL);
		for (int tries = 0; e.qp->qp_num != attr.dest_qp_num; tries++) {
			CHECK(tries < 4096);
			CHECK_OK(ibv_destroy_qp(e.qp));
			e = with_qp(base, IBV_QPT_RC, e.cq);
		}
		post_recv(&e, 0, 0, 64);
		e.first_psn = 1;
		connect_to(&e, survivor);
	}
	meet(heir);
	if (heir.pid) {
		post_send(&e, 2, 0, 64);
		CHECK_COMPLETION(e.cq, 2, IBV_WC_RETRY_EXC_ERR);
	}
	meet(heir);
	CHECK_EQ(ibv_poll_cq(e.cq, 1, &(struct ibv_wc){ 0 }), 0);
	part(heir);
}

/* Were each datagram to the stopped peer waited for, this would take half an hour. */
static void datagrams(void)
{
	struct partner stopped = fork_partner();
	struct endpoint e = ready_for_datagrams(open_side()), live = ready_for_datagrams(e);
	uint32_t numbers[2] = { e.qp->qp_num, live.qp->qp_num };
	struct ibv_ah_attr attr = {
		.grh = { .dgid = address_of(&e).gid, .hop_limit = 1 },
		.is_global = 1,
		.port_num = 1,
	};
	struct ibv_sge sge = entry(e.mr, 8192, 0);
	struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, (struct remote){ 0 });

	trade(stopped, numbers, sizeof(*numbers));
	if (!stopped.pid)
		pause();
	strike(stopped.pid, SIGSTOP);
	CHECK(wr.wr.ud.ah = ibv_create_ah(e.pd, &attr));
	wr.wr.ud.remote_qkey = QKEY;
	for (int i = 0; i < 3000; i++) {
		sge.length = i % 2 ? 4096 : 8;
		post_recv(&live, 0, 0, 8192);
		for (int peer = 0; peer < 2; peer++) {
			wr.wr.ud.remote_qpn = numbers[peer];
			CHECK_EQ(complete(&e, wr), IBV_WC_SUCCESS);
		}
		received(&live, sizeof(struct ibv_grh) + sge.length);
	}
}

CASES(CASE(signalled), CASE(id_reused), CASE(number_reused), CASE(datagrams))
