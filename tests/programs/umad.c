/*
 * The umad and issm files, through the stock libibumad alone. The port talks to itself.
 *   calls         registration, refusals, timeouts, long messages, a full socket, cancellation
 *   old           the header of 56 bytes, on a file that blocks
 *   issm [wait]   holds the issm file until standard input ends
 *   restart       goes on, a line of input at a time, while daemons end and start
 *   orphan        waits until the fabric is unloaded
 */
// cc: -libumad
#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { CLASS = 0x33, OUI = 0x001405, HEADERS = 40, LONG = (3 << 20) + 5, FOREVER = 600000 };

static int fd, lid;
static struct ib_user_mad *umad;
static struct umad_vendor_packet *mad;

static int enrol(int on, int takes_gets, int rmpp)
{
	long methods[2] = { takes_gets << UMAD_METHOD_GET };

	return umad_register_oui(on, CLASS, rmpp, (uint8_t[]){ 0x00, 0x14, 0x05 }, methods);
}

static void prepare(int method, uint32_t tid)
{
	memset(umad, 0, umad_size() + 256);
	umad_set_addr(umad, lid, 1, 0, UMAD_QKEY);
	mad = umad_get_mad(umad);
	mad->mad_hdr = (struct umad_hdr){ .base_version = 1, .mgmt_class = CLASS, .class_version = 1,
					  .method = method, .tid = htobe64(tid) };
	memcpy(mad->oui, (uint8_t[]){ 0x00, 0x14, 0x05 }, 3);
}

static int ask(int agent, uint32_t tid, int timeout, int retries)
{
	prepare(UMAD_METHOD_GET, tid);
	return umad_send(fd, agent, umad, 256, timeout, retries);
}

/* Takes a message for `agent`, and gives its length. */
static int take(int agent, uint32_t tid, int room)
{
	CHECK_EQ(umad_recv(fd, umad, &room, -1), agent);
	CHECK_EQ((uint32_t)be64toh(mad->mad_hdr.tid), tid);
	return room;
}

/* Answers the request just taken with `len` bytes, by RMPP. */
static void answer(int agent, int len)
{
	mad->mad_hdr.method = UMAD_METHOD_GET_RESP;
	mad->rmpp_hdr.rmpp_rtime_flags = UMAD_RMPP_FLAG_ACTIVE;
	for (int i = HEADERS; i < len; i++)
		((uint8_t *)mad)[i] = i % 251;
	CHECK_OK(umad_send(fd, agent, umad, len, 0, 0));
	memset(mad, 0, len);
}

static void refusals(int client)
{
	int room = 256;

	CHECK(enrol(fd, 1, 1) < 0 && errno == EINVAL);
	CHECK(umad_unregister(fd, 31) < 0 && errno == EINVAL);
	CHECK(ask(31, 1, 0, 0) < 0 && errno == EINVAL);
	CHECK(umad_send(fd, client, umad, 35, 0, 0) < 0 && errno == EINVAL);
	CHECK(umad_send(fd, client, umad, 257, 0, 0) < 0 && errno == EINVAL);
	CHECK_EQ(umad_recv(fd, umad, &room, 0), -EAGAIN);
}

static void timeouts(int client, int server)
{
	int room = 100;

	CHECK_OK(ask(client, 2, 1, 1));
	CHECK_EQ(umad_recv(fd, umad, &room, -1), -EINVAL);
	CHECK(take(server, 2, 256) == 256 && take(server, 2, 256) == 256);
	CHECK_OK(umad_poll(fd, -1));
	/* It has timed out, though that is not read yet, so the id is free. */
	CHECK_OK(ask(client, 2, FOREVER, 0));
	CHECK(ask(client, 2, FOREVER, 0) < 0 && errno == EINVAL);
	CHECK(take(client, 2, 100) == 24 && umad_status(umad) == ETIMEDOUT);
	take(server, 2, 256);
	answer(server, 50);
	CHECK(take(client, 2, 256) == 50 && umad_status(umad) == 0);
}

/* The length is also the id: as in Linux, that of a finished transfer is taken for ten seconds. */
static void long_message(int client, int server, int len)
{
	CHECK_OK(ask(client, len, FOREVER, 0));
	take(server, len, 256);
	answer(server, len);
	for (int tries = 0; tries < 2; tries++) {
		int room = tries ? len - 1 : 256;

		CHECK_EQ(umad_recv(fd, umad, &room, -1), -ENOSPC);
		CHECK(room == len && mad->data[215] == 255 % 251);
	}
	CHECK_EQ(take(client, len, len), len);
	for (int i = HEADERS; i < len; i++)
		CHECK_EQ(((uint8_t *)mad)[i], i % 251);
	CHECK_EQ(umad_poll(fd, 0), -ETIMEDOUT);
}

static void user_rmpp(int server)
{
	struct umad_reg_attr attr = { .mgmt_class = CLASS, .mgmt_class_version = 1, .flags = 6,
				      .oui = OUI, .rmpp_version = 1 };
	uint32_t agent;

	CHECK(umad_register2(fd, &attr, &agent) == EINVAL);
	attr.flags = UMAD_USER_RMPP;
	CHECK_OK(umad_register2(fd, &attr, &agent));
	CHECK_OK(ask(agent, 4, FOREVER, 0));
	take(server, 4, 256);
	answer(server, 1000);
	CHECK_EQ(take(agent, 4, 256), 256);
	CHECK_EQ(be32toh(mad->rmpp_hdr.paylen_newwin), 1000 - HEADERS + 5 * 4);
}

