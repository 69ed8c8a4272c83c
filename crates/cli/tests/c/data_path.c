/*
 * What the verbs calls cost: `data_path ROUNDS ROW...` prints each row's median. It needs
 * libplain_doorbells.so. The Rust layers have the same rows in benches/costs/rust.
 */
#include "rig.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

enum { BATCH = 256, CHAIN = 16, MESSAGE_BYTES = 64, SGES = 2, ID = 7, MOST_QPS = 1000 };
enum { CQ_DEPTH = 4 * BATCH, DEEP_CQ = 64 * CQ_DEPTH };
/* What a row needs besides one plain QP on a plain CQ. */
enum { SHARED = 1, BUILDER = 2, EXTENDED = 4, DATAGRAMS = 8 };

struct row {
	const char *name;
	/* Gives one round's figure. */
	double (*round)(const struct row *);
	void (*post)(void), (*poll)(void);
	int needs, qps, depth, cq_depth;
	/* A chain of sends is unsignalled writes, and then a signalled request with this opcode. */
	enum ibv_wr_opcode opcode;
	int send_flags, sges, chain;
};

/* The shim's way to have CQEs written. */
static bool (*complete)(uint32_t qp, bool receives, uint32_t count);
static struct ibv_cq *cq;
static struct ibv_cq_ex *extended_cq;
static struct ibv_srq *srq;
static struct end ends[MOST_QPS];
static struct ibv_sge sges[SGES];
static struct ibv_send_wr sends[CHAIN];
static struct ibv_recv_wr receives[CHAIN];
/* Of one round. */
static int doorbells, completions;
static int rounds, nth_round;
/* Gives the lengths a use. Only the poller touches this cache line. */
static struct { _Alignas(128) volatile uint64_t sum; } seen;

/* Callgrind finds these two by name. */
__attribute__((noipa)) static void on_the_clock(void (*work)(void))
{
	work();
	__asm__ volatile("");
}

__attribute__((noipa)) static void end_of_row(void)
{
}

static double nanoseconds(void (*work)(void))
{
	double start = now();

	on_the_clock(work);
	return (now() - start) * 1e9;
}

static inline void post_chains(int count)
{
	struct ibv_qp *qp = ends[0].qp;
	struct ibv_send_wr *bad;

	for (int i = 0; i < count; i++)
		OK(ibv_post_send(qp, sends, &bad));
}

static void post_sends(void)
{
	post_chains(doorbells);
}

static void post_half(void)
{
	post_chains(doorbells / 2);
}

static inline void build_writes(int per_doorbell)
{
	struct ibv_qp_ex *qp = ends[0].builder;

	for (int i = 0; i < BATCH; i += per_doorbell) {
		ibv_wr_start(qp);
		for (int nth = 1; nth <= per_doorbell; nth++) {
			qp->wr_id = nth == per_doorbell ? ID : 0;
			qp->wr_flags = nth == per_doorbell ? IBV_SEND_SIGNALED : 0;
			ibv_wr_rdma_write(qp, mr->rkey, (uintptr_t)target);
			ibv_wr_set_sge(qp, sges[0].lkey, sges[0].addr, sges[0].length);
		}
		OK(ibv_wr_complete(qp));
	}
}

static void build_singly(void)
{
	build_writes(1);
}

static void build_chains(void)
{
	build_writes(CHAIN);
}

static void post_receives(void)
{
	struct ibv_qp *qp = ends[0].qp;
	struct ibv_recv_wr *bad;

	for (int left = doorbells; left; left--)
		OK(srq ? ibv_post_srq_recv(srq, receives, &bad) : ibv_post_recv(qp, receives, &bad));
}

static inline void take(int count, int at_once)
{
	struct ibv_wc wcs[CHAIN];
	uint64_t sum = 0;

	for (int i = 0; i < count; i += at_once) {
		EQUAL(ibv_poll_cq(cq, at_once, wcs), at_once);
		for (int nth = 0; nth < at_once; nth++) {
			OK(wcs[nth].status);
			EQUAL(wcs[nth].wr_id, ID);
			sum += wcs[nth].byte_len;
		}
	}
	seen.sum = sum;
}

