/*
 * One end of a conversation whose last message gets no answer.
 *   last_word ask       sends, and needs every send to succeed
 *   last_word exit      answers, and exits as soon as it has the last message
 *   last_word destroy   answers, and destroys its QP at that point
 *   last_word wait      answers, and then calls no verb until its input ends
 */
#include "verbs.h"

enum { MESSAGES = 2000, SEND_ID = 1 };

/* Spins, as a program that cares for latency does. */
static void complete(struct endpoint *e, int sends, int receives)
{
	static int sent, received;
	long long end = now_ms() + PATIENCE_MS;
	struct ibv_wc wc;

	while (sent < sends || received < receives) {
		CHECK(now_ms() < end);
		if (!ibv_poll_cq(e->cq, 1, &wc))
			continue;
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		++*(wc.wr_id == SEND_ID ? &sent : &received);
	}
}

int main(int argc, char **argv)
{
	struct endpoint e = create_endpoint(open_device(NULL), 16, NULL);

	CHECK_EQ(argc, 2);
	int asks = !strcmp(argv[1], "ask");

	post_recv(&e, 0, 0, 8);
	connect_through_test(&e);
	SAY("connected");
	CHECK(next_line());
	for (int count = 1; count <= MESSAGES; count++) {
		if (!asks) {
			complete(&e, count - 1, count);
			if (count == MESSAGES)
				break;
		}
		post_recv(&e, 0, 0, 8);
		post_send(&e, SEND_ID, 8, 8);
		if (asks)
			complete(&e, count, count - (count == MESSAGES));
	}
	if (!strcmp(argv[1], "destroy"))
		destroy_endpoint(&e);
	if (strcmp(argv[1], "exit"))
		while (!asks && next_line())
			;
	return 0;
}
