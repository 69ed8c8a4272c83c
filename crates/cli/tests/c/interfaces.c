/* Devices that follow the interfaces v0 and v1, which this program changes. */
#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

/* The RoCE v2 entry of an interface's first IPv4 address. */
enum { IPV4_GID = 3 };

static void ip(const char *arguments)
{
	char line[200];

	snprintf(line, sizeof(line), "ip %s", arguments);
	OK(system(line));
}

static struct ibv_port_attr port(void)
{
	struct ibv_port_attr attr;

	OK(ibv_query_port(context, PORT, &attr));
	return attr;
}

static enum ibv_event_type next_event(void)
{
	struct ibv_async_event event;

	OK(ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	return event.event_type;
}

static bool has_event(void)
{
	return poll(&(struct pollfd){ context->async_fd, POLLIN, 0 }, 1, 0);
}

/* The GID table as words such as "3=v2/192.0.2.1", by ioctl and by sysfs alike. */
static void expect_gids(const char *expected)
{
	struct ibv_gid_entry entries[16];
	char table[1000] = "", address[INET6_ADDRSTRLEN], path[200], type[20];
	ssize_t count = ibv_query_gid_table(context, entries, COUNT(entries), 0);

	for (struct ibv_gid_entry *it = entries; it < entries + count; it++) {
		bool is_v2 = it->gid_type == IBV_GID_TYPE_ROCE_V2;
		FILE *file;

		inet_ntop(AF_INET6, &it->gid, address, sizeof(address));
		sprintf(table + strlen(table), "%s%u=v%d/%s", *table ? " " : "", it->gid_index,
			1 + is_v2, address + (strncmp(address, "::ffff:", 7) ? 0 : 7));
		sprintf(path, "/sys/class/infiniband/bnxt_re0/ports/1/gid_attrs/types/%u",
			it->gid_index);
		CHECK((file = fopen(path, "r")) && fgets(type, sizeof(type), file));
		OK(strcmp(type, is_v2 ? "RoCE v2\n" : "IB/RoCE v1\n"));
		fclose(file);
	}
	if (strcmp(table, expected))
		FAIL("the GID table is %s", table);
}

#define DEFAULT_GIDS "0=v1/fe80::ff:fe00:1 1=v2/fe80::ff:fe00:1"

static void addresses(void)
{
	open_device();
	expect_gids(DEFAULT_GIDS " 2=v1/192.0.2.1 3=v2/192.0.2.1");
	ip("address add 2001:db8::1/64 dev v0 nodad");
	EQUAL(next_event(), IBV_EVENT_GID_CHANGE);
	ip("address del 192.0.2.1/24 dev v0");
	EQUAL(next_event(), IBV_EVENT_GID_CHANGE);
	expect_gids(DEFAULT_GIDS " 4=v1/2001:db8::1 5=v2/2001:db8::1");
	ip("address add 192.0.2.7/24 dev v0");
	EQUAL(next_event(), IBV_EVENT_GID_CHANGE);
	ip("address add 203.0.113.1/24 dev v1");
	expect_gids(DEFAULT_GIDS " 2=v1/192.0.2.7 3=v2/192.0.2.7 4=v1/2001:db8::1 5=v2/2001:db8::1");
	CHECK(!has_event());
	for (gid_index = 0; gid_index < 6; gid_index++) {
		struct pair pair = make_pair(RC);

		round_trip(&pair, 5000, 0);
	}
}

static void state(void)
{
	open_device();
	EQUAL(port().state, IBV_PORT_ACTIVE);
	ip("link set v0 down");
	EQUAL(port().state, IBV_PORT_DOWN);
	EQUAL(next_event(), IBV_EVENT_PORT_ERR);
	OK(system("grep -q DOWN /sys/class/infiniband/bnxt_re0/ports/1/state"));
	ip("link set v0 up");
	EQUAL(next_event(), IBV_EVENT_PORT_ACTIVE);
	/* The cable is pulled, and put back. */
	ip("link set peer0 down");
	EQUAL(next_event(), IBV_EVENT_PORT_ERR);
	ip("link set peer0 up");
	EQUAL(next_event(), IBV_EVENT_PORT_ACTIVE);
	ip("link set v1 down");
	EQUAL(port().state, IBV_PORT_ACTIVE);
	CHECK(!has_event());
}

static void mtu(void)
{
	open_device();
	EQUAL(port().active_mtu, IBV_MTU_1024);
	ip("link set v0 mtu 9000");
	EQUAL(port().active_mtu, IBV_MTU_4096);
}

static void removal(void)
{
	int count;

	open_device();
	ip("link del v0");
	while (next_event() != IBV_EVENT_DEVICE_FATAL)
		;
	struct ibv_device **devices = ibv_get_device_list(&count);

	EQUAL(count, 1);
	OK(strcmp(ibv_get_device_name(devices[0]), "bnxt_re1"));
}

static struct shape with_timeout(uint8_t timeout)
{
	struct shape shape = RC;

