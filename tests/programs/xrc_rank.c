/*
 * xrc_rank FILE: one process of an XRC domain, as a rank of MPI is. It has an SRQ, prints how to
 * reach that, and then makes no call but for the commands on standard input:
 *
 *   receiver, sender   makes that QP, and prints its address
 *   address ...        connects the QP
 *   open QPN, close    opens a receive QP; destroys the QP
 *   target ...         adds another rank's SRQ to those that `rounds` is for
 *   forget             drops the latest target
 *   rounds COUNT       gives each target in turn a send, a write, an atomic and a read, so often
 *   check COUNT        finds so many rounds in the CQ and in memory, and nothing else
 *   send SRQN          sends an empty message
 *   last-write         writes to the latest target, which `end-on-write` has end the moment it sees that
 *   event, state       waits for the QP's next event; prints its state
 */
#include "xrc.h"

enum { MOST_ROUNDS = QUEUE_DEPTH / 2, MOST_TARGETS = 4, LONGEST = 70000 };

static struct memory {
	uint64_t counter, last_word;
	uint8_t written[LONGEST];
	uint8_t received[QUEUE_DEPTH][LONGEST];
	struct {
		uint64_t before;
		uint8_t source[LONGEST], fetched[LONGEST];
	} of_target[MOST_TARGETS];
} memory;

static struct target {
	uint32_t srqn, rkey, rounds;
	unsigned long memory;
} targets[MOST_TARGETS];

static int target_count;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_srq *srq;
static struct ibv_cq *receive_cq;

static uint32_t length_in(uint32_t round)
{
	static const uint32_t lengths[] = { 1, 5000, 1024, LONGEST, 64 };

	return lengths[round % 5];
}

static uint8_t byte_of(uint32_t srqn, uint32_t round, uint32_t index)
{
	return srqn + 7 * round + index + (index >> 8);
}

static void post_receive(uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)memory.received[id], LONGEST, mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK_OK(ibv_post_srq_recv(srq, &wr, &bad));
}

static void post_to(int index, enum ibv_wr_opcode opcode)
{
	struct target *to = &targets[index];
	struct ibv_sge sge = { (uintptr_t)memory.of_target[index].source, length_in(to->rounds), mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = opcode,
		.imm_data = to->rounds,
		.wr.rdma = { to->memory + offsetof(struct memory, written), to->rkey },
		.qp_type.xrc.remote_srqn = to->srqn,
	};

	if (opcode == IBV_WR_RDMA_READ) {
		struct ibv_qp_ex *extended = ibv_qp_to_qp_ex(qp);

		ibv_wr_start(extended);
		ibv_wr_rdma_read(extended, to->rkey, wr.wr.rdma.remote_addr);
		ibv_wr_set_xrc_srqn(extended, to->srqn);
		ibv_wr_set_sge(extended, mr->lkey, (uintptr_t)memory.of_target[index].fetched, sge.length);
		CHECK_OK(ibv_wr_complete(extended));
		return;
	}
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		sge = (struct ibv_sge){ (uintptr_t)&memory.of_target[index].before, 8, mr->lkey };
		wr.wr.atomic.remote_addr = to->memory;
		wr.wr.atomic.compare_add = 1;
		wr.wr.atomic.rkey = to->rkey;
	}
	CHECK_OK(ibv_post_send(qp, &wr, &bad));
}

static void play_round(void)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM,
						      IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ };

	for (int index = 0; index < target_count; index++)
		for (uint32_t at = 0; at < length_in(targets[index].rounds); at++)
			memory.of_target[index].source[at] = byte_of(targets[index].srqn, targets[index].rounds, at);
	for (int step = 0; step < 4 * target_count; step++)
		post_to(step % target_count, opcodes[step / target_count]);
	for (int step = 0; step < 4 * target_count; step++)
		CHECK_EQ(next_completion(qp->send_cq).status, IBV_WC_SUCCESS);
	for (int index = 0; index < target_count; index++) {
		uint32_t round = targets[index].rounds++;

		CHECK_EQ(memory.of_target[index].before, round);
		CHECK(!memcmp(memory.of_target[index].fetched, memory.of_target[index].source, length_in(round)));
	}
}

