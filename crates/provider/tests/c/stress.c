/*
 * Threads post, poll, resize, break, reset and destroy at once. Every QP completes on both CQs,
 * half of them the other way round.
 *
 * A life of a QP lasts from its connection to its reset or destruction. No request may complete
 * twice, or after its life; and where a life is drained before it ends, none may be missing.
 */
#include "rig.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum {
	LANES = 4,
	LIVES = 480,
	REQUESTS_PER_LIFE = 256,
	LEAST_CQE = 1024,
	BATCH = 8,
	PATIENCE_SECONDS = 220,
};

static struct lane {
	/* Verbs lets no thread post while another resets or destroys. */
	pthread_rwlock_t lock;
	struct end end;
	unsigned life;
} lanes[LANES];

static struct life {
	atomic_uint posted, outstanding;
	/* The number of lives that had ended when this one did, or 0. */
	atomic_uint ended_as;
	atomic_bool broken;
	atomic_bool awaited[REQUESTS_PER_LIFE];
} lives[LANES + LIVES];

static struct ibv_cq *cqs[2];
static atomic_uint endings, successes, flushes, resizes;
static atomic_bool finished;

static unsigned dice(unsigned sides)
{
	static atomic_uint threads;
	static _Thread_local unsigned seed;

	seed = seed ?: ++threads;
	return rand_r(&seed) % sides;
}

static uint64_t *landing_place(uint64_t id)
{
	return (uint64_t *)target + id;
}

/* Each message is the number of its life. */
static int post_message(struct lane *lane, uint64_t id)
{
	uint64_t message = lane->life;
	struct ibv_sge sge = span(&message, sizeof(message));
	struct ibv_send_wr wr = request(&lane->end, IBV_WR_SEND, id, &sge, 1);

	wr.send_flags |= IBV_SEND_INLINE;
	return post(&lane->end, &wr);
}

static int post_bad_key(struct lane *lane, uint64_t id)
{
	struct ibv_sge sge = span(source, 1);
	struct ibv_send_wr wr = request(&lane->end, IBV_WR_RDMA_WRITE, id, &sge, 1);

	wr.wr.rdma.rkey++;
	return post(&lane->end, &wr);
}

static int post_room(struct lane *lane, uint64_t id)
{
	return post_receive(&lane->end, id, landing_place(id), sizeof(uint64_t));
}

static void post_counted(struct lane *lane, int (*post_one)(struct lane *, uint64_t))
{
	struct life *life = &lives[lane->life];
	unsigned nth = life->posted++;

	if (nth >= REQUESTS_PER_LIFE)
		return;
	life->awaited[nth] = true;
	life->outstanding++;
	int error = post_one(lane, lane->life * REQUESTS_PER_LIFE + nth);

	if (error) {
		EQUAL(error, ENOMEM);
		life->awaited[nth] = false;
		life->outstanding--;
	}
}

static void post_some(void)
{
	struct lane *lane = &lanes[dice(LANES)];

	if (pthread_rwlock_tryrdlock(&lane->lock))
		return;
	for (unsigned count = dice(BATCH); count--;) {
		post_counted(lane, post_room);
		post_counted(lane, post_message);
	}
	OK(pthread_rwlock_unlock(&lane->lock));
}

static void settle(const struct ibv_wc *wc, unsigned endings_before_poll)
{
	unsigned number = wc->wr_id / REQUESTS_PER_LIFE;

	CHECK(number < COUNT(lives));
	struct life *life = &lives[number];
	unsigned ended_as = life->ended_as;

	CHECK(!ended_as || ended_as > endings_before_poll);
	CHECK(atomic_exchange(&life->awaited[wc->wr_id % REQUESTS_PER_LIFE], false));
	if (wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV)
		EQUAL(*landing_place(wc->wr_id), number);
	CHECK(wc->status == IBV_WC_SUCCESS || life->broken);
	successes += wc->status == IBV_WC_SUCCESS;
	flushes += wc->status == IBV_WC_WR_FLUSH_ERR;
	life->outstanding--;
}

