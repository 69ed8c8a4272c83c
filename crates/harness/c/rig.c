#include "rig.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Only a hang takes this many seconds, however loaded the machine. */
enum { PATIENCE = 60 };
#ifdef __SANITIZE_ADDRESS__
/* Above its shadow memory. */
#define REGION_ADDRESS ((void *)0x300000000000)
#else
#define REGION_ADDRESS ((void *)0x7000000000)
#endif

struct ibv_context *context;
struct ibv_device_attr device;
struct ibv_pd *pd;
struct ibv_mr *mr;
uint8_t *source, *target;
int gid_index;

#define DEFAULTS \
	.cap = { .max_send_wr = 16, .max_recv_wr = 16, .max_send_sge = 2, .max_recv_sge = 2, \
		 .max_inline_data = 96 }, \
	.mtu = IBV_MTU_1024, .timeout = 18
const struct shape RC = { .type = IBV_QPT_RC, DEFAULTS }, UD = { .type = IBV_QPT_UD, DEFAULTS };

void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	CHECK(devices && devices[0]);
	CHECK(context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	OK(ibv_query_device(context, &device));
	CHECK(pd = ibv_alloc_pd(context));
	source = mmap(REGION_ADDRESS, 2 * HALF, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(source == REGION_ADDRESS);
	target = source + HALF;
	for (unsigned i = 0; i < HALF; i++)
		source[i] = i % 251 + 1;
	CHECK(mr = ibv_reg_mr(pd, source, 2 * HALF, ALL_ACCESS));
}

void close_device(void)
{
	OK(ibv_dereg_mr(mr));
	OK(munmap(source, 2 * HALF));
	OK(ibv_dealloc_pd(pd));
	OK(ibv_close_device(context));
}

bool chip_is(const char *generation)
{
	return !strncmp(getenv("BNXT_RE_INTERNAL_CHIP"), generation, strlen(generation));
}

long control(const char *name, uint32_t argument)
{
	long (*function)(const char *, uint32_t) = dlsym(RTLD_DEFAULT, "bnxt_re_software_control");
	long result = function ? function(name, argument) : -1;

	if (result < 0)
		FAIL("the adapter has no control %s", name);
	return result;
}

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

struct ibv_qp *try_qp(struct shape *shape, struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = send_cq,
		.recv_cq = recv_cq,
		.srq = shape->srq,
		.cap = shape->cap,
		.qp_type = shape->type,
		.comp_mask = IBV_QP_INIT_ATTR_PD |
			     (shape->send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = pd,
		.send_ops_flags = shape->send_ops,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(context, &attr);

	shape->cap = attr.cap;
	return qp;
}

struct end make_end(struct shape shape)
{
	struct end end = { .shape = shape };
	int cqe = shape.cqe ?: (int)(shape.cap.max_send_wr + shape.cap.max_recv_wr) + 1024;

	CHECK(end.send_cq = ibv_create_cq(context, cqe, NULL, NULL, 0));
	CHECK(end.recv_cq = ibv_create_cq(context, cqe, NULL, shape.channel, 0));
	CHECK(end.qp = try_qp(&end.shape, end.send_cq, end.recv_cq));
	if (shape.send_ops)
		CHECK(end.builder = ibv_qp_to_qp_ex(end.qp));
	return end;
}

void connect_end(struct end *end, uint32_t peer)
{
	bool rc = end->shape.type == IBV_QPT_RC;
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qkey = QKEY,
		.qp_access_flags = ALL_ACCESS,
		.path_mtu = end->shape.mtu,
		.dest_qp_num = peer,
		.rq_psn = end->shape.psn,
		.sq_psn = end->shape.psn,
		.max_dest_rd_atomic = 16,
		.max_rd_atomic = 16,
		.min_rnr_timer = 1,
		.timeout = end->shape.timeout,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .sgid_index = gid_index, .hop_limit = 64 } },
	};
	const struct { enum ibv_qp_state state; int rc, ud; } steps[] = {
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		  IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY },
		{ IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, 0 },
		{ IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_SQ_PSN },
	};

	OK(ibv_query_gid(context, PORT, gid_index, &attr.ah_attr.grh.dgid));
	if (end->shape.destination.global.interface_id)
		attr.ah_attr.grh.dgid = end->shape.destination;
	for (size_t i = 0; i < COUNT(steps); i++) {
		attr.qp_state = steps[i].state;
		OK(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | (rc ? steps[i].rc : steps[i].ud)));
	}
	if (!rc && !end->ah)
		CHECK(end->ah = ibv_create_ah(pd, &attr.ah_attr));
	end->peer = peer;
}

void destroy_end(struct end *end)
{
	OK(ibv_destroy_qp(end->qp));
	if (end->ah)
		OK(ibv_destroy_ah(end->ah));
	OK(ibv_destroy_cq(end->send_cq));
	OK(ibv_destroy_cq(end->recv_cq));
}

