/*
 * Two processes send and read at each other, and one is killed with its queues full. The other
 * gets every request back in order: good ones, then one error, then flushes.
 */
#include "rig.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	DEPTH = 8,
	LENGTH = HALF / (DEPTH + 1),
	SENDS_BEFORE_KILL = 40,
	/* About two seconds, with the retries. */
	TIMEOUT = 16,
	PATIENCE_SECONDS = 200,
};

struct queue {
	uint64_t posted, completed;
	bool failed;
};

static uint8_t *landing_place(uint64_t id)
{
	return target + id % DEPTH * LENGTH;
}

static void fill(struct end *end, struct queue *sends, struct queue *receives)
{
	for (; receives->posted < receives->completed + DEPTH; receives->posted++) {
		memset(landing_place(receives->posted), 0, LENGTH);
		OK(post_receive(end, receives->posted, landing_place(receives->posted), LENGTH));
	}
	for (; sends->posted < sends->completed + DEPTH; sends->posted++) {
		bool read = sends->posted % 2;
		struct ibv_sge sge = span(read ? target + DEPTH * LENGTH : source, LENGTH);
		struct ibv_send_wr wr =
			request(end, read ? IBV_WR_RDMA_READ : IBV_WR_SEND, sends->posted, &sge, 1);

		OK(post(end, &wr));
	}
}

static void take(struct ibv_cq *cq, struct queue *queue, enum ibv_wc_status first_error)
{
	struct ibv_wc wc;

	if (!ibv_poll_cq(cq, 1, &wc))
		return;
	EQUAL(wc.wr_id, queue->completed++);
	if (queue->failed || wc.status != IBV_WC_SUCCESS) {
		EQUAL(wc.status, queue->failed ? IBV_WC_WR_FLUSH_ERR : first_error);
		queue->failed = true;
	} else if (wc.opcode == IBV_WC_RECV) {
		OK(memcmp(landing_place(wc.wr_id), source, LENGTH));
	}
}

int main(void)
{
	struct shape shape = RC;
	struct queue sends = {}, receives = {};
	int socket;
	pid_t child;

	shape.timeout = TIMEOUT;
	struct end end = make_process_pair(shape, &socket, &child);

	alarm(PATIENCE_SECONDS);
	while (!sends.failed || sends.completed < sends.posted ||
	       receives.completed < receives.posted) {
		if (!sends.failed && !receives.failed)
			fill(&end, &sends, &receives);
		if (child && sends.completed >= SENDS_BEFORE_KILL && receives.completed) {
			CHECK(!sends.failed);
			OK(kill(child, SIGKILL));
			EQUAL(waitpid(child, NULL, 0), child);
			child = 0;
		}
		take(end.send_cq, &sends, IBV_WC_RETRY_EXC_ERR);
		take(end.recv_cq, &receives, IBV_WC_WR_FLUSH_ERR);
	}
	CHECK(!child && receives.failed);

	move_to(end.qp, IBV_QPS_RESET);
	struct pair pair = { end, make_end(RC) };

	connect_end(&pair.a, pair.b.qp->qp_num);
	connect_end(&pair.b, pair.a.qp->qp_num);
	round_trip(&pair, LENGTH, 0);
	destroy_end(&pair.a);
	destroy_end(&pair.b);
	close_device();
}
