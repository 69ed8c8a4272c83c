/*
 * Makes queues after mlockall(MCL_FUTURE). Under ABI 6 and 7 that must be refused if it would map a
 * page, which P7 does for each CQ. The argument says whether it "works" or is "refused".
 */
#include "rig.h"

#include <sys/mman.h>

int main(int count, char **arguments)
{
	CHECK(count == 2);
	open_device();
	struct pair pair = make_pair(RC);

	OK(mlockall(MCL_FUTURE | MCL_ONFAULT));
	round_trip(&pair, 8, 0);
	/* This may be refused as well, but must not map a page that the driver mistakes. */
	struct ibv_context *other = ibv_open_device(context->device);

	if (other)
		ibv_alloc_pd(other);
	if (!strcmp(arguments[1], "refused")) {
		CHECK(!ibv_create_cq(context, 16, NULL, NULL, 0) && errno == EOPNOTSUPP);
		OK(munlockall());
	}
	pair = make_pair(RC);
	round_trip(&pair, 8, 0);
	EQUAL(control("malformed", 0), 0);
	return 0;
}
