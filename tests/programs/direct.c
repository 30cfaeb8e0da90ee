/* Direct access between two processes. RESTRICTION takes it away from one of them. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "operations.h"

enum { KIB = 1024, MIB = KIB * KIB, AREA = 3 * MIB, DATA = 0x11, POISON = 0xee };

#define WRITE IBV_WR_RDMA_WRITE
#define READ IBV_WR_RDMA_READ
#define SEND IBV_WR_SEND

#define AWAIT(condition) \
	for (long long end_ = now_ms() + MAX_WAIT_MS; !(condition); sched_yield()) CHECK(now_ms() < end_)

static struct partner partner;
static struct endpoint e;
static uint8_t *area;
static struct ibv_mr *mr;
static struct remote theirs;
/* Shared by both processes. */
static struct { atomic_uint completed, closed; } *board;

static bool is_restricted(const char *how)
{
	const char *restriction = getenv("RESTRICTION");
	char own[32];

	snprintf(own, sizeof(own), "%s %s", partner.pid ? "parent" : "child", how);
	return restriction && !strcmp(restriction, own);
}

/* As a container's profile does, for every thread. */
static void deny_process_vm(void)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
	};

	CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK_OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
			 &(struct sock_fprog){ COUNT(code), code }));
}

static void start(void)
{
	board = map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED);
	partner = fork_partner();
	/* Yama admits only a parent unasked. Without Yama the call fails, and is not needed. */
	if (partner.pid)
		prctl(PR_SET_PTRACER, partner.pid);
	if (is_restricted("off"))
		CHECK_OK(setenv("UHCA_DIRECT", "0", 1));
	if (is_restricted("filtered"))
		deny_process_vm();
	e = open_side();
}

static struct remote beyond(size_t offset)
{
	return (struct remote){ theirs.address + offset, theirs.key };
}

/* New QPs, and regions full of DATA. Each side then has the other's grant, if it can get one. */
static void connect_afresh(unsigned access)
{
	if (e.qp) {
		CHECK_OK(ibv_destroy_qp(e.qp));
		CHECK_OK(ibv_destroy_cq(e.cq));
	}
	if (mr)
		CHECK_OK(ibv_dereg_mr(mr));
	if (area)
		CHECK_OK(munmap(area, AREA));
	area = memset(map_private(AREA), DATA, MIB);
	mr = region(e.pd, area, AREA, ALL_ACCESS | access);
	theirs = remote_at(mr, 0);
	trade(partner, &theirs, sizeof(theirs));
	board->completed = board->closed = 0;
	/* In turns, the two share one link. At once, the test sees to it that each makes its own. */
	const bool at_once = getenv("AT_ONCE");

	e = with_qp(e, IBV_QPT_RC, NULL);
	struct address address = address_of(&e);

	trade(partner, &address, sizeof(address));
	if (at_once && partner.pid) {
		SAY("created: %d %d", getpid(), partner.pid);
		CHECK(next_line());
	}
	meet(partner);
	/* One side makes its link as it connects. The other must not wait for that before it writes. */
	connect_to(&e, address);
	if (!at_once)
		meet(partner);
	for (int i = 0; i < 6; i++) {
		if (i % 2 == !partner.pid || at_once)
			CHECK_EQ(perform(&e, WRITE, entry(mr, 0, 8), theirs), IBV_WC_SUCCESS);
		meet(partner);
	}
	if (at_once && partner.pid)
		pause_at("written");
	if (is_restricted("filtered late"))
		deny_process_vm();
}

static bool is_all(const uint8_t *bytes, size_t size, uint8_t value)
{
	return !size || (bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1));
}

/* Cuts `size` bytes into entries, with GAP bytes between them. */
enum { GAP = 5, MARGIN = 8 * KIB };
static void cut(struct ibv_sge *sges, int count, size_t offset, size_t size)
{
	for (int i = 0; i < count; i++) {
		size_t length = i == count - 1 ? size : i ? size / 2 + 1 : 13;

		sges[i] = entry(mr, offset, length);
		offset += length + GAP;
		size -= length;
	}
}

