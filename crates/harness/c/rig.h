/* What the C tests share: one open device, one region, and QPs that are easy to connect. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define FAIL(...) \
	(fprintf(stderr, "%s:%d: ", __FILE__, __LINE__), fprintf(stderr, __VA_ARGS__), \
	 fputc('\n', stderr), exit(1))
#define CHECK(condition) \
	((condition) ? (void)0 : FAIL("not true: %s (errno %d)", #condition, errno))
#define EQUAL(actual, expected) \
	do { \
		long long actual_ = (actual), expected_ = (expected); \
		if (actual_ != expected_) \
			FAIL("%s is %lld, not %lld", #actual, actual_, expected_); \
	} while (0)
#define OK(call) EQUAL(call, 0)

enum {
	PORT = 1,
	QKEY = 0x11111111,
	GRH = 40,
	/* The size of each of `source` and `target`. */
	HALF = 1 << 20,
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC,
};

extern struct ibv_context *context;
extern struct ibv_device_attr device;
extern struct ibv_pd *pd;
/* One region, at the same address in every run. `source` holds a pattern and `target` zeroes. */
extern struct ibv_mr *mr;
extern uint8_t *source, *target;
/* The GID that QPs and address handles use. */
extern int gid_index;

/* How to make a QP. Start from RC or UD and change what matters. */
struct shape {
	enum ibv_qp_type type;
	struct ibv_qp_cap cap;
	/* With any of these, the QP has the ibv_wr_* interface. */
	uint64_t send_ops;
	struct ibv_srq *srq;
	struct ibv_comp_channel *channel;
	/* Zero is enough for the queues. */
	int cqe;
	enum ibv_mtu mtu;
	uint32_t psn;
	uint8_t timeout;
	/* The peer's GID. Zero stands for our own. */
	union ibv_gid destination;
};
extern const struct shape RC, UD;

/* A QP and what belongs to it. */
struct end {
	struct shape shape;
	struct ibv_qp *qp;
	struct ibv_qp_ex *builder;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_ah *ah;
	uint32_t peer;
};

struct pair {
	struct end a, b;
};

void open_device(void);
void close_device(void);
bool chip_is(const char *generation);
/* The shim's way to the adapter's test controls. */
long control(const char *name, uint32_t argument);
double now(void);

/* NULL if refused. The true caps are written back. */
struct ibv_qp *try_qp(struct shape *shape, struct ibv_cq *send_cq, struct ibv_cq *recv_cq);
struct end make_end(struct shape shape);
void connect_end(struct end *end, uint32_t peer);
void destroy_end(struct end *end);
struct pair make_pair(struct shape shape);
/* Forks. Each process gets an end connected to the other's, and a socket to the other. */
struct end make_process_pair(struct shape shape, int *socket, pid_t *child);
/* Each returns when the other process has called it too. */
uint32_t exchange(int socket, uint32_t value);
void meet(int socket);
void join(pid_t child);
struct ibv_srq *make_srq(uint32_t depth);
void move_to(struct ibv_qp *qp, enum ibv_qp_state state);

struct ibv_sge span(void *address, uint32_t length);
/* A signalled request, aimed at `target` or at the peer. */
struct ibv_send_wr request(struct end *end, enum ibv_wr_opcode opcode, uint64_t id,
			   struct ibv_sge *list, int count);
/* These give the errno, and check that bad_wr is the refused request. */
int post(struct end *end, struct ibv_send_wr *wr);
int post_send(struct end *end, uint64_t id, uint32_t length, unsigned flags);
int post_receive(struct end *end, uint64_t id, void *address, uint32_t length);

struct ibv_wc next_completion(struct ibv_cq *cq);
#define EXPECT(cq, id, wanted) expect_at(__FILE__, __LINE__, cq, id, wanted)
#define SUCCEEDS(cq, id) EXPECT(cq, id, IBV_WC_SUCCESS)
struct ibv_wc expect_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
			enum ibv_wc_status status);
bool is_empty(struct ibv_cq *cq);
/* Sends `length` bytes from a to b, and checks them and both completions. */
void round_trip(struct pair *pair, uint32_t length, unsigned flags);
/* Checks that b's next completion is `id`, and put the first `length` bytes of `source` `at`. */
void expect_message(struct end *b, uint64_t id, const uint8_t *at, uint32_t length);
