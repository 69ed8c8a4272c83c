/* ibv_post_send. */
#include "catalogue.h"

CASE(an_empty_request_uses_one_psn)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM };
	struct pair pair = make_pair(RC);

	for (size_t i = 0; i < COUNT(opcodes); i++) {
		struct ibv_send_wr wr = request(&pair.a, opcodes[i], i, NULL, 0);

		OK(post_receive(&pair.b, i, target, 8));
		OK(post(&pair.a, &wr));
		EQUAL(SUCCEEDS(pair.b.recv_cq, i).byte_len, 0);
		SUCCEEDS(pair.a.send_cq, i);
	}
	start_trace();
	round_trip(&pair, 8, 0);
	EQUAL(last_traced("retransmit")[0], COUNT(opcodes));
}

CASE(an_empty_request_in_a_chain_has_no_length)
{
	struct pair pair = make_pair(RC);
	struct ibv_sge sge = span(source, 64);
	struct ibv_send_wr first = request(&pair.a, IBV_WR_SEND, 1, &sge, 1);
	struct ibv_send_wr second = request(&pair.a, IBV_WR_SEND, 2, NULL, 0);

	first.next = &second;
	OK(post_receive(&pair.b, 1, target, 64));
	OK(post_receive(&pair.b, 2, target + 64, 64));
	OK(post(&pair.a, &first));
	expect_message(&pair.b, 1, target, 64);
	expect_message(&pair.b, 2, target + 64, 0);
}

CASE(a_send_with_invalidate_completes_at_both_ends)
{
	struct pair pair = make_pair(RC);
	struct ibv_mr *victim = ibv_reg_mr(pd, target, 64, ALL_ACCESS);
	struct ibv_sge sge = span(source, 8);
	struct ibv_send_wr wr = request(&pair.a, IBV_WR_SEND_WITH_INV, 1, &sge, 1);

	wr.invalidate_rkey = victim->rkey;
	start_trace();
	OK(post_receive(&pair.b, 2, target, 8));
	OK(post(&pair.a, &wr));
	struct ibv_wc wc = SUCCEEDS(pair.b.recv_cq, 2);

	EQUAL(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
	EQUAL(wc.invalidated_rkey, victim->rkey);
	EQUAL(SUCCEEDS(pair.a.send_cq, 1).opcode, IBV_WC_SEND);
	EQUAL(last_traced("send")[WQE_TYPE], 0x02);
}

CASE_ON("p5 p7", fetch_and_add_takes_one_entry_and_adds)
{
	struct pair pair = make_pair(RC);
	uint64_t *words = (uint64_t *)target;
	struct ibv_sge list[] = { span(&words[1], 8), span(&words[2], 8) };
	struct ibv_send_wr wr = request(&pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, list, 1);

	words[0] = 37;
	wr.wr.atomic.compare_add = 5;
	OK(post(&pair.a, &wr));
	EQUAL(SUCCEEDS(pair.a.send_cq, 1).opcode, IBV_WC_FETCH_ADD);
	EQUAL(words[0], 42);
	EQUAL(words[1], 37);
	wr.num_sge = 2;
	EQUAL(post(&pair.a, &wr), EINVAL);
}

CASE_ON("p4", an_atomic_is_refused_where_the_chip_has_none)
{
	struct pair pair = make_pair(RC);
	struct ibv_sge sge = span(target + 8, 8);
	struct ibv_send_wr wr = request(&pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, &sge, 1);

	EQUAL(device.atomic_cap, IBV_ATOMIC_NONE);
	EQUAL(post(&pair.a, &wr), EINVAL);
}

CASE(a_post_in_reset_is_refused)
{
	struct end end = make_end(RC);

	EQUAL(post_send(&end, 1, 8, 0), EINVAL);
}

CASE(a_datagram_qp_refuses_a_write_and_a_null_address_handle)
{
	struct pair pair = make_pair(UD);
	struct ibv_sge sge = span(source, 8);
	struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, 1, &sge, 1);

	EQUAL(post(&pair.a, &wr), EINVAL);
	wr.opcode = IBV_WR_SEND;
	wr.wr.ud.ah = NULL;
	EQUAL(post(&pair.a, &wr), EINVAL);
	round_trip(&pair, 8, 0);
}

CASE(a_bad_request_gets_einval_and_those_before_it_go_out)
{
	struct pair pair = make_pair(RC);
	struct ibv_sge list[16];

	for (size_t i = 0; i < COUNT(list); i++)
		list[i] = span(source, 8);
	struct ibv_send_wr good = request(&pair.a, IBV_WR_RDMA_WRITE, 1, list, 1), *bad;
	struct ibv_send_wr faulty[] = {
		request(&pair.a, 99, 2, list, 1),
		request(&pair.a, IBV_WR_RDMA_WRITE, 3, list, pair.a.shape.cap.max_send_sge + 1),
	};

	for (size_t i = 0; i < COUNT(faulty); i++) {
		good.next = &faulty[i];
		EQUAL(ibv_post_send(pair.a.qp, &good, &bad), EINVAL);
		CHECK(bad == &faulty[i]);
		SUCCEEDS(pair.a.send_cq, 1);
	}
	round_trip(&pair, 8, 0);
}