/* One request of the parent's. Its list, and a receive's, has `count` entries. */
static void move_and_check(enum ibv_wr_opcode opcode, size_t size, size_t offset, int count,
			   const uint8_t *bytes)
{
	const bool is_source = !!partner.pid != (opcode == READ);
	/* A send from one entry is lent, however it is scattered. */
	const int entries = (opcode == SEND) == !partner.pid ? count : 1;
	struct ibv_sge sges[3];
	struct remote target = beyond(offset);
	uint8_t *checked = area;

	cut(sges, entries, partner.pid ? offset * 3 % PAGE : offset, size);
	memset(area, POISON, size + MARGIN);
	for (int i = 0; is_source && i < entries; bytes += sges[i++].length)
		memcpy((void *)sges[i].addr, bytes, sges[i].length);
	if (!partner.pid && opcode == SEND)
		post_scatter(&e, sges, entries);
	meet(partner);
	if (partner.pid) {
		struct ibv_send_wr wr = request(opcode, sges, target);

		wr.num_sge = entries;
		CHECK_EQ(complete(&e, wr), IBV_WC_SUCCESS);
	} else if (opcode == SEND) {
		received(&e, size);
	}
	meet(partner);
	if (is_source)
		return;
	for (int i = 0; i < entries; bytes += sges[i++].length) {
		uint8_t *piece = (uint8_t *)sges[i].addr;

		if (!is_all(checked, piece - checked, POISON) || memcmp(piece, bytes, sges[i].length))
			FAIL("opcode %d, %zu bytes at %zu: entry %d is wrong", opcode, size, offset, i);
		checked = piece + sges[i].length;
	}
	CHECK(is_all(checked, area + size + MARGIN - checked, POISON));
}

static void every_byte(void)
{
	const size_t edges[] = { 32 * KIB, 64 * KIB, MIB, 2 * MIB + 40 * KIB };
	const enum ibv_wr_opcode opcodes[] = { SEND, WRITE, READ };
	uint8_t *noise = map_private(AREA), *bytes = noise;

	fill(noise, AREA, 1);
	start();
	connect_afresh(0);
	for (size_t i = 0; i < COUNT(edges); i++)
		for (size_t size = edges[i] - 1; size <= edges[i] + 1; size++)
			for (size_t j = 0; j < COUNT(opcodes); j++) {
				move_and_check(opcodes[j], size, 0, 1, bytes++);
				/* The last 8 bytes lie across the end of a page. */
				move_and_check(opcodes[j], size, PAGE - 1 - (size - 4) % PAGE, 1, bytes++);
				move_and_check(opcodes[j], size, 1001, 3, bytes++);
			}
	part(partner);
}

/* The parent watches the last byte, as programs do that poll memory. */
static void last_bytes(void)
{
	const size_t sizes[] = { 200, 32 * KIB, 64 * KIB - 1, 64 * KIB, 300001, MIB, MIB + 3, 2 * MIB };

	start();
	connect_afresh(0);
	for (unsigned round = 0; round < 96; round++) {
		const size_t size = sizes[round % COUNT(sizes)], offset = round / COUNT(sizes);
		const uint8_t value = 0x80 + round;

		if (!partner.pid)
			memset(area, value, size);
		meet(partner);
		if (partner.pid) {
			AWAIT(__atomic_load_n(&area[offset + size - 1], __ATOMIC_ACQUIRE) == value);
			/* A copy that is still going on has yet to reach the end of either half. */
			CHECK_EQ(area[offset + size / 2 - 8], value);
			CHECK_EQ(area[offset + size - 9], value);
			CHECK(is_all(area + offset, size - 8, value));
		} else {
			CHECK_EQ(perform(&e, WRITE, entry(mr, 0, size), beyond(offset)), IBV_WC_SUCCESS);
		}
	}
	part(partner);
}