	shape.timeout = timeout;
	return shape;
}

/* An address that nobody has, and one that another device has, reach no QP. */
static void wrong_gid(void)
{
	const char *destinations[] = { "::ffff:192.0.2.1", "::ffff:192.0.2.9", "::ffff:198.51.100.1" };

	open_device();
	gid_index = IPV4_GID;
	for (size_t i = 0; i < COUNT(destinations); i++) {
		struct shape shape = with_timeout(i ? 8 : RC.timeout);
		struct pair pair = { make_end(shape), make_end(shape) };

		inet_pton(AF_INET6, destinations[i], &pair.a.shape.destination);
		connect_end(&pair.a, pair.b.qp->qp_num);
		connect_end(&pair.b, pair.a.qp->qp_num);
		struct ibv_sge sge = span(source, 64);
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, i, &sge, 1);

		target[0] = 0;
		OK(post(&pair.a, &wr));
		EXPECT(pair.a.send_cq, i, i ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
		EQUAL(target[0], i ? 0 : source[0]);
	}
}

/* A stream between two processes starts on v0, which goes down halfway, and goes on over v1. */
static void failover(void)
{
	enum { MESSAGES = 16, LENGTH = 3000 };
	struct end ends[2];
	uint32_t lkeys[2];
	int peer, path = 0;
	pid_t child;

	gid_index = IPV4_GID;
	/* Retries run out after two seconds. Even a busy machine starves no peer for so long. */
	ends[0] = make_process_pair(with_timeout(16), &peer, &child);
	lkeys[0] = mr->lkey;
	CHECK(context = ibv_open_device(ibv_get_device_list(NULL)[1]));
	CHECK((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, source, 2 * HALF, ALL_ACCESS)));
	ends[1] = make_end(RC);
	lkeys[1] = mr->lkey;
	connect_end(&ends[1], exchange(peer, ends[1].qp->qp_num));
	context = ends[0].qp->context;
	for (int i = 0; !child && i < 2 * MESSAGES; i++) {
		struct ibv_sge sge = { (uintptr_t)(target + i * LENGTH), LENGTH, lkeys[i / MESSAGES] };
		struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &sge, .num_sge = 1 }, *bad;

		OK(ibv_post_recv(ends[i / MESSAGES].qp, &wr, &bad));
	}
	meet(peer);
	if (!child) {
		for (int i = 0; i < MESSAGES; i++) {
			int id = i < MESSAGES / 2 ? i : i + MESSAGES / 2;

			SUCCEEDS(ends[id / MESSAGES].recv_cq, id);
			OK(memcmp(target + id * LENGTH, source + i, LENGTH));
		}
		EQUAL(next_event(), IBV_EVENT_PORT_ERR);
		CHECK(is_empty(ends[0].recv_cq) && is_empty(ends[1].recv_cq));
		return meet(peer);
	}
	for (int i = 0; i < MESSAGES;) {
		struct ibv_sge sge = { (uintptr_t)(source + i), LENGTH, lkeys[path] };
		struct ibv_send_wr wr = request(&ends[path], IBV_WR_SEND, i, &sge, 1);

		if (i == MESSAGES / 2 && path == 0)
			ip("link set v0 down");
		OK(post(&ends[path], &wr));
		enum ibv_wc_status status = next_completion(ends[path].send_cq).status;

		if (status == IBV_WC_SUCCESS) {
			i++;
			continue;
		}
		EQUAL(status, IBV_WC_RETRY_EXC_ERR);
		CHECK(i == MESSAGES / 2 && path++ == 0);
		EQUAL(next_event(), IBV_EVENT_PORT_ERR);
	}
	EQUAL(path, 1);
	meet(peer);
	join(child);
}

int main(int count, char **arguments)
{
#define CASE(name) { #name, name }
	const struct { const char *name; void (*run)(void); } cases[] = {
		CASE(addresses), CASE(state), CASE(mtu), CASE(removal), CASE(wrong_gid), CASE(failover),
	};

	for (size_t i = 0; count == 2 && i < COUNT(cases); i++) {
		if (!strcmp(arguments[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	FAIL("no such case");
}