CASE(a_full_queue_gets_enomem_and_each_id_returns_once)
{
	struct shape shape = RC;
	uint32_t posted = 0;
	int error;

	shape.cap.max_send_sge = 6;
	struct pair pair = make_pair(shape);
	struct ibv_sge sge = span(source, 8);

	do {
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, posted, &sge, 1);

		error = post(&pair.a, &wr);
	} while (!error && ++posted < 1000);
	EQUAL(error, ENOMEM);
	CHECK(posted >= pair.a.shape.cap.max_send_wr);
	for (uint32_t id = 0; id < posted; id++)
		SUCCEEDS(pair.a.send_cq, id);
	round_trip(&pair, 8, 0);
}

CASE(the_whole_depth_fits_on_every_lap)
{
	const uint32_t depths[] = { 1, 100, 127 };

	for (size_t i = 0; i < COUNT(depths); i++) {
		struct shape shape = RC;

		shape.cap.max_send_wr = depths[i];
		struct pair pair = make_pair(shape);
		struct ibv_sge sge = span(source, 8);
		uint32_t depth = pair.a.shape.cap.max_send_wr;

		CHECK(depth >= depths[i]);
		for (uint32_t first = 0; first < 3 * LAPS; first += depth) {
			for (uint32_t n = 1; n <= depth; n++) {
				struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, first + n, &sge, 1);

				wr.send_flags = n % 8 && n < depth ? 0 : IBV_SEND_SIGNALED;
				OK(post(&pair.a, &wr));
			}
			for (uint32_t n = 1; n <= depth; n++)
				if (n % 8 == 0 || n == depth)
					SUCCEEDS(pair.a.send_cq, first + n);
		}
	}
}

CASE(a_lost_packet_is_resent_across_the_psn_wrap)
{
	enum { LENGTH = 3000, MESSAGES = 3, PACKETS = 3 * MESSAGES };
	struct shape shape = RC;

	shape.psn = 0xfffffe;
	shape.timeout = 14;
	for (int lost = 1; lost <= PACKETS; lost++) {
		struct pair pair = make_pair(shape);

		memset(target, 0, MESSAGES * LENGTH);
		control("lose_packet", lost);
		for (int i = 0; i < MESSAGES; i++) {
			OK(post_receive(&pair.b, i, target + i * LENGTH, LENGTH));
			OK(post_send(&pair.a, i, LENGTH, IBV_SEND_SIGNALED));
		}
		for (int i = 0; i < MESSAGES; i++) {
			expect_message(&pair.b, i, target + i * LENGTH, LENGTH);
			SUCCEEDS(pair.a.send_cq, i);
		}
	}
}

CASE_ON("p4", slow_datagrams_never_stall_the_oldest_chip)
{
	enum { CHAIN = 16, STALL = 1 << 23 };
	struct pair pair = make_pair(UD);
	struct ibv_send_wr chain[CHAIN];

	for (int i = 0; i < CHAIN; i++) {
		chain[i] = request(&pair.a, IBV_WR_SEND, 1, NULL, 0);
		/* To nobody, which is quickest. */
		chain[i].wr.ud.remote_qpn += 1000;
		chain[i].next = i + 1 < CHAIN ? &chain[i + 1] : NULL;
		chain[i].send_flags = chain[i].next ? 0 : IBV_SEND_SIGNALED;
	}
	for (int sent = 0; sent <= STALL + CHAIN; sent += CHAIN) {
		OK(post(&pair.a, chain));
		SUCCEEDS(pair.a.send_cq, 1);
	}
	round_trip(&pair, 8, 0);
}

CASE(a_datagram_never_has_a_fence)
{
	enum { FENCES = 0x6 };
	struct shape shape = UD;

	shape.send_ops = IBV_QP_EX_WITH_SEND;
	struct pair pair = make_pair(shape);

	start_trace();
	round_trip(&pair, 8, IBV_SEND_FENCE);
	EQUAL(last_traced("send ")[WQE_FLAGS] & FENCES, 0);

	ibv_wr_start(pair.a.builder);
	pair.a.builder->wr_id = 1;
	pair.a.builder->wr_flags = IBV_SEND_FENCE | IBV_SEND_SIGNALED;
	ibv_wr_send(pair.a.builder);
	ibv_wr_set_ud_addr(pair.a.builder, pair.a.ah, pair.a.peer, QKEY);
	OK(ibv_wr_complete(pair.a.builder));
	SUCCEEDS(pair.a.send_cq, 1);
	EQUAL(last_traced("send ")[WQE_FLAGS] & FENCES, 0);
}
