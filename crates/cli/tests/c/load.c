/* Heavy use, and peers that are busy, stopped or gone. The argument names one case. */
#include "rig.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* Codes of the ACK timeout. perftest's is 67 ms. */
enum { NO_TIMEOUT = 0, PERFTEST_TIMEOUT = 14, HOURS = 31 };

static int peer;
static pid_t child;

static struct shape rc_with_timeout(uint8_t timeout)
{
	struct shape shape = RC;

	shape.timeout = timeout;
	shape.mtu = IBV_MTU_4096;
	return shape;
}

/* Both processes call this, for one more QP between them. */
static struct end connect_another(struct shape shape)
{
	struct end end = make_end(shape);

	connect_end(&end, exchange(peer, end.qp->qp_num));
	return end;
}

static void post_rdma(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, uint32_t rkey)
{
	struct ibv_sge sge = span(source, length);
	struct ibv_send_wr wr = request(end, opcode, 1, &sge, 1);

	wr.wr.rdma.rkey = rkey;
	OK(post(end, &wr));
}

/* The child stops here, and dies with its parent. */
static void stop_child(void)
{
	if (!child) {
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		raise(SIGSTOP);
		pause();
	}
	EQUAL(waitpid(child, NULL, WUNTRACED), child);
}

static bool is_readable(int fd)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 60000) == 1;
}

static void busy_qps(void)
{
	static struct end ends[400];

	make_process_pair(RC, &peer, &child);
	uint32_t rkey = exchange(peer, mr->rkey);

	for (size_t i = 0; i < COUNT(ends); i++)
		ends[i] = connect_another(rc_with_timeout(PERFTEST_TIMEOUT));
	meet(peer);
	for (size_t i = 0; i < COUNT(ends); i++)
		post_rdma(&ends[i], i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, HALF, rkey);
	for (size_t i = 0; i < COUNT(ends); i++)
		SUCCEEDS(ends[i].send_cq, 1);
	meet(peer);
	if (child)
		join(child);
}

enum { LARGE_REGION = 256 << 20 };

static void *register_large(void *memory)
{
	return ibv_reg_mr(pd, memory, LARGE_REGION, ALL_ACCESS);
}

static bool is_resident(void *page)
{
	unsigned char state;

	OK(mincore(page, 1, &state));
	return state & 1;
}