static void poll_one(void)
{
	take(1, 1);
}

static void poll_singly(void)
{
	take(BATCH, 1);
}

static void poll_batch(void)
{
	take(completions, CHAIN);
}

static void poll_empty(void)
{
	struct ibv_wc wcs[CHAIN];

	for (int i = 0; i < BATCH; i++)
		OK(ibv_poll_cq(cq, CHAIN, wcs));
}

static void poll_extended(void)
{
	struct ibv_poll_cq_attr attr = {};
	uint64_t sum = 0;

	for (int i = 0; i < BATCH; i += CHAIN) {
		for (int nth = 0; nth < CHAIN; nth++) {
			OK(nth ? ibv_next_poll(extended_cq) : ibv_start_poll(extended_cq, &attr));
			OK(extended_cq->status);
			EQUAL(extended_cq->wr_id, ID);
			sum += ibv_wc_read_byte_len(extended_cq);
		}
		ibv_end_poll(extended_cq);
	}
	seen.sum = sum;
}

static void complete_batch(const struct row *row)
{
	CHECK(complete(ends[0].qp->qp_num, row->post == post_receives, BATCH));
}

static double time_posts(const struct row *row)
{
	double time = nanoseconds(row->post);

	complete_batch(row);
	row->poll();
	return time / BATCH;
}

static double time_polls(const struct row *row)
{
	if (row->post) {
		row->post();
		complete_batch(row);
	}
	return nanoseconds(row->poll) / BATCH;
}

static void write_from(struct end *end)
{
	OK(post(end, sends));
	CHECK(complete(end->qp->qp_num, false, 1));
}

static double time_turns(const struct row *row)
{
	static unsigned turn;

	for (int i = 0; i < BATCH; i++)
		write_from(&ends[turn++ % row->qps]);
	return nanoseconds(row->poll) / BATCH;
}

static double time_lone_poll(const struct row *row)
{
	write_from(&ends[rand() % row->qps]);
	return nanoseconds(poll_one);
}

/* A barrier for two threads. It spins, since a sleeper would wake too late to overlap the other. */
static void attend(void)
{
	enum { SPINS = 100000 };
	static struct { _Alignas(128) atomic_uint arrivals; } meeting;
	unsigned both_here = (atomic_fetch_add(&meeting.arrivals, 1) | 1) + 1;

	for (unsigned spins = 0; meeting.arrivals < both_here; spins++)
		if (spins > SPINS)
			sched_yield();
}

static double other_time;

static void *work_beside(void *work)
{
	for (int i = 0; i < rounds; i++) {
		attend();
		other_time = nanoseconds(work);
		attend();
	}
	return NULL;
}

/* Runs both at once, and gives the sum of their times. The other thread lasts for all rounds. */
static double side_by_side(void (*mine)(void), void (*theirs)(void))
{
	static pthread_t other;

	if (nth_round == 0)
		OK(pthread_create(&other, NULL, work_beside, theirs));
	attend();
	double time = nanoseconds(mine);

	attend();
	if (nth_round == rounds - 1)
		OK(pthread_join(other, NULL));
	return time + other_time;
}

/* One thread posts a batch while the other polls the one before. */
static double time_two_threads(const struct row *row)
{
	if (nth_round == 0) {
		row->post();
		complete_batch(row);
	}
	double time = side_by_side(row->post, row->poll);

	complete_batch(row);
	if (nth_round == rounds - 1)
		row->poll();
	return time / BATCH;
}

static double time_two_posters(const struct row *row)
{
	double time = side_by_side(row->post, row->post);

	complete_batch(row);
	row->poll();
	return time / BATCH;
}

