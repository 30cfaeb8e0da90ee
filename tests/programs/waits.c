/* Threads that are cancelled or interrupted while they wait for an event. */
// cc: -lrdmacm
#include <sys/time.h>

#include "cm.h"
#include "operations.h"

static struct ibv_comp_channel *completions;
static struct rdma_event_channel *connections;
static struct endpoint a, b;

static int wait_async(void)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(b.context, &event))
		return -1;
	CHECK_EQ(event.event_type, IBV_EVENT_SQ_DRAINED);
	ibv_ack_async_event(&event);
	return 0;
}

static void cause_async(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };

	CHECK_OK(ibv_modify_qp(b.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(b.qp, &attr, IBV_QP_STATE));
}

static int wait_completion(void)
{
	struct ibv_cq *cq;

	if (ibv_get_cq_event(completions, &cq, &(void *){ NULL }))
		return -1;
	ibv_ack_cq_events(cq, 1);
	received(&b, 8);
	return 0;
}

static void cause_completion(void)
{
	CHECK_OK(ibv_req_notify_cq(b.cq, 0));
	post_recv(&b, 0, 0, 8);
	post_send(&a, 1, 0, 8);
	CHECK_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
}

static int wait_connection(void)
{
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(connections, &event))
		return -1;
	struct rdma_cm_id *id = event->id;
	CHECK_EQ(event->event, RDMA_CM_EVENT_ADDR_RESOLVED);
	rdma_ack_cm_event(event);
	return rdma_destroy_id(id);
}

static void cause_connection(void)
{
	struct rdma_cm_id *id = new_id(connections, RDMA_PS_TCP);

	CHECK_OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), TIMEOUT_MS));
}

static const struct kind {
	int (*wait)(void);
	void (*cause)(void);
} kinds[] = {
	{ wait_async, cause_async },
	{ wait_completion, cause_completion },
	{ wait_connection, cause_connection },
};

static volatile pid_t waiter;
static volatile sig_atomic_t signals;

static void *wait_once(void *kind)
{
	waiter = gettid();
	return (void *)(intptr_t)(((struct kind *)kind)->wait() ? errno : 0);
}

static void await_sleep(void)
{
	while (!waiter || !is_asleep(waiter))
		usleep(100);
}

static pthread_t start_waiting(const struct kind *kind)
{
	pthread_t thread;

	waiter = 0;
	CHECK_OK(pthread_create(&thread, NULL, wait_once, (void *)kind));
	await_sleep();
	return thread;
}

static intptr_t outcome(pthread_t thread)
{
	void *result;

	CHECK_OK(pthread_join(thread, &result));
	return (intptr_t)result;
}

static void set_up(void)
{
	struct ibv_context *context = open_device(NULL);

	CHECK(completions = ibv_create_comp_channel(context));
	a = create_endpoint(context, 8, NULL);
	b = create_endpoint(context, 8, completions);
	connect_pair(&a, &b);
	connections = new_channel();
}

/* This would hang on a lock that was left held, or an event that was left unacknowledged. */
static void take_down(void)
{
	struct ibv_context *context = a.context;

	rdma_destroy_event_channel(connections);
	destroy_endpoint(&a);
	destroy_endpoint(&b);
	CHECK_OK(ibv_destroy_comp_channel(completions));
	CHECK_OK(ibv_close_device(context));
}

static void cancelled(void)
{
	set_up();
	for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
		pthread_t thread = start_waiting(kind);

		CHECK_OK(pthread_cancel(thread));
		CHECK_EQ(outcome(thread), (intptr_t)PTHREAD_CANCELED);
		kind->cause();
		CHECK_OK(kind->wait());
	}
	take_down();
}

static void count_signal(int signal)
{
	signals += !!signal;
}

static void handle(int signal, int flags)
{
	CHECK_OK(sigaction(signal, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = flags }, NULL));
}

static void interrupted(void)
{
	set_up();
	handle(SIGUSR1, 0);
	handle(SIGUSR2, SA_RESTART);
	for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
		pthread_t thread = start_waiting(kind);

		CHECK_OK(pthread_kill(thread, SIGUSR1));
		CHECK_EQ(outcome(thread), EINTR);

		thread = start_waiting(kind);
		signals = 0;
		CHECK_OK(pthread_kill(thread, SIGUSR2));
		while (!signals)
			usleep(100);
		kind->cause();
		CHECK_EQ(outcome(thread), 0);
	}
	take_down();
}

/* No other call shows EINTR, however many signals come. */
static void hail(void)
{
	handle(SIGALRM, 0);
	CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 100 }, { 0, 100 } }, NULL));
	for (int round = 0; round < 10 || signals < 100; round++) {
		set_up();
		for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++)
			for (kind->cause(); kind->wait();)
				CHECK_EQ(errno, EINTR);
		take_down();
	}
}

CASES(CASE(cancelled), CASE(interrupted), CASE(hail))
