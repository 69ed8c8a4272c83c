/* Receive queues, shared or not. */
#include "catalogue.h"

CASE(an_empty_receive_on_a_used_entry_has_no_room)
{
	struct pair pair = make_pair(RC);

	for (int i = 0; i < LAPS; i++)
		round_trip(&pair, 8, 0);
	memset(target, 0, 8);
	OK(post_receive(&pair.b, 1, NULL, 0));
	OK(post_send(&pair.a, 2, 8, IBV_SEND_SIGNALED));
	EXPECT(pair.b.recv_cq, 1, IBV_WC_LOC_LEN_ERR);
	EQUAL(target[0], 0);
}

CASE(a_queue_made_for_no_entries_takes_empty_receives)
{
	struct shape shape = RC;

	shape.cap.max_recv_sge = 0;
	struct pair pair = make_pair(shape);

	start_trace();
	for (int i = 0; i < 100; i += 2) {
		OK(post_receive(&pair.b, i, NULL, 0));
		OK(post_receive(&pair.b, i + 1, NULL, 0));
		for (int id = i; id < i + 2; id++) {
			OK(post_send(&pair.a, id, 0, IBV_SEND_SIGNALED));
			SUCCEEDS(pair.b.recv_cq, id);
			SUCCEEDS(pair.a.send_cq, id);
		}
	}
	EQUAL(last_traced("receive")[WQE_SLOTS], HEADER_SLOTS + 1);
}

CASE(a_qp_with_an_srq_refuses_receives_of_its_own)
{
	struct shape shape = RC;
	struct ibv_sge sge = span(target, 8);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad = NULL;

	shape.srq = make_srq(4);
	EQUAL(ibv_post_recv(make_pair(shape).b.qp, &wr, &bad), EINVAL);
	CHECK(bad == &wr);
}

CASE(destroying_a_qp_frees_the_srq_entry_of_its_unpolled_completion)
{
	struct shape shape = RC;
	int posted = 0;

	shape.srq = make_srq(4);
	struct pair pair = make_pair(shape);

	while (!post_receive(&pair.b, posted, target, 8))
		CHECK(++posted < 100);
	OK(post_send(&pair.a, 1, 8, IBV_SEND_SIGNALED));
	SUCCEEDS(pair.a.send_cq, 1);
	OK(ibv_destroy_qp(pair.b.qp));
	OK(post_receive(&pair.b, posted, target, 8));
	CHECK(is_empty(pair.b.recv_cq));
}

CASE(an_srq_tells_when_it_falls_below_its_limit)
{
	struct shape shape = RC;

	shape.srq = make_srq(8);
	struct pair pair = make_pair(shape);

	for (int i = 0; i < 4; i++)
		OK(post_receive(&pair.b, i, target, 8));
	OK(ibv_modify_srq(shape.srq, &(struct ibv_srq_attr){ .srq_limit = 3 }, IBV_SRQ_LIMIT));
	for (int i = 0; i < 2; i++) {
		CHECK(!is_readable(context->async_fd, 0));
		OK(post_send(&pair.a, i, 8, 0));
		SUCCEEDS(pair.b.recv_cq, i);
	}
	CHECK(await_event(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == shape.srq);
}