static void make_qp(const struct row *row, struct end *end)
{
	uint32_t depth = row->depth ?: BATCH;

	end->shape = row->needs & DATAGRAMS ? UD : RC;
	end->shape.cap = (struct ibv_qp_cap){ depth, srq ? 0 : depth, SGES, SGES, MESSAGE_BYTES };
	end->shape.srq = srq;
	end->shape.send_ops = row->needs & BUILDER ? IBV_QP_EX_WITH_RDMA_WRITE : 0;
	CHECK(end->qp = try_qp(&end->shape, cq, cq));
	if (row->needs & BUILDER)
		CHECK(end->builder = ibv_qp_to_qp_ex(end->qp));
	connect_end(end, end->qp->qp_num);
	/* Our poller learns of a new QP at its next poll. */
	CHECK(is_empty(cq));
}

static void destroy_qp(void)
{
	OK(ibv_destroy_qp(ends[0].qp));
}

static double time_destroy(const struct row *row)
{
	if (row->post) {
		row->post();
		complete_batch(row);
	}
	double time = nanoseconds(destroy_qp);

	make_qp(row, &ends[0]);
	return time;
}

static double mapped_kib(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	double pages;

	CHECK(file && fscanf(file, "%lf", &pages) == 1);
	fclose(file);
	return pages * getpagesize() / 1024;
}

/* By address space, which has the pages that a provider has yet to touch. */
static double weigh_qp(const struct row *row)
{
	double before = mapped_kib();

	for (int i = 1; i < MOST_QPS; i++)
		make_qp(row, &ends[i]);
	double after = mapped_kib();

	for (int i = 1; i < MOST_QPS; i++)
		OK(ibv_destroy_qp(ends[i].qp));
	return (after - before) / (MOST_QPS - 1);
}

#define IN_TURNS(count) \
	time_turns, .poll = poll_batch, .qps = count, .depth = (BATCH + count - 1) / count

#define POSTS(post) time_posts, post, poll_batch
#define POLLS(post) time_polls, post, poll_batch

static const struct row ROWS[] = {
	{ "post_write", POSTS(post_sends), .opcode = IBV_WR_RDMA_WRITE },
	{ "post_write_imm", POSTS(post_sends), .opcode = IBV_WR_RDMA_WRITE_WITH_IMM },
	{ "post_read", POSTS(post_sends), .opcode = IBV_WR_RDMA_READ },
	{ "post_fetch_add", POSTS(post_sends), .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD },
	{ "post_send_2_sges", POSTS(post_sends), .opcode = IBV_WR_SEND, .sges = 2 },
	{ "post_datagram", POSTS(post_sends), .opcode = IBV_WR_SEND, .needs = DATAGRAMS },
	{ "post_inline_64", POSTS(post_sends), .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE },
	{ "post_chain_16", POSTS(post_sends), .chain = CHAIN },
	{ "post_data_then_imm", POSTS(post_sends), .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .chain = 2 },
	{ "post_recv", POSTS(post_receives), .sges = 1 },
	{ "post_recv_2_sges", POSTS(post_receives), .sges = 2 },
	{ "post_recv_chain_16", POSTS(post_receives), .sges = 2, .chain = CHAIN },
	{ "post_srq_recv", POSTS(post_receives), .needs = SHARED },
	{ "poll_send_1", time_polls, post_sends, .poll = poll_singly },
	{ "poll_send_16", POLLS(post_sends), .chain = 1 },
	{ "poll_unsignaled", POLLS(post_sends), .chain = CHAIN },
	{ "poll_recv_16", POLLS(post_receives), .sges = 1 },
	{ "poll_srq_16", POLLS(post_receives), .needs = SHARED },
	{ "poll_empty", time_polls, .poll = poll_empty },
	{ "poll_1_qp", IN_TURNS(1) },
	{ "poll_100_qps", IN_TURNS(100) },
	{ "poll_1000_qps", IN_TURNS(1000) },
	{ "two_threads", time_two_threads, post_sends, poll_batch, .depth = 2 * BATCH },
	{ "two_posters", time_two_posters, post_half, .poll = poll_batch },
	{ "wr_write", POSTS(build_singly), .needs = BUILDER },
	{ "wr_chain_16", POSTS(build_chains), .needs = BUILDER, .chain = CHAIN },
	{ "poll_extended_16", time_polls, post_sends, poll_extended, .needs = EXTENDED },
	{ "lone_poll_1_qp", time_lone_poll, .qps = 1, .depth = CHAIN },
	{ "lone_poll_1000_qps", time_lone_poll, .qps = 1000, .depth = CHAIN },
	{ "destroy_idle", time_destroy, .cq_depth = CQ_DEPTH },
	{ "destroy_idle_deep", time_destroy, .cq_depth = DEEP_CQ },
	{ "destroy_busy", time_destroy, post_sends, .cq_depth = CQ_DEPTH },
	{ "destroy_busy_deep", time_destroy, post_sends, .cq_depth = DEEP_CQ },
	{ "qp_depth_16", weigh_qp, .depth = 16 },
	{ "qp_depth_256", weigh_qp, .depth = 256 },
	{ "qp_depth_1024", weigh_qp, .depth = 1024 },
};

