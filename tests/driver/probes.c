/* Prints a device's answers, as lines of "NAME = VALUE". They are compared between the in-process
 * adapter and the real driver, so nothing here judges them. */
#include "rig.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *topic;

static void show(const char *name, unsigned long long value)
{
	printf("%s.%s = %#llx\n", topic, name, value);
}

#define FIELD(object, name) show(#name, (object).name)
/* The errno of a call that makes an object, or 0. */
#define MAKING(name, call) (errno = 0, show(name, (call) ? 0 : errno))

static void device_and_port(void)
{
	struct ibv_device_attr_ex extended;
	struct ibv_port_attr port;
	union ibv_gid gid;
	__be16 pkey;

	topic = "device";
	printf("device.fw_ver = %s\n", device.fw_ver);
#define D(name) FIELD(device, name);
	D(node_guid) D(sys_image_guid) D(max_mr_size) D(page_size_cap) D(vendor_id) D(vendor_part_id)
	D(hw_ver) D(max_qp) D(max_qp_wr) D(device_cap_flags) D(max_sge) D(max_sge_rd) D(max_cq)
	D(max_cqe) D(max_mr) D(max_pd) D(max_qp_rd_atom) D(max_res_rd_atom) D(max_qp_init_rd_atom)
	D(atomic_cap) D(max_mw) D(max_raw_ethy_qp) D(max_mcast_grp) D(max_ah) D(max_srq) D(max_srq_wr)
	D(max_srq_sge) D(max_pkeys) D(local_ca_ack_delay) D(phys_port_cnt)
	FIELD(*context, num_comp_vectors);
	OK(ibv_query_device_ex(context, NULL, &extended));
	FIELD(extended, device_cap_flags_ex);
	FIELD(extended, odp_caps.general_caps);
	FIELD(extended, packet_pacing_caps.supported_qpts);

	topic = "port";
	OK(ibv_query_port(context, PORT, &port));
#define P(name) FIELD(port, name);
	P(state) P(max_mtu) P(active_mtu) P(gid_tbl_len) P(port_cap_flags) P(max_msg_sz) P(pkey_tbl_len)
	P(lid) P(max_vl_num) P(active_width) P(active_speed) P(phys_state) P(link_layer) P(flags)
	show("query_of_port_2", ibv_query_port(context, 2, &port));
	show("query_of_last_gid", ibv_query_gid(context, PORT, 255, &gid));
	OK(ibv_query_pkey(context, PORT, 0, &pkey));
	show("pkey", pkey);
}

static void sysfs(void)
{
	const char *files[] = {
		"node_type", "node_guid", "sys_image_guid", "node_desc", "hca_type", "hw_rev", "fw_ver",
		"device/vendor", "device/device", "device/modalias", "device/numa_node",
		"ports/1/state", "ports/1/phys_state", "ports/1/link_layer", "ports/1/rate",
		"ports/1/lid", "ports/1/pkeys/0", "ports/1/gid_attrs/types/0", "ports/1/gids/200",
		"ports/1/gid_attrs/types/200", "ports/1/gids/256", "ports/2/state",
		"../../infiniband_verbs/abi_version", "../../infiniband_verbs/uverbs0/abi_version",
		"../../infiniband_verbs/uverbs0/ibdev", "../../misc/rdma_cm/abi_version",
	};

	for (size_t i = 0; i < COUNT(files); i++) {
		bool outside = !strncmp(files[i], "../../", 6);
		const char *name = files[i] + (outside ? 6 : 0);
		char path[200], line[200];

		snprintf(path, sizeof(path), "/sys/class/%s%s", outside ? "" : "infiniband/bnxt_re0/", name);
		FILE *file = fopen(path, "r");

		if (file && fgets(line, sizeof(line), file))
			printf("sysfs.%s = %s", name, line);
		else
			printf("sysfs.%s = errno %d\n", name, errno);
	}
}