static void *wait_for_ever(void *unused)
{
	int room = 256;

	umad_recv(fd, umad, &room, -1);
	return unused;
}

static void calls(void)
{
	int client = enrol(fd, 0, 1), server = enrol(fd, 1, 1), status;
	pthread_t thread;
	void *result;

	CHECK(client == 0 && server == 1);
	refusals(client);
	timeouts(client, server);
	long_message(client, server, 257);
	long_message(client, server, LONG);
	/* More than the sockets hold, and through a duplicate in a child. */
	if (!fork()) {
		fd = dup(fd);
		for (int tid = 0; tid < 2000; tid++)
			CHECK_OK(ask(client, tid, 0, 0));
		_exit(0);
	}
	CHECK(wait(&status) > 0 && status == 0);
	for (int tid = 0; tid < 2000; tid++)
		take(server, tid, 256);
	CHECK_OK(pthread_create(&thread, NULL, wait_for_ever, NULL));
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	user_rmpp(server);
	/* The method is free at once, and a file closed behind libibumad's back confuses nothing. */
	close(fd);
	fd = umad_open_port(NULL, 0);
	CHECK_EQ(enrol(fd, 1, 1), 0);
}

/* libibumad asks for the longer header only in umad_open_port. */
static void old_header(void)
{
	int room = 256;

	fd = open("/dev/infiniband/umad0", O_RDWR);
	CHECK(umad_size() == 56 && enrol(fd, 1, 0) == 0);
	CHECK_OK(ask(0, 5, 0, 0));
	CHECK_EQ(umad_recv(fd, umad, &room, 0), 0);
	CHECK(room == 256 && umad->length == 56 + 256 && be16toh(umad->addr.lid) == lid);
	CHECK(mad->mad_hdr.mgmt_class == CLASS && be64toh(mad->mad_hdr.tid) >> 32 != 0);
}

static void issm(int waits)
{
	char path[256];

	CHECK_OK(umad_get_issm_path(NULL, 0, path, sizeof(path)));
	SAY("opening");
	if (open(path, waits ? O_RDWR : O_RDWR | O_NONBLOCK) < 0)
		SAY("%s", errno == EAGAIN ? "busy" : strerror(errno));
	else
		SAY("holding");
	next_line();
}

static void orphan(void)
{
	int room = 256;

	CHECK_EQ(enrol(fd, 1, 1), 0);
	SAY("waiting");
	CHECK_EQ(umad_recv(fd, umad, &room, -1), -EIO);
	CHECK(ask(0, 1, 0, 0) < 0 && errno == EIO);
}

static void await(const char *word)
{
	SAY("%s", word);
	CHECK(next_line());
}

static void expect_timeout(int agent, uint32_t tid)
{
	take(agent, tid, 256);
	CHECK_EQ(umad_status(umad), ETIMEDOUT);
}

static void restart(void)
{
	int gap = enrol(fd, 0, 1), server = enrol(fd, 1, 1), client = enrol(fd, 0, 1), room = 256;

	CHECK_OK(umad_unregister(fd, gap));
	CHECK_OK(ask(client, 1, 1000, 0));
	take(server, 1, 256);
	CHECK_OK(ask(client, 2, FOREVER, 0));
	take(server, 2, 256);
	await("asked");

	/* There is no daemon. More is written than a socket holds. */
	expect_timeout(client, 1);
	CHECK_EQ(umad_poll(fd, 10), -ETIMEDOUT);
	CHECK(ask(client, 2, FOREVER, 0) < 0 && errno == EINVAL);
	for (int i = 0; i < 400; i++)
		CHECK_OK(ask(client, 9, 0, 0));
	CHECK_OK(ask(client, 3, 10, 1));
	expect_timeout(client, 3);
	CHECK_OK(ask(client, 4, 1000, 0));
	await("alone");

	expect_timeout(client, 4);
	CHECK_EQ(enrol(fd, 0, 1), gap);
	CHECK(enrol(fd, 1, 1) < 0 && errno == EINVAL);
	CHECK(ask(client, 2, FOREVER, 0) < 0 && errno == EINVAL);
	CHECK_OK(ask(client, 5, FOREVER, 0));
	take(server, 5, 256);
	answer(server, 100000);
	CHECK_EQ(take(client, 5, LONG), 100000);
	SAY("back");
	CHECK_EQ(umad_recv(fd, umad, &room, -1), -EIO);
}

int main(int argc, char **argv)
{
	umad_port_t port;

	CHECK(argc > 1 && (umad = malloc(sizeof(*umad) + LONG)));
	CHECK_OK(umad_get_port(NULL, 0, &port));
	lid = port.base_lid;
	if (!strcmp(argv[1], "old")) {
		old_header();
	} else if (!strcmp(argv[1], "issm")) {
		issm(argc > 2);
	} else {
		CHECK((fd = umad_open_port(NULL, 0)) >= 0);
		if (!strcmp(argv[1], "restart"))
			restart();
		else
			strcmp(argv[1], "orphan") ? calls() : orphan();
	}
	return 0;
}
