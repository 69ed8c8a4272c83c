/* Objects that the program spoils, leaves behind, or has no memory for. */
#include "catalogue.h"

#define REFUSED_WITH_OTHER_HANDLE(object, call) \
	do { \
		(object)->handle ^= 0x4000; \
		EQUAL(call, ENOENT); \
		(object)->handle ^= 0x4000; \
	} while (0)
#define ERRNO_OF(constructor) ((constructor) ? 0 : errno)

CASE(an_object_whose_handle_is_not_its_own_is_refused)
{
	struct pair pair = make_pair(UD);
	struct ibv_srq *srq = make_srq(4);
	struct ibv_pd *spare = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	struct ibv_srq_attr limit = { .srq_limit = 1 };
	struct shape shape = RC;

	REFUSED_WITH_OTHER_HANDLE(spare, ibv_dealloc_pd(spare));
	REFUSED_WITH_OTHER_HANDLE(pd, ERRNO_OF(ibv_reg_mr(pd, source, 1, 0)));
	REFUSED_WITH_OTHER_HANDLE(pd, ERRNO_OF(try_qp(&shape, cq, cq)));
	REFUSED_WITH_OTHER_HANDLE(cq, ERRNO_OF(try_qp(&shape, cq, cq)));
	REFUSED_WITH_OTHER_HANDLE(cq, ibv_resize_cq(cq, 100));
	REFUSED_WITH_OTHER_HANDLE(cq, ibv_destroy_cq(cq));
	REFUSED_WITH_OTHER_HANDLE(mr, ibv_dereg_mr(mr));
	REFUSED_WITH_OTHER_HANDLE(pair.a.ah, ibv_destroy_ah(pair.a.ah));
	REFUSED_WITH_OTHER_HANDLE(srq, ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT));
	REFUSED_WITH_OTHER_HANDLE(srq, ibv_destroy_srq(srq));
	REFUSED_WITH_OTHER_HANDLE(pair.a.qp, ibv_modify_qp(pair.a.qp, &attr, IBV_QP_STATE));
	REFUSED_WITH_OTHER_HANDLE(pair.a.qp, ibv_destroy_qp(pair.a.qp));
	round_trip(&pair, 10, 0);
	OK(ibv_destroy_srq(srq) || ibv_destroy_cq(cq) || ibv_dealloc_pd(spare));
}

static int rings_lent;
static long objects_at_last_free;

static void *lend(struct ibv_pd *domain, void *unused, size_t size, size_t alignment, uint64_t type)
{
	(void)domain, (void)unused, (void)type;
	rings_lent++;
	return aligned_alloc(alignment, size);
}

static void take_back(struct ibv_pd *domain, void *unused, void *ring, uint64_t type)
{
	(void)unused, (void)type;
	CHECK(domain->context == context);
	/* The kernel has destroyed the ring's QP by now. */
	CHECK(control("objects", 0) < objects_at_last_free);
	objects_at_last_free = control("objects", 0);
	rings_lent--;
	free(ring);
}

CASE(closing_a_context_stops_its_queues_before_it_frees_their_rings)
{
	struct ibv_parent_domain_init_attr attr = {
		.pd = pd, .alloc = lend, .free = take_back,
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
	};

	CHECK(pd = ibv_alloc_parent_domain(context, &attr));
	for (int i = 0; i < 20; i++)
		make_end(RC);
	EQUAL(rings_lent, 20);
	objects_at_last_free = control("objects", 0);
	OK(ibv_close_device(context));
	EQUAL(rings_lent, 0);
}