static void show_qp(const char *name, struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {};
	struct ibv_qp_init_attr init = {};

	topic = name;
	OK(ibv_query_qp(qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
#define A(name) FIELD(attr, name);
	A(qp_state) A(cur_qp_state) A(path_mtu) A(qkey) A(rq_psn) A(sq_psn) A(qp_access_flags)
	A(pkey_index) A(max_rd_atomic) A(max_dest_rd_atomic) A(min_rnr_timer) A(port_num) A(timeout)
	A(retry_cnt) A(rnr_retry) A(ah_attr.is_global) A(ah_attr.port_num) A(ah_attr.grh.hop_limit)
	A(cap.max_send_wr) A(cap.max_recv_wr) A(cap.max_send_sge) A(cap.max_recv_sge)
	A(cap.max_inline_data)
	FIELD(init, sq_sig_all);
}

static void qp_attributes(void)
{
	struct shape shape = RC;

	shape.psn = 0xabcdef;
	struct pair rc = make_pair(shape), ud = make_pair(UD);

	show_qp("new_qp", make_end(shape).qp);
	round_trip(&rc, 3000, 0);
	show_qp("rc_qp", rc.a.qp);
	show_qp("ud_qp", ud.a.qp);
	move_to(rc.b.qp, IBV_QPS_ERR);
	show_qp("failed_qp", rc.b.qp);
}

static void arguments(void)
{
	struct pair pair = make_pair(RC);
	struct shape shape = RC;
	struct ibv_cq *cq = ibv_create_cq(context, 77, NULL, NULL, 0);
	struct ibv_srq *srq = make_srq(21);
	struct ibv_srq_attr limits = { .srq_limit = 22000 };

	topic = "cq";
	show("cqe", cq->cqe);
	show("resize", ibv_resize_cq(cq, 900));
	show("cqe_after_resize", cq->cqe);
	show("resize_beyond_limit", ibv_resize_cq(cq, device.max_cqe + 1));
	show("destroy_in_use", ibv_destroy_cq(pair.a.send_cq));
	MAKING("largest", ibv_create_cq(context, device.max_cqe, NULL, NULL, 0));
	MAKING("bad_vector", ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors));

	topic = "srq";
	show("limit_beyond_depth", ibv_modify_srq(srq, &limits, IBV_SRQ_LIMIT));
	show("resize", ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 50 }, IBV_SRQ_MAX_WR));
	OK(ibv_query_srq(srq, &limits));
	FIELD(limits, max_wr), FIELD(limits, max_sge), FIELD(limits, srq_limit);
	for (int less = 0; less < 2; less++)
		MAKING(less ? "nearly_largest" : "largest",
		       ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { device.max_srq_wr - less, 1, 0 } }));

	topic = "mr";
	MAKING("empty", ibv_reg_mr(pd, source, 0, 0));
	MAKING("unmapped", ibv_reg_mr(pd, (void *)4096, 1, 0));
	MAKING("remote_write_alone", ibv_reg_mr(pd, source, 1, IBV_ACCESS_REMOTE_WRITE));
	MAKING("on_demand", ibv_reg_mr(pd, source, 1, IBV_ACCESS_ON_DEMAND));
	MAKING("zero_based", ibv_reg_mr(pd, source, 1, IBV_ACCESS_ZERO_BASED));
	MAKING("relaxed_ordering", ibv_reg_mr(pd, source, 1, IBV_ACCESS_RELAXED_ORDERING));
	MAKING("iova_at_another_offset", ibv_reg_mr_iova(pd, source + 1, 1, 2, 0));
	MAKING("window", ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	show("dealloc_pd_in_use", ibv_dealloc_pd(pd));

	topic = "qp";
	shape.type = IBV_QPT_UC;
	MAKING("uc", try_qp(&shape, cq, cq));
	shape = RC, shape.type = IBV_QPT_RAW_PACKET;
	MAKING("raw_packet", try_qp(&shape, cq, cq));
	shape = RC, shape.cap.max_send_wr = device.max_qp_wr;
	MAKING("deepest", try_qp(&shape, cq, cq));
	show("drain", ibv_modify_qp(pair.a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD }, IBV_QP_STATE));
	show("back_to_init", ibv_modify_qp(pair.b.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, IBV_QP_STATE));
	show("no_state", ibv_modify_qp(pair.b.qp, &(struct ibv_qp_attr){ .min_rnr_timer = 9 }, IBV_QP_MIN_RNR_TIMER));
	show("multicast", ibv_attach_mcast(make_pair(UD).a.qp, &(union ibv_gid){ .raw = { 0xff } }, 0));
	MAKING("ah_without_grh", ibv_create_ah(pd, &(struct ibv_ah_attr){ .port_num = PORT }));
}

