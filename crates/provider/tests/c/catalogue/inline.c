/* Inline data. */
#include "catalogue.h"

CASE(inline_data_takes_whole_slots)
{
	const uint32_t lengths[] = { 1, 16, 17, 96 };
	struct pair pair = make_pair(RC);

	start_trace();
	for (size_t i = 0; i < COUNT(lengths); i++) {
		round_trip(&pair, lengths[i], IBV_SEND_INLINE);
		EQUAL(last_traced("send")[WQE_SLOTS], HEADER_SLOTS + (lengths[i] + SLOT - 1) / SLOT);
	}
}

CASE(inline_pieces_arrive_joined)
{
	const uint32_t pieces[][2] = { { 5, 7 }, { 20, 20 } };
	struct pair pair = make_pair(RC);

	for (size_t i = 0; i < COUNT(pieces); i++) {
		uint8_t unregistered[20];
		struct ibv_sge list[] = { span(source, pieces[i][0]),
					  { (uintptr_t)unregistered, pieces[i][1], 0 } };
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_SEND, i, list, 2);

		memcpy(unregistered, source + pieces[i][0], pieces[i][1]);
		wr.send_flags |= IBV_SEND_INLINE;
		OK(post_receive(&pair.b, i, target, 100));
		OK(post(&pair.a, &wr));
		expect_message(&pair.b, i, target, pieces[i][0] + pieces[i][1]);
	}
}

CASE(inline_data_wraps_at_the_end_of_the_ring)
{
	struct pair pair = make_pair(RC);

	/* Six slots and five never divide a ring, so the end falls at every place in a WQE. */
	for (int i = 0; i < 4 * LAPS; i++)
		round_trip(&pair, i % 7 ? 64 : 48, IBV_SEND_INLINE);
}

CASE(inline_data_over_the_limit_is_refused)
{
	struct shape shape = RC;

	shape.cap.max_inline_data = 20;
	struct pair pair = make_pair(shape);
	uint32_t limit = pair.a.shape.cap.max_inline_data;

	CHECK(limit >= 20);
	round_trip(&pair, limit, IBV_SEND_INLINE);
	EQUAL(post_send(&pair.a, 1, limit + 1, IBV_SEND_INLINE), EINVAL);
	EQUAL(post_send(&pair.a, 2, 4096, IBV_SEND_INLINE), EINVAL);
	round_trip(&pair, 20, IBV_SEND_INLINE);
}

CASE_ON("p7", variable_wqes_take_13_entries_or_208_inline_bytes)
{
	struct shape shape = RC;
	struct ibv_sge list[13];

	shape.cap.max_send_sge = COUNT(list);
	shape.cap.max_inline_data = 208;
	struct pair pair = make_pair(shape);

	EQUAL(pair.a.shape.cap.max_send_sge, COUNT(list));
	EQUAL(pair.a.shape.cap.max_inline_data, 208);
	for (int i = 0; i < LAPS; i++)
		round_trip(&pair, 208 - i % 208, IBV_SEND_INLINE);
	for (size_t i = 0; i < COUNT(list); i++)
		list[i] = span(source + 100 * i, 100);
	struct ibv_send_wr wr = request(&pair.a, IBV_WR_SEND, 1, list, COUNT(list));

	OK(post_receive(&pair.b, 1, target, 1300));
	OK(post(&pair.a, &wr));
	expect_message(&pair.b, 1, target, 1300);
}

CASE_ON("p5", a_chain_pushes_only_its_inline_requests)
{
	struct pair pair = make_pair(RC);
	struct ibv_sge sge = span(source, 64);
	struct ibv_send_wr chain[3];

	for (int i = 0; i < 3; i++) {
		chain[i] = request(&pair.a, IBV_WR_SEND, i, &sge, 1);
		chain[i].send_flags |= i == 1 ? 0 : IBV_SEND_INLINE;
		chain[i].next = i < 2 ? &chain[i + 1] : NULL;
		OK(post_receive(&pair.b, i, target + 64 * i, 64));
	}
	start_trace();
	OK(post(&pair.a, chain));
	for (int i = 0; i < 3; i++) {
		expect_message(&pair.b, i, target + 64 * i, 64);
		SUCCEEDS(pair.a.send_cq, i);
	}
	/* A push rings twice, away from the page's first register. */
	CHECK(count_traced("doorbell") - count_traced("doorbell 0 ") <= 2 * 2);

	start_trace();
	round_trip(&pair, 64, 0);
	EQUAL(count_traced("doorbell") - count_traced("doorbell 0 "), 0);
	round_trip(&pair, 64, IBV_SEND_INLINE);
	EQUAL(count_traced("doorbell") - count_traced("doorbell 0 "), 2);
}
