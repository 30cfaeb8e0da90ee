/* Prints the answers to seeded random sequences of verbs. Usage: random_answers DEVICE ADDRESS */
#include "answers.h"

enum { SEEDS = 12, STEPS = 250, SLOTS = 3 };

static struct objects {
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct ibv_qp *qp;
} slots[SLOTS];
static uint8_t *buffer;

static unsigned below(unsigned bound)
{
	return random() % bound;
}

/* Makes the slot's object of a kind if it is missing and `possible`, or else tries to destroy it. */
#define TOGGLE(kind, possible, create, destroy)                        \
	if (own->kind) {                                               \
		const int status = destroy(own->kind);                 \
		own->kind = status ? own->kind : NULL;                 \
		ANSWER(status_name(status), "%s " #destroy, name);     \
	} else if (possible) {                                         \
		own->kind = create;                                    \
		ANSWER(own->kind ? "ok" : error_name(errno), "%s create " #kind, name); \
	}

/* Mostly the next state with the mask that it needs, since little else gets anywhere. */
static void modify(struct ibv_qp *qp, const char *name)
{
	const enum ibv_qp_state from = state_of(qp), to = below(3) ? (from + 1) % 4 : below(7);
	struct ibv_qp_attr attr = attributes(to, qp->qp_num);
	int mask = to == from + 1 ? needed(qp->qp_type, to) : IBV_QP_STATE;

	attr.cur_qp_state = from;
	if (!below(3))
		mask ^= 1 << below(21) & ~IBV_QP_ALT_PATH;
	const int status = ibv_modify_qp(qp, &attr, mask);
	SAY("%s modify type %d from %d to %d with %#x: %s, now %d", name, qp->qp_type, from, to, mask,
	    status_name(status), state_of(qp));
}

static void step(const char *name)
{
	const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };
	struct objects *own = slots + below(SLOTS), *other = slots + below(SLOTS), *third = slots + below(SLOTS);
	struct ibv_qp_init_attr init = plain_qp(types[below(3)], other->cq);
	const unsigned access = below(32), size = below(8) * 9;

	init.recv_cq = third->cq;
	init.srq = init.qp_type == IBV_QPT_UC ? NULL : third->srq;
	switch (below(16)) {
	case 0 ... 1:
		TOGGLE(pd, 1, ibv_alloc_pd(context), ibv_dealloc_pd);
		break;
	case 2:
		TOGGLE(channel, 1, ibv_create_comp_channel(context), ibv_destroy_comp_channel);
		break;
	case 3 ... 4:
		TOGGLE(cq, 1, ibv_create_cq(context, size, NULL, other->channel, 0), ibv_destroy_cq);
		break;
	case 5:
		TOGGLE(srq, other->pd, ibv_create_srq(other->pd, &(struct ibv_srq_init_attr){ .attr = { size, 1, 0 } }),
		       ibv_destroy_srq);
		break;
	case 6:
		TOGGLE(mr, other->pd, ibv_reg_mr(other->pd, buffer + access % 2, size, access), ibv_dereg_mr);
		break;
	case 7:
		TOGGLE(ah, other->pd, ibv_create_ah(other->pd, &to_self), ibv_destroy_ah);
		break;
	default:
		if (own->qp && below(10)) {
			modify(own->qp, name);
		} else {
			TOGGLE(qp, own->pd && other->cq && third->cq, ibv_create_qp(own->pd, &init), ibv_destroy_qp);
		}
	}
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	buffer = map_private(PAGE);
	for (int seed = 1; seed <= SEEDS; seed++) {
		char name[32];

		srandom(seed);
		open_at(argv[1], argv[2]);
		memset(slots, 0, sizeof(slots));
		for (int count = 0; count < STEPS; count++) {
			snprintf(name, sizeof(name), "seed %d step %d", seed, count);
			step(name);
		}
		CHECK_OK(ibv_close_device(context));
	}
}
