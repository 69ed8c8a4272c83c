/* Preloaded into rdma_cm servers, which no table of sockets shows: says when one listens. */
#include <dlfcn.h>
#include <stdio.h>

struct rdma_cm_id;

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	int (*next)(struct rdma_cm_id *, int) = dlsym(RTLD_NEXT, "rdma_listen");
	int result = next(id, backlog);

	if (!result)
		fputs("listening\n", stderr);
	return result;
}