/* Posts a round of short requests of one kind, and notes in `model` what the target must then hold.
 * Request `bad` lies outside the region. */
static void post_round(enum ibv_wr_opcode opcode, int count, int bad, uint8_t *model, unsigned *seed)
{
	const size_t longest = rand_r(seed) % 4 ? 64 : 9 * KIB;
	size_t offsets[QUEUE_DEPTH], sizes[QUEUE_DEPTH], offset = 0;

	for (int i = 0; i < count; i++) {
		/* Some follow the one before, some leave a gap, and some overlap. */
		offsets[i] = offset = rand_r(seed) % 3 ? offset + rand_r(seed) % 2 * 56 : rand_r(seed) % PAGE;
		sizes[i] = 1 + rand_r(seed) % longest;
		struct ibv_sge sge = entry(mr, MIB + i * 9 * KIB, sizes[i]);
		struct ibv_send_wr wr = request(opcode, &sge, beyond(i == bad ? AREA : offset));

		fill((uint8_t *)sge.addr, sge.length, rand_r(seed));
		if (opcode == WRITE && i < bad)
			memcpy(model + offset, (void *)sge.addr, sge.length);
		wr.wr_id = i;
		post(&e, &wr);
		offset += sizes[i];
	}
	for (int i = 0; i < count; i++) {
		CHECK_COMPLETION(e.cq, i, i < bad ? IBV_WC_SUCCESS : i == bad ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR);
		CHECK(opcode == WRITE || i >= bad || !memcmp(area + MIB + i * 9 * KIB, model + offsets[i], sizes[i]));
	}
}

/* Short requests share a system call once many have come in a row. */
static void streams(void)
{
	uint8_t *model = map(MIB, PROT_READ | PROT_WRITE, MAP_SHARED);
	unsigned seed = 1;

	start();
	e.reads_at_once = 16;
	for (int pass = 0; pass < 4; pass++) {
		connect_afresh(0);
		if (partner.pid) {
			memset(model, DATA, MIB);
			for (int round = 0; round < 60; round++)
				post_round(round % 3 ? WRITE : READ, QUEUE_DEPTH - round % 7, QUEUE_DEPTH, model, &seed);
			/* A write leaves although its program makes no further call. */
			struct ibv_sge sge = entry(mr, 0, 1);
			struct ibv_send_wr wr = request(WRITE, &sge, beyond(2 * MIB));

			post(&e, &wr);
			meet(partner);
			CHECK_COMPLETION(e.cq, wr.wr_id, IBV_WC_SUCCESS);
			post_round(pass % 2 ? WRITE : READ, QUEUE_DEPTH, 5 + 13 * pass, model, &seed);
		} else {
			AWAIT(__atomic_load_n(&area[2 * MIB], __ATOMIC_ACQUIRE) == DATA);
			meet(partner);
		}
		meet(partner);
		CHECK(partner.pid || !memcmp(area, model, MIB));
	}
	part(partner);
}

/* Granted, granted and long, and lent; in each direction. */
static const struct load {
	enum ibv_wr_opcode opcode;
	size_t size;
} loads[] = { { WRITE, 64 }, { WRITE, 60 * KIB }, { WRITE, MIB }, { READ, 60 * KIB }, { READ, MIB } };