/* A message must get through while a region's first page is there, and its last is not yet. */
static void traffic_during_registration(void)
{
	open_device();
	struct pair pair = make_pair(RC);

	OK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	for (int tries = 0; tries < 20; tries++) {
		uint8_t *memory = mmap(NULL, LARGE_REGION, PROT_READ | PROT_WRITE,
				       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		pthread_t thread;
		void *region;

		OK(pthread_create(&thread, NULL, register_large, memory));
		while (!is_resident(memory))
			usleep(100);
		round_trip(&pair, 8, 0);
		bool overtook = !is_resident(memory + LARGE_REGION - getpagesize());

		OK(pthread_join(thread, &region));
		OK(ibv_dereg_mr(region));
		OK(munmap(memory, LARGE_REGION));
		if (overtook)
			return;
	}
	FAIL("the adapter stands still while memory is registered");
}

static void stopped_peer(void)
{
	struct end patient = make_process_pair(rc_with_timeout(NO_TIMEOUT), &peer, &child);
	struct end datagrams = connect_another(UD), ends[4];
	uint32_t rkey = exchange(peer, mr->rkey);

	for (size_t i = 0; i < COUNT(ends); i++)
		ends[i] = connect_another(rc_with_timeout(PERFTEST_TIMEOUT));
	stop_child();
	/* This fills the link, and then stays first in line for it. */
	post_rdma(&patient, IBV_WR_RDMA_WRITE, HALF, rkey);
	for (size_t i = 0; i < COUNT(ends); i++)
		post_rdma(&ends[i], IBV_WR_RDMA_WRITE, HALF, rkey);
	struct pair others = make_pair(RC);
	struct end receiver = make_end(UD);

	round_trip(&others, HALF / 2, 0);
	connect_end(&receiver, 0);
	OK(post_receive(&receiver, 7, target, GRH + 8));
	for (int id = 0; id < 8; id++)
		OK(post_send(&datagrams, id, 1024, IBV_SEND_SIGNALED));
	datagrams.peer = receiver.qp->qp_num;
	OK(post_send(&datagrams, 8, 8, IBV_SEND_SIGNALED));
	expect_message(&receiver, 7, target, 8);
	for (size_t i = 0; i < COUNT(ends); i++)
		EXPECT(ends[i].send_cq, 1, IBV_WC_RETRY_EXC_ERR);

	CHECK(is_empty(patient.send_cq));
	OK(kill(child, SIGCONT));
	SUCCEEDS(patient.send_cq, 1);
	OK(kill(child, SIGKILL));
}

/* The receiver ends as soon as it learns of the message: by an event, or by watching its memory. */
static void leave_on_arrival(struct end *end, bool watches, void (*leave)(int))
{
	OK(post_receive(end, 1, target, 8));
	OK(ibv_req_notify_cq(end->recv_cq, 0));
	meet(peer);
	if (watches)
		while (!((volatile uint8_t *)target)[7])
			;
	else
		CHECK(is_readable(end->shape.channel->fd));
	leave(0);
}

static void receiver_exits(void)
{
	for (int round = 0; round < 40; round++) {
		struct shape shape = rc_with_timeout(PERFTEST_TIMEOUT);

		make_process_pair(shape, &peer, &child);
		CHECK(shape.channel = ibv_create_comp_channel(context));
		struct end end = connect_another(shape);

		if (!child)
			leave_on_arrival(&end, round % 2, round % 4 < 2 ? exit : _exit);
		meet(peer);
		OK(post_send(&end, 1, 8, IBV_SEND_SIGNALED));
		join(child);
		SUCCEEDS(end.send_cq, 1);
		OK(close(peer));
		OK(munmap(source, 2 * HALF));
	}
}

/* A CQ that has one unread event on `channel`, and no QP. */
static struct ibv_cq *cq_with_event(struct ibv_comp_channel *channel)
{
	struct shape shape = RC;

	shape.channel = channel;
	shape.cqe = 4;
	struct end end = make_end(shape);

	connect_end(&end, end.qp->qp_num);
	OK(ibv_req_notify_cq(end.recv_cq, 0));
	OK(post_receive(&end, 1, target, 8));
	OK(post_send(&end, 1, 8, IBV_SEND_SIGNALED));
	SUCCEEDS(end.recv_cq, 1);
	OK(ibv_destroy_qp(end.qp));
	OK(ibv_destroy_cq(end.send_cq));
	return end.recv_cq;
}

static void destroy_at_descriptor_limit(void)
{
	open_device();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *doomed = cq_with_event(channel), *kept = cq_with_event(channel), *woken;
	void *unused;

	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 512, 512 }));
	for (int i = 0; i < 512; i++)
		(void)!dup(STDERR_FILENO);
	CHECK(!ibv_create_comp_channel(context) && errno == EMFILE);
	OK(ibv_destroy_cq(doomed));
	OK(ibv_get_cq_event(channel, &woken, &unused));
	CHECK(woken == kept);
}

static int open_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void channel_descriptors(void)
{
	struct ibv_cq *cqs[100];

	open_device();
	int before = open_descriptors();

	for (size_t i = 0; i < COUNT(cqs); i++)
		cqs[i] = cq_with_event(ibv_create_comp_channel(context));
	EQUAL(open_descriptors() - before, 2 * COUNT(cqs));
	for (size_t i = 0; i < COUNT(cqs); i++) {
		struct ibv_comp_channel *channel = cqs[i]->channel;

		OK(ibv_destroy_cq(cqs[i]));
		OK(ibv_destroy_comp_channel(channel));
	}
	EQUAL(open_descriptors(), before);
}

/* Growth. callgrind counts each call of `measured`: first for some objects, then for ten times as many. */

enum { MOST = 1500 };
static struct end many[MOST];
static struct ibv_cq *cqs[MOST];

__attribute__((noipa)) void measured(void (*step)(int), int count)
{
	for (int i = 0; i < count; i++)
		step(i);
}

