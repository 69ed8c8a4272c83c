/* Completion queues. */
#include "catalogue.h"

#include <pthread.h>

static void send_and_wait(struct pair *pair, uint64_t first, int count)
{
	for (int i = 0; i < count; i++) {
		OK(post_receive(&pair->b, first + i, target, 8));
		OK(post_send(&pair->a, first + i, 8, IBV_SEND_SIGNALED));
		SUCCEEDS(pair->a.send_cq, first + i);
	}
}

CASE(a_datagram_tells_its_whole_source_qp_and_length)
{
	control("next_qp", 0x012344);
	struct pair pair = make_pair(UD);

	EQUAL(pair.a.qp->qp_num, 0x012345);
	OK(post_receive(&pair.b, 1, target, GRH + 4096));
	OK(post_send(&pair.a, 2, 4096, 0));
	struct ibv_wc wc = SUCCEEDS(pair.b.recv_cq, 1);

	EQUAL(wc.src_qp, 0x012345);
	EQUAL(wc.byte_len, GRH + 4096);
	CHECK(wc.wc_flags & IBV_WC_GRH);
}

CASE(an_error_names_its_request_and_the_rest_are_flushed)
{
	enum { UNSIGNALLED = 2, FLUSHED = 8, AT_ONCE = 3 };
	struct pair pair = make_pair(RC);
	struct ibv_sge sge = span(source, 8);
	int id;

	for (id = 0; id <= UNSIGNALLED + FLUSHED; id++) {
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, id, &sge, 1);

		wr.send_flags = id < UNSIGNALLED ? 0 : IBV_SEND_SIGNALED;
		wr.wr.rdma.rkey += id == UNSIGNALLED;
		OK(post(&pair.a, &wr));
	}
	for (id = UNSIGNALLED; id <= UNSIGNALLED + FLUSHED;) {
		struct ibv_wc wc[AT_ONCE + 1] = { [AT_ONCE].wr_id = 99 };
		int count = ibv_poll_cq(pair.a.send_cq, AT_ONCE, wc);

		CHECK(count >= 0 && count <= AT_ONCE && wc[AT_ONCE].wr_id == 99);
		for (int i = 0; i < count; i++, id++) {
			EQUAL(wc[i].wr_id, id);
			EQUAL(wc[i].status, id == UNSIGNALLED ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR);
			EQUAL(wc[i].vendor_err != 0, id == UNSIGNALLED);
		}
	}
	CHECK(is_empty(pair.a.send_cq));
}

CASE(each_arm_gives_one_event)
{
	struct shape shape = RC;
	struct ibv_cq *cq;
	void *cq_context;

	CHECK(shape.channel = ibv_create_comp_channel(context));
	struct pair pair = make_pair(shape);

	/* The toggle has four values. */
	for (int round = 0; round < 9; round++) {
		OK(ibv_req_notify_cq(pair.b.recv_cq, 0));
		CHECK(!is_readable(shape.channel->fd, 2));
		send_and_wait(&pair, 0, 2);
		OK(ibv_get_cq_event(shape.channel, &cq, &cq_context));
		CHECK(cq == pair.b.recv_cq && !is_readable(shape.channel->fd, 2));
		ibv_ack_cq_events(cq, 1);
		SUCCEEDS(cq, 0);
		SUCCEEDS(cq, 1);
	}
}

CASE(a_request_that_is_flushed_with_no_entry_fires_an_armed_cq)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, channel, 0), *woken;
	struct end end = { .shape = RC };
	void *cq_context;

	CHECK(cq && (end.qp = try_qp(&end.shape, cq, cq)));
	connect_end(&end, end.qp->qp_num);
	move_to(end.qp, IBV_QPS_ERR);
	for (int id = 0; id < 20; id++) {
		OK(ibv_req_notify_cq(cq, id % 4 < 2));
		CHECK(is_empty(cq));
		OK(id % 2 ? post_send(&end, id, 8, 0) : post_receive(&end, id, target, 8));
		CHECK(is_readable(channel->fd, 60000));
		OK(ibv_get_cq_event(channel, &woken, &cq_context));
		ibv_ack_cq_events(woken, 1);
		EXPECT(cq, id, IBV_WC_WR_FLUSH_ERR);
	}
}