static void poll_some(void)
{
	for (size_t i = 0; i < COUNT(cqs); i++) {
		struct ibv_wc wcs[BATCH];
		unsigned before = endings;
		int count = ibv_poll_cq(cqs[i], 1 + dice(BATCH), wcs);

		CHECK(count >= 0);
		while (count--)
			settle(&wcs[count], before);
	}
}

static void resize_one(void)
{
	struct ibv_cq *cq = cqs[dice(2)];

	OK(ibv_resize_cq(cq, LEAST_CQE + dice(LEAST_CQE)));
	OK(ibv_req_notify_cq(cq, dice(2)));
	resizes++;
	usleep(500);
}

static void take_events(void)
{
	struct ibv_async_event event;

	while (!ibv_get_async_event(context, &event)) {
		CHECK(event.event_type != IBV_EVENT_CQ_ERR);
		ibv_ack_async_event(&event);
	}
	usleep(100);
}

/* Sleeping lets the others run sooner than yielding does, on a machine that is busy. */
static void pause_briefly(void)
{
	usleep(1);
}

static void *repeat(void *job)
{
	while (!finished) {
		((void (*)(void))job)();
		pause_briefly();
	}
	return NULL;
}

static void begin_life(struct lane *lane, unsigned life)
{
	struct end *end = &lane->end;

	if (!end->qp) {
		end->shape = RC;
		CHECK(end->qp = try_qp(&end->shape, cqs[life % 2], cqs[1 - life % 2]));
	}
	connect_end(end, end->qp->qp_num);
	lane->life = life;
}

static void break_life(struct lane *lane)
{
	lives[lane->life].broken = true;
	switch (dice(3)) {
	case 0:
		return move_to(lane->end.qp, IBV_QPS_ERR);
	case 1:
		return (void)control("fail_qp", lane->end.qp->qp_num);
	default:
		return post_counted(lane, post_bad_key);
	}
}

static void end_life(struct lane *lane, unsigned next)
{
	struct life *life = &lives[lane->life];

	for (unsigned enough = dice(REQUESTS_PER_LIFE / 2); life->posted < enough;)
		pause_briefly();
	if (dice(4))
		break_life(lane);
	pause_briefly();
	OK(pthread_rwlock_wrlock(&lane->lock));
	if (dice(2)) {
		life->broken = true;
		move_to(lane->end.qp, IBV_QPS_ERR);
		while (life->outstanding)
			pause_briefly();
	}
	if (dice(2)) {
		move_to(lane->end.qp, IBV_QPS_RESET);
	} else {
		OK(ibv_destroy_qp(lane->end.qp));
		lane->end.qp = NULL;
	}
	life->ended_as = ++endings;
	begin_life(lane, next);
	OK(pthread_rwlock_unlock(&lane->lock));
}

int main(void)
{
	void (*const jobs[])(void) = { post_some, post_some, post_some,	 poll_some,
				       poll_some, poll_some, resize_one, take_events };
	pthread_t threads[COUNT(jobs)];

	alarm(PATIENCE_SECONDS);
	open_device();
	OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	for (size_t i = 0; i < COUNT(cqs); i++)
		CHECK(cqs[i] = ibv_create_cq(context, LEAST_CQE, NULL, NULL, 0));
	for (unsigned i = 0; i < LANES; i++) {
		OK(pthread_rwlock_init(&lanes[i].lock, NULL));
		begin_life(&lanes[i], i);
	}
	for (size_t i = 0; i < COUNT(jobs); i++)
		OK(pthread_create(&threads[i], NULL, repeat, jobs[i]));
	for (unsigned life = LANES; life < COUNT(lives); life++) {
		control("omit_terminal", life > LIVES / 2);
		end_life(&lanes[dice(LANES)], life);
	}
	finished = true;
	for (size_t i = 0; i < COUNT(jobs); i++)
		OK(pthread_join(threads[i], NULL));

	printf("%u successes, %u flushes, %u resizes\n", successes, flushes, resizes);
	CHECK(successes && flushes && resizes);
	EQUAL(control("malformed", 0), 0);
	for (unsigned i = 0; i < LANES; i++)
		OK(ibv_destroy_qp(lanes[i].end.qp));
	for (size_t i = 0; i < COUNT(cqs); i++)
		OK(ibv_destroy_cq(cqs[i]));
	close_device();
	EQUAL(control("objects", 0), 0);
}
