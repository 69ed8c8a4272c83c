/* The adapter between two processes, beside TCP over loopback, by the same two loops. */
#include "rig.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <unistd.h>

enum {
	SMALL = 64,
	LARGE = 64 << 10,
	/* Every transport cycles through this many large buffers. */
	WINDOW = HALF / LARGE,
	WARM_UP = 2000,
	ROUND_TRIPS = 20000,
	MESSAGES = 10000,
	RUNS = 5,
};

struct transport {
	const char *name;
	void (*send)(uint32_t length);
	void (*receive)(uint32_t length);
	double latencies[RUNS * ROUND_TRIPS], rates[RUNS];
};

static struct end end;
static int stream;
static uint64_t sent, retired, received;

static void rdma_send(uint32_t length)
{
	struct ibv_sge sge = span(source + sent % WINDOW * LARGE, length);
	struct ibv_send_wr wr = request(&end, IBV_WR_SEND, sent, &sge, 1);

	if (sent++ - retired == WINDOW)
		SUCCEEDS(end.send_cq, retired++);
	OK(post(&end, &wr));
}

static void rdma_offer(uint64_t id)
{
	OK(post_receive(&end, id, target + id % WINDOW * LARGE, LARGE));
}

static void rdma_receive(uint32_t length)
{
	EQUAL(SUCCEEDS(end.recv_cq, received).byte_len, length);
	rdma_offer(received++ + end.shape.cap.max_recv_wr);
}

static void tcp_send(uint32_t length)
{
	static unsigned count;

	EQUAL(write(stream, source + count++ % WINDOW * LARGE, length), length);
}

static void tcp_read(uint32_t length, int flags)
{
	static unsigned count;
	uint8_t *buffer = target + count++ % WINDOW * LARGE;

	for (uint32_t done = 0; done < length;) {
		ssize_t got = recv(stream, buffer + done, length - done, flags);

		CHECK(got > 0 || (got < 0 && errno == EAGAIN));
		done += got > 0 ? got : 0;
	}
}

static void tcp_receive_blocking(uint32_t length)
{
	tcp_read(length, 0);
}

static void tcp_receive_spinning(uint32_t length)
{
	tcp_read(length, MSG_DONTWAIT);
}

static struct transport transports[] = {
	{ .name = "software adapter", rdma_send, rdma_receive },
	{ .name = "TCP, blocking", tcp_send, tcp_receive_blocking },
	{ .name = "TCP, spinning", tcp_send, tcp_receive_spinning },
};

static void lead(struct transport *transport, int run)
{
	for (int i = -WARM_UP; i < ROUND_TRIPS; i++) {
		double start = now();

		transport->send(SMALL);
		transport->receive(SMALL);
		if (i >= 0)
			transport->latencies[run * ROUND_TRIPS + i] = (now() - start) / 2 * 1e6;
	}
	double start = now();

	for (int i = 0; i < MESSAGES; i++)
		transport->send(LARGE);
	transport->receive(SMALL);
	transport->rates[run] = (double)MESSAGES * LARGE / (now() - start) / 1e9;
}

static void follow(struct transport *transport)
{
	for (int i = -WARM_UP; i < ROUND_TRIPS; i++) {
		transport->receive(SMALL);
		transport->send(SMALL);
	}
	for (int i = 0; i < MESSAGES; i++)
		transport->receive(LARGE);
	transport->send(SMALL);
}

static int ascending(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void report(void)
{
	enum { SAMPLES = RUNS * ROUND_TRIPS };
	double best_rate = 0, best_median = 1e9;

	printf("%-18s %12s %12s %12s %12s\n", "", "64 KiB, GB/s", "median, us", "mean, us", "99%, us");
	for (struct transport *t = transports; t < transports + COUNT(transports); t++) {
		double sum = 0;

		qsort(t->latencies, SAMPLES, sizeof(double), ascending);
		qsort(t->rates, RUNS, sizeof(double), ascending);
		for (int i = 0; i < SAMPLES; i++)
			sum += t->latencies[i];
		double rate = t->rates[RUNS / 2], median = t->latencies[SAMPLES / 2];

		printf("%-18s %12.2f %12.2f %12.2f %12.2f\n", t->name, rate, median, sum / SAMPLES,
		       t->latencies[SAMPLES / 100 * 99]);
		if (t != transports) {
			best_rate = rate > best_rate ? rate : best_rate;
			best_median = median < best_median ? median : best_median;
		}
	}
	printf("Against TCP's best: %.2f times the bandwidth, %.2f times the median latency\n",
	       transports->rates[RUNS / 2] / best_rate,
	       transports->latencies[SAMPLES / 2] / best_median);
}

static void connect_streams(int streams[2])
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	socklen_t length = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	OK(bind(listener, &address, length));
	OK(listen(listener, 1));
	OK(getsockname(listener, &address, &length));
	streams[0] = socket(AF_INET, SOCK_STREAM, 0);
	OK(connect(streams[0], &address, length));
	streams[1] = accept(listener, NULL, NULL);
	for (int i = 0; i < 2; i++)
		OK(setsockopt(streams[i], IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	close(listener);
}

int main(void)
{
	struct shape shape = RC;
	int streams[2], peer;
	pid_t child;

	connect_streams(streams);
	shape.mtu = IBV_MTU_4096;
	shape.cap.max_send_wr = WINDOW;
	shape.cap.max_recv_wr = 4 * WINDOW;
	end = make_process_pair(shape, &peer, &child);
	stream = streams[!child];
	close(streams[!!child]);
	for (uint32_t id = 0; id < end.shape.cap.max_recv_wr; id++)
		rdma_offer(id);
	for (int run = 0; run < RUNS; run++) {
		for (size_t i = 0; i < COUNT(transports); i++) {
			meet(peer);
			child ? lead(&transports[i], run) : follow(&transports[i]);
		}
	}
	if (child) {
		join(child);
		report();
	}
}
