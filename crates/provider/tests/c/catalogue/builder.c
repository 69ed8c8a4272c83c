/* The ibv_wr_* interface. */
#include "catalogue.h"

enum { SEND_AND_WRITE = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE };

static struct pair make_builders(struct shape shape, uint64_t send_ops)
{
	shape.send_ops = send_ops;
	return make_pair(shape);
}

static struct ibv_qp_ex *next(struct end *end, uint64_t id)
{
	end->builder->wr_id = id;
	end->builder->wr_flags = IBV_SEND_SIGNALED;
	return end->builder;
}

static void add_send(struct end *end, uint64_t id, uint32_t length)
{
	ibv_wr_send(next(end, id));
	if (end->ah)
		ibv_wr_set_ud_addr(end->builder, end->ah, end->peer, QKEY);
	ibv_wr_set_sge(end->builder, mr->lkey, (uintptr_t)source, length);
}

static void add_write(struct end *end, uint64_t id, uint32_t offset, uint32_t length, bool copy)
{
	ibv_wr_rdma_write(next(end, id), mr->rkey, (uintptr_t)target + offset);
	if (copy)
		ibv_wr_set_inline_data(end->builder, source + offset, length);
	else
		ibv_wr_set_sge(end->builder, mr->lkey, (uintptr_t)source + offset, length);
}

static void built_round_trip(struct pair *pair, uint32_t length)
{
	OK(post_receive(&pair->b, 7, target, HALF));
	ibv_wr_start(pair->a.builder);
	add_send(&pair->a, 7, length);
	OK(ibv_wr_complete(pair->a.builder));
	expect_message(&pair->b, 7, target, length);
	SUCCEEDS(pair->a.send_cq, 7);
}

static void write_batch(struct end *end, uint32_t count, uint32_t length)
{
	memset(target, 0, count * length);
	ibv_wr_start(end->builder);
	for (uint32_t i = 0; i < count; i++)
		add_write(end, i, i * length, length, i % 3 == 2);
	OK(ibv_wr_complete(end->builder));
	for (uint32_t i = 0; i < count; i++)
		EQUAL(SUCCEEDS(end->send_cq, i).opcode, IBV_WC_RDMA_WRITE);
	OK(memcmp(source, target, count * length));
}

CASE(a_batch_of_two_writes_makes_two_wqes)
{
	struct pair pair = make_builders(RC, SEND_AND_WRITE);

	start_trace();
	write_batch(&pair.a, 2, 64);
	EQUAL(count_traced("send"), 2);
}

CASE(batches_of_128_cross_the_end_of_the_ring)
{
	struct shape shape = RC;

	shape.cap.max_send_wr = 128;
	struct pair pair = make_builders(shape, SEND_AND_WRITE);

	for (int i = 0; i < 40; i++)
		write_batch(&pair.a, i % 4 ? 128 : 5, 96 - i);
}

CASE_ON("p7", a_batch_joins_inline_lists_of_208_bytes)
{
	struct shape shape = RC;

	shape.cap.max_inline_data = 208;
	struct pair pair = make_builders(shape, SEND_AND_WRITE);

	for (size_t i = 0; i < LAPS; i++) {
		size_t cut = i % 209;
		struct ibv_data_buf list[] = { { source, cut }, { source + cut, 208 - cut } };

		memset(target, 0, 208);
		OK(post_receive(&pair.b, i, target, 208));
		ibv_wr_start(pair.a.builder);
		ibv_wr_send(next(&pair.a, i));
		ibv_wr_set_inline_data_list(pair.a.builder, COUNT(list), list);
		OK(ibv_wr_complete(pair.a.builder));
		expect_message(&pair.b, i, target, 208);
		SUCCEEDS(pair.a.send_cq, i);
	}
}

CASE(inline_data_needs_no_flag_and_has_a_limit)
{
	struct pair pair = make_builders(RC, SEND_AND_WRITE);

	start_trace();
	ibv_wr_start(pair.a.builder);
	add_write(&pair.a, 1, 0, 8, true);
	OK(ibv_wr_complete(pair.a.builder));
	SUCCEEDS(pair.a.send_cq, 1);
	CHECK(last_traced("send")[WQE_FLAGS] & WQE_INLINE_FLAG);
	OK(memcmp(source, target, 8));

	ibv_wr_start(pair.a.builder);
	add_write(&pair.a, 2, 0, 1000, true);
	EQUAL(ibv_wr_complete(pair.a.builder), EINVAL);
}