static void add_channel(int i)
{
	CHECK(cqs[i] = ibv_create_cq(context, 4, NULL, ibv_create_comp_channel(context), 0));
	CHECK(cqs[i]->channel);
}

static void channels(int count)
{
	measured(add_channel, count);
}

static void add_pd(int i)
{
	if (!ibv_alloc_pd(context))
		FAIL("PD %d is refused", i);
}

static void pds(int count)
{
	measured(add_pd, count);
}

static void destroy_cq(int i)
{
	OK(ibv_destroy_cq(cqs[i]));
}

static void unread_events(int count)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);

	for (int i = 0; i < count; i++)
		cqs[i] = cq_with_event(channel);
	measured(destroy_cq, count);
}

static void post_write(int i)
{
	post_rdma(&many[i], IBV_WR_RDMA_WRITE, 8, 0);
}

static void post_on_many(int count, uint8_t timeout, uint32_t destination)
{
	struct shape shape = rc_with_timeout(timeout);

	shape.cqe = 4;
	for (int i = 0; i < count; i++) {
		many[i] = make_end(shape);
		connect_end(&many[i], destination);
	}
	measured(post_write, count);
}

/* No QP has this number, so each request waits for its timer. */
static void timers(int count)
{
	post_on_many(count, HOURS, 0xfffff);
}

static struct end to_stopped_peer;

static void waiting_qps(int count)
{
	post_on_many(count, NO_TIMEOUT, to_stopped_peer.peer);
}

static struct ibv_cq *shared_cq;

static void share_a_cq(int count)
{
	CHECK(shared_cq = ibv_create_cq(context, 8 * count, NULL, NULL, 0));
	for (int i = 0; i < count; i++) {
		many[i] = (struct end){ .shape = RC };
		CHECK(many[i].qp = try_qp(&many[i].shape, shared_cq, shared_cq));
		connect_end(&many[i], many[i].qp->qp_num);
	}
}

static void poll_in_vain(int i)
{
	if (ibv_poll_cq(shared_cq, 1, &(struct ibv_wc){}))
		FAIL("poll %d finds something", i);
}

static void failed_qps(int count)
{
	share_a_cq(count);
	for (int i = 0; i < count; i++)
		move_to(many[i].qp, IBV_QPS_ERR);
	poll_in_vain(0);
	measured(poll_in_vain, count);
}

static void destroy_qp(int i)
{
	OK(ibv_destroy_qp(many[i].qp));
}

static void unpolled_completions(int count)
{
	share_a_cq(count);
	for (int i = 0; i < 4 * count; i++)
		post_rdma(&many[i % count], IBV_WR_RDMA_WRITE, 8, mr->rkey);
	measured(destroy_qp, count);
}

static void growth(void)
{
	const struct { const char *name; void (*run)(int); int most; } rows[] = {
		{ "channels", channels, 350 }, { "PDs", pds, MOST }, { "unread events", unread_events, MOST },
		{ "failed QPs", failed_qps, 500 }, { "unpolled completions", unpolled_completions, 500 },
		{ "timers", timers, 500 }, { "waiting QPs", waiting_qps, 500 },
	};

	to_stopped_peer = make_process_pair(rc_with_timeout(NO_TIMEOUT), &peer, &child);
	stop_child();
	post_rdma(&to_stopped_peer, IBV_WR_RDMA_WRITE, HALF, 0);
	for (size_t i = 0; i < COUNT(rows); i++) {
		puts(rows[i].name);
		rows[i].run(rows[i].most / 10);
		rows[i].run(rows[i].most);
	}
	OK(kill(child, SIGKILL));
}

int main(int count, char **arguments)
{
#define CASE(name) { #name, name }
	const struct { const char *name; void (*run)(void); } cases[] = {
		CASE(busy_qps), CASE(traffic_during_registration), CASE(stopped_peer),
		CASE(receiver_exits), CASE(destroy_at_descriptor_limit), CASE(channel_descriptors),
		CASE(growth),
	};

	for (size_t i = 0; count == 2 && i < COUNT(cases); i++) {
		if (!strcmp(arguments[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	FAIL("no such case");
}
