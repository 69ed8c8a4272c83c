/* What only the real driver can be asked: page tables, its removal, the link, and a second machine. */
#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, TCP_PORT = 18000, PATIENCE_MS = 120000 };

static void await_event(enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		EQUAL(poll(&(struct pollfd){ .fd = context->async_fd, .events = POLLIN }, 1, PATIENCE_MS), 1);
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
}

static void transfer(struct end *end, enum ibv_wr_opcode opcode, void *local, uint32_t length,
		     uint64_t remote, uint32_t rkey)
{
	struct ibv_sge sge = span(local, length);
	struct ibv_send_wr wr = request(end, opcode, length, &sge, 1);

	wr.wr.rdma.remote_addr = remote;
	wr.wr.rdma.rkey = rkey;
	OK(post(end, &wr));
	SUCCEEDS(end->send_cq, length);
}

/* Writes and reads a region that starts inside a page, piece by piece up to its last byte. */
static void cover_region(struct end *end, size_t mapped, int flags)
{
	enum { START = 123, PIECE = 300001 };
	uint8_t *pages = mmap(NULL, mapped, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	size_t length = mapped - START - 1;

	CHECK(pages != MAP_FAILED);
	if (!flags)
		OK(madvise(pages, mapped, MADV_NOHUGEPAGE));
	struct ibv_mr *region = ibv_reg_mr(pd, pages + START, length, ALL_ACCESS);

	CHECK(region);
	for (size_t done = 0; done < length; done += PIECE) {
		uint8_t *at = pages + START + done;
		uint32_t piece = length - done < PIECE ? length - done : PIECE;

		transfer(end, IBV_WR_RDMA_WRITE, source, piece, (uintptr_t)at, region->rkey);
		OK(memcmp(at, source, piece));
		memset(target, 0, piece);
		transfer(end, IBV_WR_RDMA_READ, target, piece, (uintptr_t)at, region->rkey);
		OK(memcmp(target, source, piece));
	}
	CHECK(!pages[START - 1] && !pages[mapped - 1]);
	OK(ibv_dereg_mr(region));
	OK(munmap(pages, mapped));
}

static void page_tables(void)
{
	struct pair pair = make_pair(RC);
	struct shape deepest = RC;

	/* No table, one table, and a directory of them. */
	cover_region(&pair.a, PAGE, 0);
	cover_region(&pair.a, 512 * PAGE, 0);
	cover_region(&pair.a, 1300 * PAGE, 0);
	cover_region(&pair.a, HUGE_PAGE, MAP_HUGETLB);
	cover_region(&pair.a, 3 * HUGE_PAGE, MAP_HUGETLB);

	/* On P5 these rings need directories too. */
	deepest.cap.max_send_wr = deepest.cap.max_recv_wr = device.max_qp_wr;
	pair = make_pair(deepest);
	for (int i = 0; i < device.max_qp_wr + 200; i++)
		round_trip(&pair, 1 + i % 96, i % 2 ? IBV_SEND_INLINE : 0);
}

static atomic_uint writes;
static atomic_bool removed;

static void *write_until_removed(void *argument)
{
	struct end *end = argument;
	struct ibv_sge sge = span(source, 8192);
	struct ibv_send_wr wr = request(end, IBV_WR_RDMA_WRITE, 0, &sge, 1), *bad;
	struct ibv_wc wc;

	while (!removed) {
		ibv_post_send(end->qp, &wr, &bad);
		if (ibv_poll_cq(end->send_cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS)
			writes++;
	}
	return NULL;
}

static bool is_linux_6_1(void)
{
	struct utsname kernel;

	OK(uname(&kernel));
	return !strncmp(kernel.release, "6.1.", 4);
}

static void removal(void)
{
	struct pair pair = make_pair(RC);
	pthread_t writer;

	OK(pthread_create(&writer, NULL, write_until_removed, &pair.a));
	while (writes < 100)
		usleep(1000);
	if (is_linux_6_1()) {
		/* Its driver cannot take a device from a program, so the module stays and traffic goes on. */
		CHECK(system("rmmod bnxt_re"));
		for (writes = 0; writes < 100;)
			usleep(1000);
		removed = true;
		OK(pthread_join(writer, NULL));
		return;
	}
	OK(system("rmmod bnxt_re"));
	await_event(IBV_EVENT_DEVICE_FATAL);
	removed = true;
	OK(pthread_join(writer, NULL));
	errno = 0;
	CHECK(!ibv_alloc_pd(context) && errno == EIO);
	ibv_close_device(context);
}

static void link_flap(void)
{
	struct pair pair = make_pair(RC);
	/* That release fails every QP, and says nothing of the port. */
	bool fails_qps = is_linux_6_1();

	if (fails_qps)
		OK(post_receive(&pair.b, 1, target, 8));
	OK(system("ip link set eth0 down"));
	await_event(fails_qps ? IBV_EVENT_QP_FATAL : IBV_EVENT_PORT_ERR);
	OK(system("ip link set eth0 up"));
	await_event(IBV_EVENT_PORT_ACTIVE);
	if (fails_qps)
		EQUAL(next_completion(pair.b.recv_cq).status, IBV_WC_WR_FLUSH_ERR);
	else
		round_trip(&pair, 5000, 0);
}

/* Connects a QP to the other guest's, over a TCP connection that stays open. */
static struct end connect_over(int tcp)
{
	struct end end = make_end(RC);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = ALL_ACCESS,
		.path_mtu = IBV_MTU_1024, .timeout = 14, .retry_cnt = 7,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .sgid_index = gid_index, .hop_limit = 64 } },
	};
	union ibv_gid *gid = &attr.ah_attr.grh.dgid;

	OK(ibv_query_gid(context, PORT, gid_index, gid));
	gid->raw[15] = exchange(tcp, gid->raw[15]);
	attr.dest_qp_num = exchange(tcp, end.qp->qp_num);
	OK(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	OK(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			 IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT |
			 IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
	return end;
}

/* Each guest writes its `source` to the other's `target`, which is at the same address. */
static void write_both_ways(int tcp)
{
	struct end end = connect_over(tcp);
	uint32_t rkey = exchange(tcp, mr->rkey);

	transfer(&end, IBV_WR_RDMA_WRITE, source, HALF, (uintptr_t)target, rkey);
	meet(tcp);
	OK(memcmp(target, source, HALF));
}

static struct sockaddr_in first_guest(void)
{
	return (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(TCP_PORT),
				     .sin_addr.s_addr = inet_addr("192.0.2.1") };
}

static void write_server(void)
{
	struct sockaddr_in address = first_guest();
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	OK(bind(listener, &address, sizeof(address)));
	OK(listen(listener, 1));
	write_both_ways(accept(listener, NULL, NULL));
}

static void write_client(void)
{
	struct sockaddr_in address = first_guest();
	int tcp = socket(AF_INET, SOCK_STREAM, 0);

	OK(connect(tcp, &address, sizeof(address)));
	write_both_ways(tcp);
}

int main(int count, char **arguments)
{
#define CASE(name) { #name, name }
	const struct { const char *name; void (*run)(void); } cases[] = {
		CASE(page_tables), CASE(removal), CASE(link_flap), CASE(write_server), CASE(write_client),
	};

	for (size_t i = 0; count == 2 && i < COUNT(cases); i++)
		if (!strcmp(arguments[1], cases[i].name))
			return open_device(), cases[i].run(), 0;
	FAIL("name a case");
}
