/* Makes objects of one kind until the address space runs out. That must give ENOMEM. */
#include "rig.h"

#include <sys/resource.h>
#include <unistd.h>

static struct ibv_cq *cq;

static void *make(const char *kind, unsigned depth)
{
	struct shape shape = RC;

	shape.cap.max_send_wr = shape.cap.max_recv_wr = depth;
	if (!strcmp(kind, "qp"))
		return try_qp(&shape, cq, cq);
	if (!strcmp(kind, "cq"))
		return ibv_create_cq(context, depth, NULL, NULL, 0);
	if (!strcmp(kind, "srq"))
		return ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { depth, 1, 0 } });
	return ibv_reg_mr(pd, source, depth, 0);
}

int main(int count, char **arguments)
{
	unsigned long pages;
	int made = 0;

	open_device();
	CHECK(count == 4 && (cq = ibv_create_cq(context, 16, NULL, NULL, 0)));
	CHECK(fscanf(fopen("/proc/self/statm", "r"), "%lu", &pages) == 1);
	rlim_t limit = pages * getpagesize() + atol(arguments[3]) * 1024;

	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ limit, limit }));
	while (made < 100000 && make(arguments[1], atoi(arguments[2])))
		made++;
	EQUAL(errno, ENOMEM);
	CHECK(made > 0 && made < 100000);
}