/* Gives the number of the QP that the rounds came through. */
static uint32_t check_rounds(int count)
{
	static uint32_t round;
	struct ibv_wc wc = {};

	for (; count--; round++) {
		wc = next_completion(receive_cq);
		CHECK(!wc.status && wc.opcode == IBV_WC_RECV && wc.wr_id == 2 * round % QUEUE_DEPTH);
		CHECK_EQ(wc.byte_len, length_in(round));
		for (uint32_t at = 0, srqn = srq_number(srq); at < wc.byte_len; at++)
			CHECK_EQ(memory.received[wc.wr_id][at], byte_of(srqn, round, at));
		post_receive(wc.wr_id);
		wc = next_completion(receive_cq);
		CHECK(!wc.status && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.imm_data == round);
		post_receive(wc.wr_id);
	}
	CHECK_EQ(memory.counter, round);
	CHECK_EQ(ibv_poll_cq(receive_cq, 1, &(struct ibv_wc){}), 0);
	return wc.qp_num;
}

static void say_address(void)
{
	struct address own = xrc_address(qp);

	SAY("address %llx %llx %x %u", own.gid.global.subnet_prefix, own.gid.global.interface_id, own.lid, own.qpn);
}

static void say_event(void)
{
	struct ibv_async_event event;

	CHECK_OK(ibv_get_async_event(qp->context, &event));
	CHECK(event.element.qp == qp);
	SAY("%s", ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
}

static enum ibv_wc_status write_last_word(struct target *to)
{
	struct ibv_sge sge = { (uintptr_t)&memory.last_word, 8, mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
				  .wr.rdma = { to->memory + offsetof(struct memory, last_word), to->rkey } };

	memory.last_word = 1;
	return outcome_of(qp, to->srqn, wr);
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *send_cq = ibv_create_cq(context, QUEUE_DEPTH, NULL, NULL, 0);
	struct ibv_xrcd *xrcd;
	const char *line;
	int fd;

	CHECK(argc == 2 && pd && send_cq && (fd = open(argv[1], O_RDONLY | O_CREAT, 0600)) >= 0);
	CHECK(xrcd = open_xrcd(context, fd, O_CREAT));
	close(fd);
	CHECK(mr = ibv_reg_mr(pd, &memory, sizeof(memory), XRC_ACCESS));
	CHECK(receive_cq = ibv_create_cq(context, QUEUE_DEPTH, NULL, NULL, 0));
	CHECK(srq = create_xrc_srq(xrcd, pd, receive_cq));
	for (int id = 0; id < QUEUE_DEPTH; id++)
		post_receive(id);
	SAY("target %u %x %lx", srq_number(srq), mr->rkey, (unsigned long)&memory);

	while ((line = next_line())) {
		enum ibv_wc_status status = IBV_WC_SUCCESS;
		struct target target = {};
		struct address peer;
		unsigned number;

		if (!strcmp(line, "receiver") || !strcmp(line, "sender")) {
			qp = to_init(*line == 'r' ? create_receive_qp(xrcd) : create_send_qp(pd, send_cq));
			say_address();
			continue;
		} else if (sscanf(line, "address %llx %llx %hx %u", &peer.gid.global.subnet_prefix,
				  &peer.gid.global.interface_id, &peer.lid, &peer.qpn) == 4) {
			connect_xrc(qp, peer);
		} else if (sscanf(line, "open %u", &number) == 1) {
			if (!(qp = open_receive_qp(xrcd, number))) {
				SAY("%s", strerror(errno));
				continue;
			}
		} else if (!strcmp(line, "close")) {
			CHECK_OK(ibv_destroy_qp(qp));
		} else if (sscanf(line, "target %u %x %lx", &target.srqn, &target.rkey, &target.memory) == 3) {
			CHECK(target_count < MOST_TARGETS);
			targets[target_count++] = target;
		} else if (!strcmp(line, "forget")) {
			CHECK(target_count--);
		} else if (sscanf(line, "rounds %u", &number) == 1) {
			CHECK(number <= MOST_ROUNDS);
			while (number--)
				play_round();
		} else if (sscanf(line, "check %u", &number) == 1) {
			SAY("through %u", check_rounds(number));
			continue;
		} else if (sscanf(line, "send %u", &number) == 1) {
			status = outcome_of(qp, number, (struct ibv_send_wr){ .opcode = IBV_WR_SEND });
		} else if (!strcmp(line, "last-write")) {
			status = write_last_word(&targets[target_count - 1]);
		} else if (!strcmp(line, "end-on-write")) {
			SAY("waiting");
			while (!__atomic_load_n(&memory.last_word, __ATOMIC_ACQUIRE))
				;
			_exit(0);
		} else if (!strcmp(line, "event")) {
			say_event();
			continue;
		} else if (!strcmp(line, "state")) {
			SAY("state %d", query(qp).qp_state);
			continue;
		} else {
			FAIL("no command %s", line);
		}
		SAY("status %s", ibv_wc_status_str(status));
	}
	return 0;
}
