/*
 * many KIND COUNT: makes that many of something and ends. tests/benches/README.md has the method.
 * It makes one first, and waits at "ready" and at "made" for a line of input.
 */
// cc: -O2 -lrdmacm
#include <sys/resource.h>

#include "cm.h"
#include "verbs.h"

static struct endpoint base;
static struct rdma_event_channel *channel;

static struct ibv_qp *new_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = {
		.send_cq = base.cq,
		.recv_cq = base.cq,
		.cap = { 1, 1, 1, 1, 0 },
		.qp_type = type,
	};
	struct ibv_qp *qp = ibv_create_qp(base.pd, &init);

	CHECK(qp);
	return qp;
}

/* A child with a QP of its own, which lasts as long as this process. */
static void add_process(void)
{
	static int life[2];
	int ready[2];
	char byte = 0;

	if (!life[1])
		CHECK_OK(pipe(life));
	CHECK_OK(pipe(ready));
	pid_t child = fork();
	CHECK(child >= 0);
	if (!child) {
		close(life[1]);
		create_endpoint(open_device(NULL), 64, NULL);
		CHECK_EQ(write(ready[1], &byte, 1), 1);
		_exit(read(life[0], &byte, 1));
	}
	close(ready[1]);
	CHECK_EQ(read(ready[0], &byte, 1), 1);
	close(ready[0]);
}

static void add_connection(void)
{
	static struct rdma_cm_id *server;
	struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
	struct rdma_conn_param terms = { .qp_num = new_qp(IBV_QPT_RC)->qp_num };

	if (!server)
		server = listener(RDMA_PS_TCP, "127.0.0.1", 1);
	CHECK_OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), TIMEOUT_MS));
	EXPECT(channel, ADDR_RESOLVED);
	CHECK_OK(rdma_resolve_route(id, TIMEOUT_MS));
	EXPECT(channel, ROUTE_RESOLVED);
	CHECK_OK(rdma_connect(id, &terms));

	struct rdma_cm_event *request = TAKE(server->channel, CONNECT_REQUEST, 0);
	terms.qp_num = new_qp(IBV_QPT_RC)->qp_num;
	CHECK_OK(rdma_accept(request->id, &terms));
	rdma_ack_cm_event(request);
	EXPECT(channel, CONNECT_RESPONSE);
	CHECK_OK(rdma_establish(id));
	EXPECT(server->channel, ESTABLISHED);
}

static void add(const char *kind, int number)
{
	union ibv_gid group = { .raw = { 0xff, 0x0e, [14] = number >> 8, number } };

	if (!strcmp(kind, "contexts"))
		open_device(NULL);
	else if (!strcmp(kind, "processes"))
		add_process();
	else if (!strcmp(kind, "qps"))
		new_qp(IBV_QPT_RC);
	else if (!strcmp(kind, "ids"))
		CHECK_OK(rdma_bind_addr(new_id(channel, RDMA_PS_TCP), address("127.0.0.1", 0)));
	else if (!strcmp(kind, "connections"))
		add_connection();
	else if (!strcmp(kind, "groups"))
		CHECK_OK(ibv_attach_mcast(new_qp(IBV_QPT_UD), &group, 0));
	else
		FAIL("no kind %s", kind);
}

int main(int argc, char **argv)
{
	struct rlimit files;

	CHECK_EQ(argc, 3);
	CHECK_OK(getrlimit(RLIMIT_NOFILE, &files));
	files.rlim_cur = files.rlim_max;
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &files));
	base = create_endpoint(open_device(NULL), 64, NULL);
	channel = new_channel();
	add(argv[1], 0);
	pause_at("ready");
	for (int number = atoi(argv[2]); number > 0; number--)
		add(argv[1], number);
	pause_at("made");
}