/* Shows a bit for each type of async event. It waits long for `expected` of them, and not for more. */
static void show_events(const char *name, int expected)
{
	struct pollfd file = { .fd = context->async_fd, .events = POLLIN };
	struct ibv_async_event event;
	unsigned long long types = 0;

	while (poll(&file, 1, expected-- > 0 ? 10000 : 500) == 1 && !ibv_get_async_event(context, &event)) {
		types |= 1ull << event.event_type;
		ibv_ack_async_event(&event);
	}
	show(name, types);
}

static void fail_a_write(const char *name, uint32_t lkey, uint32_t rkey, int events)
{
	struct pair pair = make_pair(RC);
	struct ibv_sge sge = { (uintptr_t)source, 1000, lkey };
	struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, 1, &sge, 1);

	topic = name;
	wr.wr.rdma.rkey = rkey;
	OK(post(&pair.a, &wr));
	show("status", next_completion(pair.a.send_cq).status);
	show_events("events", events);
}

static void failures(void)
{
	struct pair pair = make_pair(RC);

	fail_a_write("bad_lkey", mr->lkey ^ 1, mr->rkey, 1);
	fail_a_write("reserved_lkey", ~0u, mr->rkey, 1);
	fail_a_write("bad_rkey", mr->lkey, mr->rkey ^ 1, 2);
	topic = "short_receive";
	OK(post_receive(&pair.b, 1, target, 10));
	OK(post_send(&pair.a, 2, 11, 0));
	show("send_status", next_completion(pair.a.send_cq).status);
	show("receive_status", next_completion(pair.b.recv_cq).status);
	show_events("events", 2);
}

static void queue_events(void)
{
	struct shape shape = RC;
	struct ibv_sge sge = span(target, 100);
	struct ibv_recv_wr receive = { .sg_list = &sge, .num_sge = 1 }, *bad;

	topic = "events";
	shape.srq = make_srq(8);
	struct pair pair = make_pair(shape);

	for (int i = 0; i < 4; i++)
		OK(ibv_post_srq_recv(shape.srq, &receive, &bad));
	OK(ibv_modify_srq(shape.srq, &(struct ibv_srq_attr){ .srq_limit = 3 }, IBV_SRQ_LIMIT));
	for (int i = 0; i < 2; i++)
		OK(post_send(&pair.a, i, 10, 0));
	show_events("srq_limit", 1);
	move_to(pair.b.qp, IBV_QPS_ERR);
	show_events("srq_user_to_error", 1);

	/* The sender must not time out once the receiver has failed. */
	shape = RC, shape.cqe = 1, shape.timeout = 0;
	shape.cap.max_send_wr = shape.cap.max_recv_wr = 400;
	pair = make_pair(shape);
	for (int i = 0; i < 400; i++)
		OK(post_receive(&pair.b, i, target, 10));
	for (int i = 0; i < 400; i++) {
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_SEND, i, &sge, 0);

		wr.send_flags = 0;
		OK(post(&pair.a, &wr));
	}
	show_events("cq_overrun", 1);
}

int main(void)
{
	void (*const probes[])(void) = { device_and_port, sysfs, qp_attributes, arguments, failures, queue_events };
	int status, failed = 0;

	/* Each has a process of its own, so that it sees no other's events. */
	for (size_t i = 0; i < COUNT(probes); i++) {
		fflush(stdout);
		if (!fork())
			return open_device(), probes[i](), 0;
		CHECK(wait(&status) > 0);
		failed |= status;
	}
	return !!failed;
}
