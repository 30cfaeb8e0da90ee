/*
 * ranks BOARD FIRST COUNT ALL QPS SIZE send|write|read|uc
 *
 * Forks the ranks FIRST to FIRST + COUNT - 1 of ALL, which meet in the file BOARD. Each has QPS QPs
 * to every other, posts a request of SIZE bytes on each at once, and spins until all is done. The
 * QPs have timeout 14 and 7 retries.
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "operations.h"

enum { MOST_RANKS = 256 };

static struct board {
	atomic_int arrived;
	struct {
		union ibv_gid gid;
		struct remote source;
	} ranks[MOST_RANKS];
	uint32_t qpns[];
} *board;

static int all, qps;
static uint32_t size;
static const char *how;

static void barrier(int number)
{
	board->arrived++;
	for (long long end = now_ms() + 2 * MAX_WAIT_MS; board->arrived < number * all; usleep(10000))
		CHECK(now_ms() < end);
}

static struct ibv_qp *create_qp(struct endpoint *e, bool is_uc)
{
	struct ibv_qp_init_attr init = {
		.send_cq = e->cq,
		.recv_cq = e->cq,
		.cap = { 1, 1, 1, 1, 0 },
		.qp_type = is_uc ? IBV_QPT_UC : IBV_QPT_RC,
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS };
	struct ibv_qp *qp = ibv_create_qp(e->pd, &init);

	CHECK(qp);
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	return qp;
}

static void connect_uc(struct endpoint *e, struct address peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qpn,
		.ah_attr = { .grh = { .dgid = peer.gid, .hop_limit = 1 }, .is_global = 1, .port_num = 1 },
	};

	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
						     IBV_QP_DEST_QPN | IBV_QP_RQ_PSN));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

/* Every rank has the same bytes in the first half of its buffer, and gets them in the second. */
static void be_rank(int rank)
{
	const bool is_uc = !strcmp(how, "uc"), is_send = is_uc || !strcmp(how, "send");
	const enum ibv_wr_opcode opcode =
		is_send ? IBV_WR_SEND : strcmp(how, "read") ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
	const int slots = all * qps, count = slots - qps;
	struct endpoint e = { .context = open_device(NULL), .buffer = map_private(2 * size) };
	struct ibv_qp **ends = calloc(slots, sizeof(*ends));
	struct ibv_wc wc;

	CHECK(e.pd = ibv_alloc_pd(e.context));
	CHECK(e.cq = ibv_create_cq(e.context, 2 * count, NULL, NULL, 0));
	e.mr = region(e.pd, e.buffer, 2 * size, ALL_ACCESS);
	fill(e.buffer, size, 1);
	CHECK_OK(ibv_query_gid(e.context, 1, 0, &board->ranks[rank].gid));
	board->ranks[rank].source = remote_at(e.mr, opcode == IBV_WR_RDMA_READ ? 0 : size);
	for (int i = 0; i < slots; i++)
		if (i / qps != rank)
			board->qpns[rank * slots + i] = (ends[i] = create_qp(&e, is_uc))->qp_num;
	barrier(1);
	for (int i = 0; i < slots; i++) {
		struct address peer = { board->ranks[i / qps].gid,
					board->qpns[i / qps * slots + rank * qps + i % qps], 0 };

		if (!(e.qp = ends[i]))
			continue;
		(is_uc ? connect_uc : connect_to)(&e, peer);
		post_recv(&e, 0, size, size);
	}
	barrier(2);
	for (int step = 0; step < count; step++) {
		int i = (rank * qps + qps + step) % slots;
		struct ibv_sge sge = entry(e.mr, opcode == IBV_WR_RDMA_READ ? size : 0, size);
		struct ibv_send_wr wr = request(opcode, &sge, board->ranks[i / qps].source);

		e.qp = ends[i];
		post(&e, &wr);
	}
	long long end = now_ms() + 2 * MAX_WAIT_MS;
	for (int left = is_send ? 2 * count : count; left; ) {
		CHECK(now_ms() < end);
		if (ibv_poll_cq(e.cq, 1, &wc)) {
			CHECK_EQ(wc.status, IBV_WC_SUCCESS);
			left--;
		}
	}
	barrier(3);
	CHECK(is_filled(e.buffer + size, size, 1));
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 8);
	int file = open(argv[1], O_RDWR | O_CREAT, 0600), first = atoi(argv[2]), count = atoi(argv[3]), status;

	all = atoi(argv[4]), qps = atoi(argv[5]), size = atoi(argv[6]), how = argv[7];
	size_t length = sizeof(*board) + sizeof(uint32_t) * all * all * qps;
	CHECK(file >= 0 && all <= MOST_RANKS);
	CHECK_OK(ftruncate(file, length));
	CHECK((board = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
	for (int rank = first; rank < first + count; rank++)
		if (!fork()) {
			CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
			be_rank(rank);
			exit(0);
		}
	while (wait(&status) > 0)
		CHECK_EQ(status, 0);
	return 0;
}
