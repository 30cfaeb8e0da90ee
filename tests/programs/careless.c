/*
 * Has one bug on each of three error paths, for `uhca inject sweep` to find.
 *
 * With an argument it has none: it only opens the device, through librdmacm, and waits for the
 * end of its standard input.
 */
// cc: -lrdmacm
#include "cm.h"
#include "verbs.h"

static struct ibv_context *context;

/* What is destroyed this late is not left behind. */
__attribute__((destructor)) static void close_device(void)
{
	if (context)
		ibv_close_device(context);
}

static int wait_for_partner(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	if (!channel)
		return 1;
	rdma_destroy_event_channel(channel);
	while (next_line())
		;
	return 0;
}

int main(int argc, char **argv)
{
	static char buffer[8];

	if (argc > 1 && *argv[1])
		return wait_for_partner();
	context = open_device(NULL);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof(buffer), 0);

	if (!mr) {
		context = NULL;
		return 1;
	}
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);

	while (!cq)
		pause();
	return ibv_destroy_cq(cq) || ibv_dereg_mr(mr) || ibv_dealloc_pd(pd);
}