static void fail_qp(void)
{
	CHECK_OK(ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
}

static void destroy_qp(void)
{
	CHECK_OK(ibv_destroy_qp(e.qp));
	e.qp = NULL;
}

static void deregister(void)
{
	long long begun = now_ms();

	CHECK_OK(ibv_dereg_mr(mr));
	/* The provider gives up on a peer after 5 s, which must not be what ended the wait. */
	CHECK(now_ms() - begun < 4000);
	mr = NULL;
}

/* Repeats a request until it fails. A QP that has gone is silent, so its retries are cut short. */
static void hammer(struct load load, bool expects_answer)
{
	struct ibv_sge sge = entry(mr, 0, load.size);
	struct ibv_send_wr wr = request(load.opcode, &sge, theirs);
	struct ibv_wc wc;

	for (;; board->completed++) {
		const bool was_closed = board->closed;
		const long long begun = now_ms();

		post(&e, &wr);
		while (!ibv_poll_cq(e.cq, 1, &wc)) {
			CHECK(now_ms() - begun < MAX_WAIT_MS);
			if (!expects_answer && board->closed && now_ms() - begun > 10)
				fail_qp();
			sched_yield();
		}
		if (wc.status != IBV_WC_SUCCESS)
			break;
		CHECK(!was_closed);
	}
	if (expects_answer)
		CHECK_EQ(wc.status, IBV_WC_REM_ACCESS_ERR);
	CHECK(is_all(area, load.size, DATA));
}

/* From the end, so as to cross a copy that is still going on. */
static void poison(size_t size)
{
	for (size_t step; size; size -= step) {
		step = size < KIB ? size : KIB;
		memset(area + size - step, POISON, step);
	}
	board->closed = 1;
}

static void close_under_load(void (*shut)(void), bool stopped)
{
	start();
	for (unsigned round = 0; round < 4 * COUNT(loads); round++) {
		const struct load load = loads[round % COUNT(loads)];

		connect_afresh(0);
		if (partner.pid) {
			AWAIT(board->completed > 2);
			if (stopped)
				stop_partner(partner);
			shut();
			poison(load.size);
			if (stopped)
				CHECK_OK(kill(partner.pid, SIGCONT));
		} else {
			hammer(load, shut == deregister);
		}
		meet(partner);
		if (partner.pid && !is_all(area, load.size, POISON))
			FAIL("opcode %d, %zu bytes: written after the end", load.opcode, load.size);
	}
	part(partner);
}

static void deregistered(void) { close_under_load(deregister, false); }
static void qp_destroyed(void) { close_under_load(destroy_qp, false); }
static void qp_failed(void) { close_under_load(fail_qp, false); }
static void peer_stopped(void) { close_under_load(deregister, true); }
static void peer_stopped_qp_failed(void) { close_under_load(fail_qp, true); }

static void peer_killed(void)
{
	for (size_t i = 0; i < COUNT(loads); i++) {
		int status;
		pid_t owner = fork();

		CHECK(owner >= 0);
		if (owner) {
			CHECK_EQ(waitpid(owner, &status, 0), owner);
			CHECK_EQ(status, 0);
			continue;
		}
		start();
		connect_afresh(0);
		if (!partner.pid) {
			hammer(loads[i], true);
			FAIL("not killed");
		}
		AWAIT(board->completed > 2);
		CHECK_OK(kill(partner.pid, SIGKILL));
		deregister();
		poison(loads[i].size);
		CHECK_EQ(waitpid(partner.pid, &status, 0), partner.pid);
		CHECK(WIFSIGNALED(status));
		CHECK(is_all(area, loads[i].size, POISON));
		exit(0);
	}
}

/* The sender takes its buffer back: in the middle of a stream, or before a stopped peer looks. */
static void loan_deregistered(void)
{
	enum { DEPTH = 16 };

	start();
	for (unsigned round = 0; round < 8; round++) {
		const enum ibv_wr_opcode opcode = round & 1 ? SEND : WRITE;
		const bool stopped = round & 2;

		connect_afresh(0);
		struct ibv_sge sge = entry(mr, 0, MIB);
		struct ibv_send_wr wr = request(opcode, &sge, theirs);

		for (int i = 0; !partner.pid && i < DEPTH; i++)
			post_scatter(&e, &sge, 1);
		meet(partner);
		if (partner.pid) {
			int left = DEPTH;

			if (stopped)
				stop_partner(partner);
			for (int i = 0; i < DEPTH; i++)
				post(&e, &wr);
			if (!stopped && left--)
				CHECK_COMPLETION(e.cq, wr.wr_id, IBV_WC_SUCCESS);
			deregister();
			poison(MIB);
			if (stopped) {
				CHECK_OK(kill(partner.pid, SIGCONT));
				CHECK_COMPLETION(e.cq, wr.wr_id, IBV_WC_LOC_PROT_ERR);
				left--;
			}
			while (left--)
				next_completion(e.cq);
		}
		meet(partner);
		if (!partner.pid) {
			struct ibv_wc wc;

			while (ibv_poll_cq(e.cq, 1, &wc))
				CHECK(!stopped || wc.status != IBV_WC_SUCCESS);
			CHECK(is_all(area, MIB, DATA));
		}
	}
	part(partner);
}

/* The last page goes, unseen: of the remote memory, and then of the requester's own. */
static void unmapped(void)
{
	start();
	for (unsigned round = 0; round < 2 * COUNT(loads); round++) {
		const struct load load = loads[round / 2];
		const bool is_local = round % 2;

		/* Only in an on-demand region may a posted buffer be missing. */
		connect_afresh(is_local && partner.pid ? IBV_ACCESS_ON_DEMAND : 0);
		if (is_local == !!partner.pid)
			CHECK_OK(syscall(SYS_munmap, area + (load.size - 1) / PAGE * PAGE, PAGE));
		meet(partner);
		if (partner.pid)
			CHECK_EQ(perform(&e, load.opcode, entry(mr, 0, load.size), theirs),
				 is_local ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR);
		meet(partner);
		/* The hole may be someone else's by now. */
		area = NULL;
	}
	part(partner);
}

/* Whether the kernel lets each process at the other's memory. */
static bool is_permitted(void)
{
	char byte;
	pid_t pid = partner.pid ?: getppid();
	bool own = process_vm_readv(pid, &(struct iovec){ &byte, 1 }, 1,
				    &(struct iovec){ (void *)theirs.address, 1 }, 1, 0) == 1;
	bool other = own;

	trade(partner, &other, sizeof(other));
	return own && other;
}

/* Says whether a write completes without its target's help. */
static void target_stopped(void)
{
	start();
	connect_afresh(0);
	const bool permitted = is_permitted();

	if (partner.pid) {
		struct ibv_sge sge = entry(mr, 0, 60 * KIB);
		struct ibv_send_wr wr = request(WRITE, &sge, theirs);
		struct ibv_wc wc;
		int count = 0;

		memset(area, POISON, sge.length);
		stop_partner(partner);
		post(&e, &wr);
		for (int i = 0; i < 100 && !count; i++)
			count = ibv_poll_cq(e.cq, 1, &wc);
		CHECK_OK(kill(partner.pid, SIGCONT));
		CHECK_EQ((count ? wc : next_completion(e.cq)).status, IBV_WC_SUCCESS);
		SAY("permitted: %d\ncompleted: %d", permitted, count);
	}
	meet(partner);
	CHECK(is_all(area, 60 * KIB, POISON));
	part(partner);
}

static void port_held(void)
{
	start();
	connect_afresh(0);
	if (partner.pid) {
		pause_at("granted");
		CHECK_EQ(port_state(e.context, 1), IBV_PORT_DOWN);
		memset(area, POISON, 64);
		CHECK_EQ(perform(&e, WRITE, entry(mr, 0, 64), theirs), IBV_WC_RETRY_EXC_ERR);
	}
	meet(partner);
	CHECK(partner.pid || is_all(area, 64, DATA));
	part(partner);
}

CASES(CASE(every_byte), CASE(last_bytes), CASE(deregistered), CASE(qp_destroyed), CASE(qp_failed),
      CASE(peer_stopped), CASE(peer_killed), CASE(loan_deregistered), CASE(unmapped),
      CASE(target_stopped), CASE(port_held), CASE(streams), CASE(peer_stopped_qp_failed))
