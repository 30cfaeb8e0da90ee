/*
 * Opens a context for each line "open" while port 1 flaps. At the next other line, by when the
 * device is deleted, it checks each against a witness context that was open all along.
 */
#include <fcntl.h>
#include <stdbool.h>

#include "verbs.h"

enum { MOST = 128 };

struct listener {
	struct ibv_context *context;
	enum ibv_event_type last;
	int events;
	bool fatal;
};

static struct listener open_listener(void)
{
	struct listener listener = { .context = open_device(NULL) };

	CHECK_OK(fcntl(listener.context->async_fd, F_SETFL, O_NONBLOCK));
	return listener;
}

/* Reads the events that wait, which must alternate. Returns how many there have been in all. */
static int catch_up(struct listener *listener)
{
	struct ibv_async_event event;

	while (!ibv_get_async_event(listener->context, &event)) {
		enum ibv_event_type type = event.event_type;

		ibv_ack_async_event(&event);
		if ((listener->fatal = type == IBV_EVENT_DEVICE_FATAL))
			break;
		CHECK(type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE);
		CHECK(!listener->events || type != listener->last);
		listener->last = type;
		listener->events++;
	}
	return listener->events;
}

int main(void)
{
	/* The numbers are the witness's counts of events before the open, and after the query. */
	struct { struct listener listener; int before, after; bool active; } late[MOST];
	struct listener witness = open_listener();
	int count = 0;

	CHECK_EQ(port_state(witness.context, 1), IBV_PORT_ACTIVE);
	SAY("ready");
	for (const char *line; (line = next_line()) && !strcmp(line, "open"); count++) {
		CHECK(count < MOST);
		late[count].before = catch_up(&witness);
		late[count].listener = open_listener();
		late[count].active = port_state(late[count].listener.context, 1) == IBV_PORT_ACTIVE;
		late[count].after = catch_up(&witness);
		SAY("opened");
	}

	int total = catch_up(&witness);

	CHECK(witness.fatal);
	for (int i = 0; i < count; i++) {
		int skipped = total - catch_up(&late[i].listener);

		CHECK(late[i].listener.fatal);
		/* Nothing from before the open began, and everything since it ended. */
		CHECK(late[i].before <= skipped && skipped <= late[i].after);
		CHECK(skipped == total || late[i].listener.last == witness.last);
		/* If the port has changed since the open, an event says so. */
		if (late[i].active != (skipped % 2 == 0))
			CHECK(skipped < total);
		CHECK_OK(ibv_close_device(late[i].listener.context));
	}
	SAY("events: %d", total);
}
