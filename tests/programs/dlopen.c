/*
 * Reaches libibverbs only through dlopen and dlvsym, as NCCL does, so that nothing which merely
 * interposes on its symbols is seen. It sends itself a message and waits for the CQ's event.
 * With the argument `unload` it then calls dlclose, with all its objects open.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "check.h"

static void *library;

static void *lookup(const char *name, const char *version)
{
	void *symbol;

	if (!library) {
		CHECK(!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
		CHECK(library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL));
	}
	if (!(symbol = dlvsym(library, name, version)))
		FAIL("%s", dlerror());
	return symbol;
}

#define VERB(name, version) ((__typeof__(&name))lookup(#name, "IBVERBS_" version))

/* The calls that are not inline in the header, for the helpers of verbs.h too. */
#undef ibv_query_port
#undef ibv_reg_mr
#define ibv_ack_cq_events VERB(ibv_ack_cq_events, "1.1")
#define ibv_alloc_pd VERB(ibv_alloc_pd, "1.1")
#define ibv_close_device VERB(ibv_close_device, "1.1")
#define ibv_create_comp_channel VERB(ibv_create_comp_channel, "1.0")
#define ibv_create_cq VERB(ibv_create_cq, "1.1")
#define ibv_create_qp VERB(ibv_create_qp, "1.1")
#define ibv_dealloc_pd VERB(ibv_dealloc_pd, "1.1")
#define ibv_dereg_mr VERB(ibv_dereg_mr, "1.1")
#define ibv_destroy_comp_channel VERB(ibv_destroy_comp_channel, "1.0")
#define ibv_destroy_cq VERB(ibv_destroy_cq, "1.1")
#define ibv_destroy_qp VERB(ibv_destroy_qp, "1.1")
#define ibv_free_device_list VERB(ibv_free_device_list, "1.1")
#define ibv_get_cq_event VERB(ibv_get_cq_event, "1.1")
#define ibv_get_device_list VERB(ibv_get_device_list, "1.1")
#define ibv_get_device_name VERB(ibv_get_device_name, "1.1")
#define ibv_modify_qp VERB(ibv_modify_qp, "1.1")
#define ibv_open_device VERB(ibv_open_device, "1.1")
#define ibv_query_gid VERB(ibv_query_gid, "1.1")
#define ibv_query_port(context, port, attr) \
	VERB(ibv_query_port, "1.1")(context, port, (void *)(attr))
#define ibv_reg_mr VERB(ibv_reg_mr, "1.1")

#include "verbs.h"

int main(int argc, char **argv)
{
	static const char text[] = "through dlvsym";
	struct ibv_context *context = open_device(NULL);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *notified;
	void *cq_context;

	CHECK(channel);
	struct endpoint from = create_endpoint(context, sizeof(text), NULL);
	struct endpoint to = create_endpoint(context, sizeof(text), channel);
	connect_pair(&from, &to);

	memcpy(from.buffer, text, sizeof(text));
	post_recv(&to, 1, 0, sizeof(text));
	CHECK_OK(ibv_req_notify_cq(to.cq, 0));
	post_send(&from, 2, 0, sizeof(text));
	CHECK_OK(ibv_get_cq_event(channel, &notified, &cq_context));
	CHECK(notified == to.cq);
	ibv_ack_cq_events(notified, 1);
	CHECK_COMPLETION(to.cq, 1, IBV_WC_SUCCESS);
	CHECK_COMPLETION(from.cq, 2, IBV_WC_SUCCESS);
	SAY("received: %s", to.buffer);

	if (argc > 1 && !strcmp(argv[1], "unload")) {
		/* With no receive request, the library's thread goes on trying. */
		post_send(&from, 3, 0, sizeof(text));
		CHECK_OK(dlclose(library));
		pause_at("unloaded");
		return 0;
	}
	destroy_endpoint(&from);
	destroy_endpoint(&to);
	CHECK_OK(ibv_destroy_comp_channel(channel));
	CHECK_OK(ibv_close_device(context));
}
