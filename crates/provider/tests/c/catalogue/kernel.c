/* What the provider asks of the kernel. */
#include "catalogue.h"

#include <sys/mman.h>
#include <unistd.h>

static void expect_refusal(struct shape shape, struct ibv_cq *cq, int error)
{
	errno = 0;
	CHECK(!try_qp(&shape, cq, cq));
	EQUAL(errno, error);
}

CASE(what_is_beyond_the_device_is_refused_with_an_errno)
{
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	struct shape shapes[] = { RC, RC, RC, RC, RC }, unreliable = RC;

	shapes[0].cap.max_send_sge = device.max_sge + 1;
	shapes[1].cap.max_recv_sge = device.max_sge + 1;
	shapes[2].cap.max_inline_data = 220;
	shapes[3].cap.max_send_wr = device.max_qp_wr + 1;
	shapes[4].cap.max_recv_wr = device.max_qp_wr + 1;
	for (size_t i = 0; i < COUNT(shapes); i++)
		expect_refusal(shapes[i], cq, EINVAL);
	unreliable.type = IBV_QPT_UC;
	expect_refusal(unreliable, cq, EOPNOTSUPP);
	errno = 0;
	CHECK(!ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0) && errno == EINVAL);
	CHECK(!ibv_alloc_mw(pd, IBV_MW_TYPE_1) && errno == EOPNOTSUPP);
}

enum { DIRT = 0xa5 };

__attribute__((noinline)) static void soil_stack(void)
{
	volatile uint8_t stack[1 << 16];

	for (size_t i = 0; i < sizeof(stack); i++)
		stack[i] = DIRT;
}

CASE(no_stack_garbage_reaches_the_kernel)
{
	struct shape shape = RC;

	start_trace();
	soil_stack();
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);

	soil_stack();
	CHECK(try_qp(&shape, cq, cq));
	soil_stack();
	make_srq(4);
	CHECK(count_traced("command") + count_traced("method") >= 3);
	/* Three in a row, since an address may hold fewer by chance. */
	EQUAL(count_traced("a5a5a5"), 0);
}

static void *at_page_end(const void *value, size_t size)
{
	size_t page = getpagesize();
	uint8_t *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	OK(mprotect(pages + page, page, PROT_NONE));
	return memcpy(pages + page - size, value, size);
}
#define AT_PAGE_END(type, ...) at_page_end(&(struct type){ __VA_ARGS__ }, sizeof(struct type))

CASE(no_attribute_struct_is_read_past_its_end)
{
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(pd, AT_PAGE_END(ibv_qp_init_attr, .send_cq = cq,
				.recv_cq = cq, .cap = RC.cap, .qp_type = IBV_QPT_RC));
	struct ibv_srq *srq = ibv_create_srq(pd, AT_PAGE_END(ibv_srq_init_attr, .attr = { 4, 1, 0 }));

	CHECK(qp && srq);
	OK(ibv_modify_qp(qp, AT_PAGE_END(ibv_qp_attr, .qp_state = IBV_QPS_RESET), IBV_QP_STATE));
	OK(ibv_query_qp(qp, AT_PAGE_END(ibv_qp_attr), IBV_QP_CAP, AT_PAGE_END(ibv_qp_init_attr)));
	OK(ibv_query_srq(srq, AT_PAGE_END(ibv_srq_attr)));
	OK(ibv_query_device(context, AT_PAGE_END(ibv_device_attr)));
	OK(ibv_query_device_ex(context, NULL, AT_PAGE_END(ibv_device_attr_ex)));
	OK(ibv_query_port(context, PORT, AT_PAGE_END(ibv_port_attr)));
}

CASE_ON("p5 p7", doorbells_wait_while_the_fifo_is_full)
{
	struct pair pair = make_pair(RC);

	/* The FIFO drains only once the provider has raised the alarm. */
	control("fill_fifo", 1000);
	for (int i = 0; i < 10; i++)
		round_trip(&pair, 8, 0);
	EQUAL(control("pacing_alarms", 0), 1);
}

CASE(a_query_of_a_qp_gives_what_was_set)
{
	struct shape shape = RC;
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;

	shape.mtu = IBV_MTU_512;
	OK(ibv_query_qp(make_pair(shape).a.qp, &attr, IBV_QP_STATE | IBV_QP_PATH_MTU, &init));
	EQUAL(attr.path_mtu, IBV_MTU_512);
	EQUAL(attr.cur_qp_state, IBV_QPS_RTS);
	EQUAL(attr.pkey_index, 0);
	EQUAL(attr.port_num, PORT);
	EQUAL(attr.ah_attr.port_num, PORT);
}
