/*
 * kernel_device [OTHER]: uses siw0 of mock_kernel.c, while OTHER is open, through each call that
 * reaches the kernel without passing a provider. It prints what it finds.
 */
#include <dirent.h>
#include <unistd.h>

#include "verbs.h"

static int count_threads(void)
{
	struct dirent **entries;

	return scandir("/proc/self/task", &entries, NULL, NULL) - 2;
}

int main(int argc, char **argv)
{
	struct ibv_context *other = argc > 1 ? open_device(argv[1]) : NULL;
	struct ibv_context *context = open_device("siw0");
	struct ibv_comp_channel *channel;
	struct ibv_device_attr device;
	struct ibv_async_event event;
	char record[9] = "";

	SAY("index: %d", ibv_get_device_index(context->device));
	SAY("fork: %s", ibv_is_fork_initialized() == IBV_FORK_UNNEEDED ? "safe" : "unsafe");
	CHECK_OK(ibv_query_device(context, &device));
	SAY("firmware: %s", device.fw_ver);
	CHECK_OK(ibv_get_async_event(context, &event));
	SAY("event: %s", ibv_event_type_str(event.event_type));
	CHECK(channel = ibv_create_comp_channel(context));
	CHECK_EQ(read(channel->fd, record, 8), 8);
	SAY("channel: %s", record);
	CHECK_OK(ibv_destroy_comp_channel(channel));
	CHECK_OK(ibv_close_device(context));

	if (other)
		CHECK_EQ(port_state(other, 1), IBV_PORT_ACTIVE);
	else
		CHECK_EQ(count_threads(), 1);
}