struct pair make_pair(struct shape shape)
{
	struct pair pair;

	pair.b = make_end(shape);
	shape.srq = NULL;
	pair.a = make_end(shape);
	connect_end(&pair.a, pair.b.qp->qp_num);
	connect_end(&pair.b, pair.a.qp->qp_num);
	return pair;
}

uint32_t exchange(int socket, uint32_t value)
{
	EQUAL(write(socket, &value, sizeof(value)), sizeof(value));
	EQUAL(read(socket, &value, sizeof(value)), sizeof(value));
	return value;
}

void meet(int socket)
{
	exchange(socket, 0);
}

struct end make_process_pair(struct shape shape, int *socket, pid_t *child)
{
	int sockets[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	fflush(stdout);
	CHECK((*child = fork()) >= 0);
	*socket = sockets[!*child];
	close(sockets[!!*child]);
	open_device();
	struct end end = make_end(shape);

	connect_end(&end, exchange(*socket, end.qp->qp_num));
	meet(*socket);
	return end;
}

void join(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	OK(status);
}

struct ibv_srq *make_srq(uint32_t depth)
{
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = depth, .max_sge = 2 } };
	struct ibv_srq *srq = ibv_create_srq(pd, &attr);

	CHECK(srq);
	return srq;
}

void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
}

struct ibv_sge span(void *address, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)address, length, mr->lkey };
}

struct ibv_send_wr request(struct end *end, enum ibv_wr_opcode opcode, uint64_t id,
			   struct ibv_sge *list, int count)
{
	struct ibv_send_wr wr = { .wr_id = id, .sg_list = list, .num_sge = count,
				  .opcode = opcode, .send_flags = IBV_SEND_SIGNALED };

	if (end->shape.type == IBV_QPT_UD) {
		wr.wr.ud.ah = end->ah;
		wr.wr.ud.remote_qpn = end->peer;
		wr.wr.ud.remote_qkey = QKEY;
	} else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		wr.wr.atomic.remote_addr = (uintptr_t)target;
		wr.wr.atomic.rkey = mr->rkey;
	} else {
		wr.wr.rdma.remote_addr = (uintptr_t)target;
		wr.wr.rdma.rkey = mr->rkey;
	}
	return wr;
}

int post(struct end *end, struct ibv_send_wr *wr)
{
	struct ibv_send_wr *bad = NULL;
	int error = ibv_post_send(end->qp, wr, &bad);

	CHECK(!error || bad == wr);
	return error;
}

int post_send(struct end *end, uint64_t id, uint32_t length, unsigned flags)
{
	struct ibv_sge sge = span(source, length);
	struct ibv_send_wr wr = request(end, IBV_WR_SEND, id, &sge, 1);

	wr.send_flags = flags;
	return post(end, &wr);
}

int post_receive(struct end *end, uint64_t id, void *address, uint32_t length)
{
	struct ibv_sge sge = span(address, length);
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = !!address }, *bad = NULL;
	int error = end->shape.srq ? ibv_post_srq_recv(end->shape.srq, &wr, &bad) :
				     ibv_post_recv(end->qp, &wr, &bad);

	CHECK(!error || bad == &wr);
	return error;
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	double deadline = 0;
	int count;

	for (unsigned tries = 1; !(count = ibv_poll_cq(cq, 1, &wc)); tries++) {
		if (tries % 4096)
			continue;
		deadline = deadline ?: now() + PATIENCE;
		if (now() > deadline)
			FAIL("no completion came");
	}
	EQUAL(count, 1);
	return wc;
}

struct ibv_wc expect_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
			enum ibv_wc_status status)
{
	struct ibv_wc wc = next_completion(cq);

	if (wc.wr_id != id || wc.status != status)
		FAIL("%s:%d: got request %lu with \"%s\", not %lu with \"%s\"", file, line, wc.wr_id,
		     ibv_wc_status_str(wc.status), id, ibv_wc_status_str(status));
	return wc;
}

bool is_empty(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	return !ibv_poll_cq(cq, 1, &wc);
}

void expect_message(struct end *b, uint64_t id, const uint8_t *at, uint32_t length)
{
	uint32_t header = b->shape.type == IBV_QPT_UD ? GRH : 0;

	EQUAL(SUCCEEDS(b->recv_cq, id).byte_len, header + length);
	OK(memcmp(at + header, source, length));
}

void round_trip(struct pair *pair, uint32_t length, unsigned flags)
{
	static uint64_t id = 1000000;

	id++;
	memset(target, 0, GRH + length);
	OK(post_receive(&pair->b, id, target, GRH + length));
	OK(post_send(&pair->a, id, length, IBV_SEND_SIGNALED | flags));
	expect_message(&pair->b, id, target, length);
	EQUAL(SUCCEEDS(pair->a.send_cq, id).opcode, IBV_WC_SEND);
}
