/*
 * cm_driven ADDRESS: a listener and one connection, driven by lines.
 *   listen, dial, connect, accept, disconnect, destroy, unlisten    answer "0" or the error number
 *   event    answers the next event but TIMEWAIT_EXIT, and its status
 *   quiet    answers "0" if no such event waits
 */
// cc: -lrdmacm
#include "cm.h"

static struct rdma_event_channel *channel;
static struct rdma_cm_id *server, *id;

/* Says whether it was one to report. */
static bool report(void)
{
	struct rdma_cm_event *event;

	CHECK_OK(rdma_get_cm_event(channel, &event));
	const bool counts = event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		id = given_qp(event->id);
	if (counts)
		SAY("%s %d", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status);
	rdma_ack_cm_event(event);
	return counts;
}

static int act(const char *line, const char *ip)
{
	if (!strcmp(line, "listen")) {
		server = new_id(channel, RDMA_PS_TCP);
		return rdma_bind_addr(server, address(ip, PORT)) || rdma_listen(server, 0);
	}
	if (!strcmp(line, "connect"))
		return rdma_connect(id, NULL);
	if (!strcmp(line, "accept"))
		return rdma_accept(id, NULL);
	if (!strcmp(line, "disconnect"))
		return rdma_disconnect(id);
	if (!strcmp(line, "dial"))
		id = given_qp(resolve(new_id(channel, RDMA_PS_TCP), ip));
	else if (!strcmp(line, "destroy"))
		destroy(id);
	else if (!strcmp(line, "unlisten"))
		destroy(server);
	else
		FAIL("no order %s", line);
	return 0;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	channel = new_channel();
	for (const char *line; (line = next_line());) {
		bool told = false;

		if (!strcmp(line, "event")) {
			while (!report())
				;
		} else if (!strcmp(line, "quiet")) {
			while (!told && has_event(channel, 0))
				told = report();
			if (!told)
				SAY("0");
		} else {
			SAY("%d", act(line, argv[1]) ? errno : 0);
		}
	}
}
