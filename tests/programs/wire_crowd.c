/*
 * wire_crowd hub|crowd COUNT: one process with so many QPs, or so many processes with one each.
 * The test connects them pair by pair. On its next line, each of the crowd sends the hub a
 * message of its own and gets an answer of its own.
 */
#include "operations.h"

enum { MOST = 256, SIZE = 600 };

static void expect_pair(struct endpoint *e, int seed)
{
	for (int i = 0; i < 2; i++)
		CHECK_EQ(next_completion(e->cq).status, IBV_WC_SUCCESS);
	CHECK(is_filled(e->buffer, SIZE, seed));
}

static struct endpoint join(struct ibv_context *context, int seed)
{
	struct endpoint e = create_endpoint(context, 2 * SIZE, NULL);

	/* 2 s: among so many processes, the hub may wait long for a CPU. */
	e.ack_timeout = 19;
	fill(e.buffer + SIZE, SIZE, seed);
	post_recv(&e, 0, 0, SIZE);
	connect_through_test(&e);
	return e;
}

static void hub(int count)
{
	struct ibv_context *context = open_device(NULL);
	struct endpoint ends[MOST];

	for (int i = 0; i < count; i++)
		ends[i] = join(context, MOST + i);
	pause_at("connected");
	for (int i = 0; i < count; i++)
		post_send(&ends[i], 0, SIZE, SIZE);
	for (int i = 0; i < count; i++)
		expect_pair(&ends[i], i);
	pause_at("exchanged");
}

/* Members block between their steps: so many cannot all poll. */
static void member(struct partner parent, int index)
{
	struct endpoint e = join(open_device(NULL), index);

	meet(parent);
	meet(parent);
	post_send(&e, 0, SIZE, SIZE);
	meet(parent);
	expect_pair(&e, MOST + index);
	meet(parent);
	part(parent);
}

static void crowd(int count)
{
	struct partner members[MOST];

	for (int i = 0; i < count; i++) {
		members[i] = fork_partner();
		if (!members[i].pid)
			member(members[i], i);
		meet(members[i]);
	}
	pause_at("connected");
	for (int step = 0; step < 3; step++)
		for (int i = 0; i < count; i++)
			meet(members[i]);
	pause_at("exchanged");
	for (int i = 0; i < count; i++)
		part(members[i]);
}

int main(int argc, char **argv)
{
	CHECK(argc == 3 && atoi(argv[2]) <= MOST);
	(strcmp(argv[1], "hub") ? crowd : hub)(atoi(argv[2]));
}