CASE(an_aborted_batch_uses_no_psn)
{
	struct pair pair = make_builders(RC, SEND_AND_WRITE);

	ibv_wr_start(pair.a.builder);
	add_send(&pair.a, 1, 4096);
	ibv_wr_abort(pair.a.builder);
	start_trace();
	built_round_trip(&pair, 8);
	EQUAL(last_traced("retransmit")[0], 0);
}

CASE(an_empty_batch_succeeds_and_one_on_a_full_queue_gets_enomem)
{
	struct pair pair = make_builders(RC, SEND_AND_WRITE);
	uint32_t posted = 0;
	int error;

	ibv_wr_start(pair.a.builder);
	OK(ibv_wr_complete(pair.a.builder));
	do {
		ibv_wr_start(pair.a.builder);
		add_write(&pair.a, posted, 0, 8, false);
		error = ibv_wr_complete(pair.a.builder);
	} while (!error && ++posted < 1000);
	EQUAL(error, ENOMEM);
	CHECK(posted >= pair.a.shape.cap.max_send_wr);

	/* Room would not help a request that is wrong. */
	ibv_wr_start(pair.a.builder);
	add_write(&pair.a, posted, 0, 1000, true);
	EQUAL(ibv_wr_complete(pair.a.builder), EINVAL);
}

CASE(a_failed_batch_sends_nothing_and_the_next_works)
{
	struct pair pair = make_builders(RC, SEND_AND_WRITE);

	ibv_wr_start(pair.a.builder);
	add_write(&pair.a, 1, 100, 8, false);
	add_write(&pair.a, 2, 0, 1000, true);
	EQUAL(ibv_wr_complete(pair.a.builder), EINVAL);
	built_round_trip(&pair, 8);
	EQUAL(target[100], 0);
}

CASE_ON("p5 p7", an_atomic_takes_a_list_of_one)
{
	struct pair pair = make_builders(RC, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP);
	uint64_t *words = (uint64_t *)target;
	struct ibv_sge sge = span(&words[1], 8);

	words[0] = 3;
	ibv_wr_start(pair.a.builder);
	ibv_wr_atomic_cmp_swp(next(&pair.a, 1), mr->rkey, (uintptr_t)words, 3, 4);
	ibv_wr_set_sge_list(pair.a.builder, 1, &sge);
	OK(ibv_wr_complete(pair.a.builder));
	EQUAL(SUCCEEDS(pair.a.send_cq, 1).opcode, IBV_WC_COMP_SWAP);
	EQUAL(words[0], 4);
	EQUAL(words[1], 3);
}

CASE(a_datagram_keeps_nothing_of_the_last_lap)
{
	struct pair pair = make_builders(UD, IBV_QP_EX_WITH_SEND);

	for (int i = 0; i < 2 * LAPS; i++)
		built_round_trip(&pair, i < LAPS ? 64 : 8);
}

CASE(the_builder_sends_with_invalidate)
{
	struct pair pair = make_builders(RC, IBV_QP_EX_WITH_SEND_WITH_INV);
	struct ibv_mr *victim = ibv_reg_mr(pd, target, 64, ALL_ACCESS);

	OK(post_receive(&pair.b, 2, target, 8));
	ibv_wr_start(pair.a.builder);
	ibv_wr_send_inv(next(&pair.a, 1), victim->rkey);
	ibv_wr_set_sge(pair.a.builder, mr->lkey, (uintptr_t)source, 8);
	OK(ibv_wr_complete(pair.a.builder));
	EQUAL(SUCCEEDS(pair.b.recv_cq, 2).invalidated_rkey, victim->rkey);
	SUCCEEDS(pair.a.send_cq, 1);
}

CASE(a_batch_for_a_failed_qp_is_flushed)
{
	struct pair pair = make_builders(RC, SEND_AND_WRITE);

	write_batch(&pair.a, 1, 8);
	move_to(pair.a.qp, IBV_QPS_ERR);
	for (int id = 0; id < 3; id++) {
		ibv_wr_start(pair.a.builder);
		add_write(&pair.a, id, 0, 8, id % 2);
		OK(ibv_wr_complete(pair.a.builder));
		EXPECT(pair.a.send_cq, id, IBV_WC_WR_FLUSH_ERR);
	}
}
