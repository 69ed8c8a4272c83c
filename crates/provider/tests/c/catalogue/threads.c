/* The interfaces that hold a queue's lock from one call to another. */
#include "catalogue.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 3, EACH = 5000, IN_FLIGHT = 8 };

static struct ibv_cq_ex *cq;
static struct end end;
static atomic_int completed[THREADS];

static void make_extended_end(void)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 256, .wc_flags = IBV_WC_STANDARD_FLAGS };

	CHECK(cq = ibv_create_cq_ex(context, &attr));
	end.shape = RC;
	end.shape.cap.max_send_wr = THREADS * IN_FLIGHT;
	end.shape.send_ops = IBV_QP_EX_WITH_RDMA_WRITE;
	CHECK(end.qp = try_qp(&end.shape, ibv_cq_ex_to_cq(cq), ibv_cq_ex_to_cq(cq)));
	end.builder = ibv_qp_to_qp_ex(end.qp);
	connect_end(&end, end.qp->qp_num);
}

static void write_one(uint64_t id)
{
	ibv_wr_start(end.builder);
	end.builder->wr_id = id;
	end.builder->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(end.builder, mr->rkey, (uintptr_t)target);
	ibv_wr_set_sge(end.builder, mr->lkey, (uintptr_t)source, 8);
	OK(ibv_wr_complete(end.builder));
}

/* A wr_id has its thread in the high half, and counts that thread's requests in the low. */
static void *write_and_poll(void *argument)
{
	const uintptr_t thread = (uintptr_t)argument;
	struct ibv_poll_cq_attr attr = {};

	for (int posted = 0; completed[thread] < EACH;) {
		if (posted < EACH && posted - completed[thread] < IN_FLIGHT)
			write_one(thread << 32 | posted++);
		if (ibv_start_poll(cq, &attr) == ENOENT)
			continue;
		EQUAL(cq->status, IBV_WC_SUCCESS);
		EQUAL((uint32_t)cq->wr_id, completed[cq->wr_id >> 32]++);
		ibv_end_poll(cq);
	}
	return NULL;
}

CASE(threads_share_a_builder_and_an_extended_cq)
{
	pthread_t threads[THREADS];

	make_extended_end();
	for (uintptr_t i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, write_and_poll, (void *)i));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	CHECK(is_empty(ibv_cq_ex_to_cq(cq)));
}

CASE(a_qp_can_be_destroyed_between_start_poll_and_end_poll)
{
	struct ibv_poll_cq_attr attr = {};

	make_extended_end();
	write_one(1);
	write_one(2);
	while (ibv_start_poll(cq, &attr) == ENOENT)
		;
	OK(ibv_destroy_qp(end.qp));
	EQUAL(cq->wr_id, 1);
	EQUAL(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
	OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}