enum { RACED = 20000 };

static void *send_every_length(void *argument)
{
	struct end *end = argument;

	for (int i = 0; i < RACED; i++) {
		OK(post_send(end, i, i % 97, IBV_SEND_SIGNALED));
		if (i >= 8)
			SUCCEEDS(end->send_cq, i - 8);
	}
	return NULL;
}

CASE(a_completion_polled_as_it_is_written_is_whole)
{
	struct shape shape = RC;
	pthread_t sender;

	shape.cap.max_recv_wr = 1000;
	struct pair pair = make_pair(shape);

	for (int i = 0; i < 1000; i++)
		OK(post_receive(&pair.b, i, target, 100));
	OK(pthread_create(&sender, NULL, send_every_length, &pair.a));
	for (int i = 0; i < RACED; i++) {
		EQUAL(SUCCEEDS(pair.b.recv_cq, i).byte_len, i % 97);
		OK(post_receive(&pair.b, i + 1000, target, 100));
	}
	OK(pthread_join(sender, NULL));
}

CASE(a_resize_keeps_entries_in_order_and_events_working)
{
	const int sizes[] = { 100, 20, 700, 33, 34 };
	struct shape shape = RC;
	struct ibv_cq *cq;
	void *cq_context;

	shape.cqe = 16;
	CHECK(shape.channel = ibv_create_comp_channel(context));
	struct pair pair = make_pair(shape);

	for (size_t i = 0; i < COUNT(sizes); i++) {
		send_and_wait(&pair, 0, 5);
		EQUAL(ibv_resize_cq(pair.b.recv_cq, 2), EINVAL);
		OK(ibv_resize_cq(pair.b.recv_cq, sizes[i]));
		CHECK(pair.b.recv_cq->cqe >= sizes[i]);
		send_and_wait(&pair, 5, 5);
		for (int id = 0; id < 10; id++)
			SUCCEEDS(pair.b.recv_cq, id);
		OK(ibv_req_notify_cq(pair.b.recv_cq, 0));
		for (int n = 0; n < 3 * sizes[i]; n++)
			round_trip(&pair, 8, 0);
		OK(ibv_get_cq_event(shape.channel, &cq, &cq_context));
	}
}

CASE(a_resize_with_no_cut_off_entry_does_not_wait_for_ever)
{
	struct pair pair = make_pair(RC);

	send_and_wait(&pair, 0, 3);
	control("omit_cut_off", 1);
	CHECK(ibv_resize_cq(pair.b.recv_cq, 5000) >= 0);
	for (int id = 0; id < 3; id++)
		SUCCEEDS(pair.b.recv_cq, id);
}

CASE(a_refused_resize_leaves_the_cq_working)
{
	struct pair pair = make_pair(RC);

	send_and_wait(&pair, 0, 1);
	control("fail_step", 1);
	CHECK(ibv_resize_cq(pair.b.recv_cq, 5000) > 0);
	SUCCEEDS(pair.b.recv_cq, 0);
	round_trip(&pair, 8, 0);
	OK(ibv_resize_cq(pair.b.recv_cq, pair.b.recv_cq->cqe));
	round_trip(&pair, 8, 0);
}

CASE(an_extended_cq_polls)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct ibv_poll_cq_attr poll = {};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &attr);

	CHECK(cq);
	struct end end = { .shape = RC };

	CHECK(end.qp = try_qp(&end.shape, ibv_cq_ex_to_cq(cq), ibv_cq_ex_to_cq(cq)));
	connect_end(&end, end.qp->qp_num);
	EQUAL(ibv_start_poll(cq, &poll), ENOENT);
	OK(post_receive(&end, 1, target, 64));
	OK(post_send(&end, 2, 24, 0));
	while (ibv_start_poll(cq, &poll) == ENOENT)
		;
	EQUAL(cq->wr_id, 1);
	EQUAL(ibv_wc_read_opcode(cq), IBV_WC_RECV);
	EQUAL(ibv_wc_read_byte_len(cq), 24);
	EQUAL(ibv_wc_read_qp_num(cq), end.qp->qp_num);
	OK(ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0));
	EQUAL(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
}
