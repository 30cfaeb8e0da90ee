/*
 * One end of an RC connection, driven by lines on standard input:
 *   send COUNT SIZE    sends that many messages, one after another
 *   recv COUNT SIZE    receives them, and checks every byte
 * Each answers "status" and the name of the first status that is not success, if any.
 * On InfiniBand, the arguments may be a partition and the code of the ACK timeout.
 */
#include "verbs.h"

enum { LARGEST = 4 << 20, GUARD = 0xa5 };

/* Differs by message, and does not repeat with any packet or page size. */
static uint8_t pattern(uint32_t message, uint32_t offset)
{
	return (offset + message * 7919) * 2654435761u >> 24;
}

static enum ibv_wc_status send_one(struct endpoint *e, uint32_t message, uint32_t size)
{
	for (uint32_t i = 0; i < size; i++)
		e->buffer[i] = pattern(message, i);
	post_send(e, message, 0, size);

	struct ibv_wc wc = next_completion(e->cq);
	CHECK_EQ(wc.wr_id, message);
	CHECK_EQ(wc.qp_num, e->qp->qp_num);
	if (wc.status == IBV_WC_SUCCESS)
		CHECK_EQ(wc.opcode, IBV_WC_SEND);
	return wc.status;
}

static enum ibv_wc_status receive_one(struct endpoint *e, uint32_t message, uint32_t size)
{
	e->buffer[size] = GUARD;
	post_recv(e, message, 0, size + 1);

	struct ibv_wc wc = next_completion(e->cq);
	CHECK_EQ(wc.wr_id, message);
	if (wc.status != IBV_WC_SUCCESS)
		return wc.status;
	CHECK_EQ(wc.opcode, IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, size);
	for (uint32_t i = 0; i < size; i++)
		if (e->buffer[i] != pattern(message, i))
			FAIL("byte %u of message %u is wrong", i, message);
	CHECK_EQ(e->buffer[size], GUARD);
	return wc.status;
}

static void use_partition(struct endpoint *e, uint16_t partition)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT };

	for (__be16 pkey;; attr.pkey_index++) {
		CHECK_OK(ibv_query_pkey(e->context, 1, attr.pkey_index, &pkey));
		if ((be16toh(pkey) & 0x7fff) == partition)
			break;
	}
	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX));
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_device(NULL);
	struct endpoint e = create_endpoint(context, LARGEST + 1, NULL);
	uint32_t sent = 0, received = 0;

	if (argc == 3) {
		use_partition(&e, strtoul(argv[1], NULL, 0));
		e.ack_timeout = atoi(argv[2]);
	}
	connect_through_test(&e);
	SAY("connected");
	for (const char *line; (line = next_line());) {
		enum ibv_wc_status status = IBV_WC_SUCCESS;
		uint32_t count, size;
		char verb[5];

		CHECK(sscanf(line, "%4s %u %u", verb, &count, &size) == 3 && size <= LARGEST);
		while (count-- && status == IBV_WC_SUCCESS)
			status = strcmp(verb, "send") ? receive_one(&e, received++, size) :
							send_one(&e, sent++, size);
		SAY("status %s", ibv_wc_status_str(status));
	}
	destroy_endpoint(&e);
	CHECK_OK(ibv_close_device(context));
}
