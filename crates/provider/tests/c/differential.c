/* One seeded stream of valid requests. It prints what crosses to the adapter, and each completion.
 *
 * Requests go in rounds, and each round is drained, so that timing decides nothing that is printed.
 */
#include "rig.h"

#include <endian.h>
#include <unistd.h>

enum { ROUNDS = 400, MAX_CHAIN = 6, MAX_SGES = 13, MAX_PIECE = 700, ROOM = 16384 };

static unsigned seed;
/* Providers may give more than was asked for, and not the same. */
static struct ibv_qp_cap asked;

static uint32_t below(uint32_t limit)
{
	return rand_r(&seed) % limit;
}

static void drain(struct ibv_cq *cq, const char *queue, int count, bool datagrams)
{
	while (count--) {
		struct ibv_wc wc = next_completion(cq);
		bool has_length = wc.opcode & IBV_WC_RECV || wc.opcode == IBV_WC_RDMA_READ;

		EQUAL(wc.status, IBV_WC_SUCCESS);
		dprintf(STDOUT_FILENO,
			"completion %s id=%lu,opcode=%d,qp=%u,flags=%u,length=%u,imm=%u,from=%u,sl=%u\n",
			queue, wc.wr_id, wc.opcode, wc.qp_num, wc.wc_flags, has_length ? wc.byte_len : 0,
			wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : 0,
			datagrams ? wc.src_qp : 0, datagrams ? wc.sl : 0);
	}
}

static void offer_receive(struct end *end, uint64_t id, int place)
{
	uint8_t *room = target + (place + 1) * ROOM;
	uint32_t cut = 1 + below(100);
	struct ibv_sge list[] = { span(room, cut), span(room + cut, ROOM - cut) };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = list, .num_sge = 2 }, *bad;

	OK(end->shape.srq ? ibv_post_srq_recv(end->shape.srq, &wr, &bad) :
			    ibv_post_recv(end->qp, &wr, &bad));
}

static struct ibv_send_wr invent(struct end *end, uint64_t id, struct ibv_sge *list)
{
	const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
	};
	bool datagram = end->shape.type == IBV_QPT_UD;
	uint32_t kind = below(datagram ? 2 : device.atomic_cap == IBV_ATOMIC_NONE ? 5 : 7);
	bool fetches = kind >= 4, atomic = kind >= 5, copied = !fetches && !below(3);
	uint32_t count = atomic ? 1 : 1 + below(asked.max_send_sge);
	uint32_t longest = copied ? asked.max_inline_data / count : datagram ? 300 : MAX_PIECE;
	struct ibv_send_wr wr = request(end, opcodes[kind], id, list, count);

	for (uint32_t i = 0; i < count; i++) {
		uint8_t *at = (fetches ? target + HALF / 2 : source) + 8 * below(1000);

		list[i] = span(at, atomic ? 8 : 1 + below(longest));
	}
	wr.send_flags = (copied ? IBV_SEND_INLINE : 0) | (below(2) ? IBV_SEND_SIGNALED : 0) |
			(datagram || below(8) ? 0 : IBV_SEND_FENCE);
	if (kind == 0 || kind == 1 || kind == 3)
		wr.send_flags |= below(4) ? 0 : IBV_SEND_SOLICITED;
	if (kind == 1 || kind == 3)
		wr.imm_data = htobe32(below(1 << 30));
	if (atomic) {
		wr.wr.atomic.compare_add = below(1000);
		wr.wr.atomic.swap = below(1000);
	}
	return wr;
}

static void run_round(struct pair *pair)
{
	static uint64_t id;
	struct ibv_sge lists[MAX_CHAIN][MAX_SGES];
	struct ibv_send_wr chain[MAX_CHAIN];
	int length = below(2) ? 1 : 1 + below(MAX_CHAIN), signalled = 0, receives = 0;

	for (int i = 0; i < length; i++) {
		struct ibv_send_wr *wr = &chain[i];

		*wr = invent(&pair->a, id++, lists[i]);
		wr->next = i + 1 < length ? wr + 1 : NULL;
		wr->send_flags |= wr->next ? 0 : IBV_SEND_SIGNALED;
		signalled += !!(wr->send_flags & IBV_SEND_SIGNALED);
		if (wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM ||
		    wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
			offer_receive(&pair->b, id++, receives++);
	}
	OK(post(&pair->a, chain));
	drain(pair->b.recv_cq, "receive", receives, pair->a.shape.type == IBV_QPT_UD);
	drain(pair->a.send_cq, "send", signalled, false);
}

static void run_pair(struct shape shape)
{
	uint64_t digest = 0;

	shape.cap.max_send_wr = MAX_CHAIN + below(100);
	shape.cap.max_recv_wr = MAX_CHAIN + below(100);
	shape.cap.max_send_sge = 1 + below(device.max_sge);
	shape.psn = (1 << 24) - 1 - below(1000);
	shape.mtu = IBV_MTU_256 + below(5);
	shape.cqe = 2 * MAX_CHAIN + below(100);
	asked = shape.cap;
	struct pair pair = make_pair(shape);

	for (int round = 0; round < ROUNDS; round++) {
		if (!below(50))
			OK(ibv_req_notify_cq(pair.b.recv_cq, below(2)));
		run_round(&pair);
	}
	destroy_end(&pair.a);
	destroy_end(&pair.b);
	for (int i = 0; i < HALF; i++)
		digest = digest * 31 + target[i];
	dprintf(STDOUT_FILENO, "memory target %016lx\n", digest);
}

int main(int count, char **arguments)
{
	struct shape shared = RC;

	CHECK(count == 2);
	seed = atoi(arguments[1]);
	control("trace", STDOUT_FILENO);
	open_device();
	run_pair(RC);
	run_pair(UD);
	shared.srq = make_srq(MAX_CHAIN + below(100));
	run_pair(shared);
	OK(ibv_destroy_srq(shared.srq));
	close_device();
	EQUAL(control("malformed", 0), 0);
}