static void make_queues(const struct row *row)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = row->cq_depth ?: CQ_DEPTH,
					    .wc_flags = IBV_WC_EX_WITH_BYTE_LEN };

	if (row->needs & EXTENDED) {
		CHECK(extended_cq = ibv_create_cq_ex(context, &attr));
		cq = ibv_cq_ex_to_cq(extended_cq);
	} else {
		CHECK(cq = ibv_create_cq(context, attr.cqe, NULL, NULL, 0));
	}
	srq = row->needs & SHARED ? make_srq(BATCH) : NULL;
	for (int i = 0; i < (row->qps ?: 1); i++)
		make_qp(row, &ends[i]);
}

static void destroy_queues(const struct row *row)
{
	for (int i = 0; i < (row->qps ?: 1); i++)
		OK(ibv_destroy_qp(ends[i].qp));
	if (ends[0].ah)
		OK(ibv_destroy_ah(ends[0].ah));
	ends[0].ah = NULL;
	if (srq)
		OK(ibv_destroy_srq(srq));
	OK(ibv_destroy_cq(cq));
}

static void make_requests(const struct row *row)
{
	int last = (row->chain ?: 1) - 1, count = row->sges ?: 1;

	for (int i = 0; i < SGES; i++)
		sges[i] = span(source + i * MESSAGE_BYTES, MESSAGE_BYTES);
	for (int i = 0; i <= last; i++) {
		sends[i] = request(&ends[0], i == last ? row->opcode : IBV_WR_RDMA_WRITE, ID, sges, count);
		sends[i].send_flags = i == last ? IBV_SEND_SIGNALED | row->send_flags : 0;
		sends[i].next = i == last ? NULL : &sends[i + 1];
		receives[i] = (struct ibv_recv_wr){ ID, i == last ? NULL : &receives[i + 1], sges, count };
	}
	doorbells = BATCH / (last + 1);
	completions = row->post == post_receives ? BATCH : doorbells;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(const struct row *row)
{
	double figures[rounds];

	make_queues(row);
	make_requests(row);
	for (nth_round = 0; nth_round < rounds; nth_round++)
		figures[nth_round] = row->round(row);
	CHECK(is_empty(cq));
	destroy_queues(row);
	end_of_row();
	qsort(figures, rounds, sizeof(*figures), compare);
	return figures[rounds / 2];
}

static const struct row *find(const char *name)
{
	for (size_t i = 0; i < COUNT(ROWS); i++)
		if (!strcmp(ROWS[i].name, name))
			return &ROWS[i];
	FAIL("there is no row %s", name);
}

int main(int argc, char **argv)
{
	CHECK(argc > 2 && (rounds = atoi(argv[1])) > 0);
	CHECK(!dlsym(RTLD_DEFAULT, "bnxt_re_software_doorbell"));
	CHECK(complete = dlsym(RTLD_DEFAULT, "bnxt_re_software_complete"));
	open_device();
	for (int i = 2; i < argc; i++)
		printf("%f\n", median(find(argv[i])));
	close_device();
}
