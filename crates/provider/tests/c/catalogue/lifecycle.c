/* Reset, error and destruction. */
#include "catalogue.h"

#include <pthread.h>
#include <stdatomic.h>

static void reconnect(struct pair *pair)
{
	move_to(pair->a.qp, IBV_QPS_RESET);
	move_to(pair->b.qp, IBV_QPS_RESET);
	connect_end(&pair->a, pair->a.peer);
	connect_end(&pair->b, pair->b.peer);
}

static void check_resets(struct shape shape)
{
	struct pair pair = make_pair(shape);

	/* The strides leave the rings on odd laps and on even ones. */
	for (int round = 1; round <= 8; round++) {
		for (int i = 0; i < 67 * round; i++)
			round_trip(&pair, 8, 0);
		OK(post_receive(&pair.b, 1, target, 8));
		OK(post_receive(&pair.b, 2, target, 8));
		OK(post_send(&pair.a, 1, 8, IBV_SEND_SIGNALED));
		OK(post_send(&pair.a, 2, 8, IBV_SEND_SIGNALED));
		SUCCEEDS(pair.a.send_cq, 1);
		SUCCEEDS(pair.a.send_cq, 2);
		struct ibv_send_wr unpolled = request(&pair.a, IBV_WR_RDMA_WRITE, 3, NULL, 0);

		OK(post(&pair.a, &unpolled));
		reconnect(&pair);
		CHECK(is_empty(pair.a.send_cq) && is_empty(pair.b.recv_cq));
	}
	round_trip(&pair, 8, 0);
}

CASE(a_reset_leaves_no_old_completion)
{
	check_resets(RC);
}

CASE(a_reset_leaves_no_old_completion_of_an_srq)
{
	struct shape shape = RC;

	shape.srq = make_srq(4);
	check_resets(shape);
}

static atomic_bool stop;
/* Requests are named after their round. This is the last whose QP is gone. */
static atomic_ulong destroyed;

static void *poll_until_stopped(void *cq)
{
	struct ibv_wc wc;

	while (!stop) {
		uint64_t gone = destroyed;

		if (ibv_poll_cq(cq, 1, &wc))
			CHECK(wc.wr_id > gone && wc.status == IBV_WC_SUCCESS);
	}
	return NULL;
}

CASE(a_qp_destroyed_under_a_poller_yields_nothing_more)
{
	struct ibv_cq *cq = ibv_create_cq(context, 4096, NULL, NULL, 0);
	pthread_t poller;

	OK(pthread_create(&poller, NULL, poll_until_stopped, cq));
	for (uint64_t round = 1; round <= 100; round++) {
		struct end end = { .shape = RC };
		struct ibv_sge sge = span(source, 4096);

		CHECK(end.qp = try_qp(&end.shape, cq, cq));
		connect_end(&end, end.qp->qp_num);
		OK(post_receive(&end, round, target, 8));
		for (int i = 0; i < 16; i++) {
			struct ibv_send_wr wr = request(&end, IBV_WR_RDMA_WRITE, round, &sge, 1);

			OK(post(&end, &wr));
		}
		OK(ibv_destroy_qp(end.qp));
		destroyed = round;
	}
	stop = true;
	OK(pthread_join(poller, NULL));
}

enum { OUTSTANDING = 16 };

static void *expect_flushes(void *cq)
{
	for (int id = 0; id < OUTSTANDING; id++)
		EXPECT(cq, id, IBV_WC_WR_FLUSH_ERR);
	return NULL;
}

/* The peer has no receive posted, so the sends stay outstanding. */
static struct pair make_busy_pair(void)
{
	struct pair pair = make_pair(RC);

	for (int id = 0; id < OUTSTANDING; id++) {
		OK(post_receive(&pair.a, id, target, 8));
		OK(post_send(&pair.a, id, 8, IBV_SEND_SIGNALED));
	}
	return pair;
}

CASE(two_threads_drain_the_two_cqs_of_a_failed_qp)
{
	for (int round = 0; round < 30; round++) {
		struct pair pair = make_busy_pair();
		pthread_t other;

		OK(pthread_create(&other, NULL, expect_flushes, pair.a.recv_cq));
		move_to(pair.a.qp, IBV_QPS_ERR);
		expect_flushes(pair.a.send_cq);
		OK(pthread_join(other, NULL));
	}
}

CASE(a_fatal_event_flushes_with_no_terminal_entry)
{
	struct pair pair = make_busy_pair();

	control("omit_terminal", 1);
	control("fail_qp", pair.a.qp->qp_num);
	CHECK(await_event(IBV_EVENT_QP_FATAL).element.qp == pair.a.qp);
	expect_flushes(pair.a.send_cq);
	expect_flushes(pair.a.recv_cq);
}

CASE(an_srq_error_is_delivered)
{
	struct shape shape = RC;

	shape.srq = make_srq(4);
	struct end end = make_end(shape);

	control("fail_srq_of", end.qp->qp_num);
	CHECK(await_event(IBV_EVENT_SRQ_ERR).element.srq == shape.srq);
	destroy_end(&end);
	OK(ibv_destroy_srq(shape.srq));
}

CASE(a_cq_that_is_too_busy_to_destroy_still_works)
{
	struct shape shape = RC;
	struct ibv_cq *cq;
	void *cq_context;

	CHECK(shape.channel = ibv_create_comp_channel(context));
	struct pair pair = make_pair(shape);

	EQUAL(ibv_destroy_cq(pair.b.recv_cq), EBUSY);
	OK(ibv_req_notify_cq(pair.b.recv_cq, 0));
	round_trip(&pair, 8, 0);
	OK(ibv_get_cq_event(shape.channel, &cq, &cq_context));
}

static struct ibv_cq *shared_cq;

static bool cycle_cq(void)
{
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);

	control("fail_step", 0);
	return cq && !ibv_destroy_cq(cq);
}

static bool cycle_qp(void)
{
	struct shape shape = RC;
	struct ibv_qp *qp = try_qp(&shape, shared_cq, shared_cq);

	control("fail_step", 0);
	return qp && !ibv_destroy_qp(qp);
}

static bool cycle_srq(void)
{
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = 4, .max_sge = 1 } };
	struct ibv_srq *srq = ibv_create_srq(pd, &attr);

	control("fail_step", 0);
	return srq && !ibv_destroy_srq(srq);
}

CASE(a_creation_that_fails_at_any_step_leaks_nothing)
{
	bool (*cycles[])(void) = { cycle_cq, cycle_qp, cycle_srq };
	struct pair pair = make_pair(RC);

	shared_cq = pair.a.send_cq;
	for (size_t i = 0; i < COUNT(cycles); i++) {
		long objects = control("objects", 0), mappings = control("mappings", 0);
		bool made = false;

		for (int step = 1; !made; step++) {
			control("fail_step", step);
			made = cycles[i]();
			CHECK(made ? step > 1 : step < 10);
			EQUAL(control("objects", 0), objects);
			EQUAL(control("mappings", 0), mappings);
		}
	}
	round_trip(&pair, 8, 0);
}
