/* Scenarios with several processes, or with the process itself at stake. The argument names one. */
#include "rig.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int peer;
static pid_t child;

static void provider(void)
{
	Dl_info library;

	open_device();
	CHECK(dladdr(context->ops.post_send, &library));
	printf("%s\n", library.dli_fname);
}

static void every_gid(void)
{
	struct ibv_gid_entry entries[256];

	open_device();
	ssize_t count = ibv_query_gid_table(context, entries, COUNT(entries), 0);

	CHECK(count > 0 && entries[0].gid_index == 0);
	for (ssize_t i = 0; i < count; i++) {
		EQUAL(entries[i].gid_type, IBV_GID_TYPE_ROCE_V2);
		gid_index = entries[i].gid_index;
		struct pair pairs[] = { make_pair(RC), make_pair(UD) };

		round_trip(&pairs[0], 3001, 0);
		round_trip(&pairs[1], 99, 0);
	}
}

enum { MESSAGES = 1500, WINDOW = 16, ROOM = 8192 };

/* Message `id` is a stretch of the pattern that no neighbour shares. */
static uint32_t length_of(uint32_t id)
{
	return 1 + id * 2654435761u % ROOM;
}

static uint8_t *room_of(uint32_t id)
{
	return target + id % (2 * WINDOW) * ROOM;
}

/* Each is a send, then a read of the same bytes from the peer, then an atomic count. */
static void send_stream(struct end *end, uint32_t rkey)
{
	uint64_t *fetched = (uint64_t *)(target + HALF) - WINDOW;
	int steps = device.atomic_cap == IBV_ATOMIC_NONE ? 2 : 3;

	for (uint32_t id = 0; id < MESSAGES + WINDOW; id++) {
		if (id >= WINDOW) {
			uint32_t done = id - WINDOW;

			for (int i = 0; i < steps; i++)
				SUCCEEDS(end->send_cq, done);
			OK(memcmp(room_of(done), source + done, length_of(done)));
			if (steps == 3)
				EQUAL(fetched[done % WINDOW], done);
		}
		struct ibv_sge list[] = { span(source + id, length_of(id)),
					  span(room_of(id), length_of(id)),
					  span(&fetched[id % WINDOW], 8) };
		struct ibv_send_wr wrs[] = { request(end, IBV_WR_SEND, id, &list[0], 1),
					     request(end, IBV_WR_RDMA_READ, id, &list[1], 1),
					     request(end, IBV_WR_ATOMIC_CMP_AND_SWP, id, &list[2], 1) };

		wrs[1].wr.rdma.remote_addr = list[0].addr;
		wrs[1].wr.rdma.rkey = wrs[2].wr.atomic.rkey = rkey;
		wrs[2].wr.atomic.remote_addr = (uintptr_t)fetched;
		wrs[2].wr.atomic.compare_add = id;
		wrs[2].wr.atomic.swap = id + 1;
		for (int i = 0; i < steps && id < MESSAGES; i++)
			OK(post(end, &wrs[i]));
	}
}

static void receive_stream(struct end *end)
{
	for (uint32_t id = 0; id < MESSAGES + 2 * WINDOW; id++) {
		if (id >= 2 * WINDOW) {
			uint32_t done = id - 2 * WINDOW;

			EQUAL(SUCCEEDS(end->recv_cq, done).byte_len, length_of(done));
			OK(memcmp(room_of(done), source + done, length_of(done)));
		}
		OK(post_receive(end, id, room_of(id), ROOM));
	}
}

static void stream(void)
{
	struct shape shape = RC;

	shape.cap.max_send_wr = 3 * WINDOW;
	shape.cap.max_recv_wr = 2 * WINDOW;
	shape.timeout = 14;
	struct end end = make_process_pair(shape, &peer, &child);
	uint32_t rkey = exchange(peer, mr->rkey);

	child ? send_stream(&end, rkey) : receive_stream(&end);
	meet(peer);
	CHECK(is_empty(end.send_cq) && is_empty(end.recv_cq));
	if (child)
		join(child);
}

static void killed_peer(void)
{
	struct shape shape = RC;

	shape.timeout = 12;
	struct end end = make_process_pair(shape, &peer, &child);

	if (!child)
		raise(SIGKILL);
	EQUAL(waitpid(child, NULL, 0), child);
	/* The first is more than the link holds. */
	OK(post_send(&end, 1, HALF, IBV_SEND_SIGNALED));
	OK(post_send(&end, 2, 8, IBV_SEND_SIGNALED));
	EXPECT(end.send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	EXPECT(end.send_cq, 2, IBV_WC_WR_FLUSH_ERR);
}

/* How often the adapter's threads have been scheduled, and for how long. */
static unsigned long background_activity(void)
{
	DIR *tasks = opendir("/proc/self/task");
	unsigned long sum = 0, value;
	char text[300];

	for (struct dirent *task; (task = readdir(tasks));) {
		if (task->d_name[0] == '.' || atoi(task->d_name) == getpid())
			continue;
		snprintf(text, sizeof(text), "/proc/self/task/%s/status", task->d_name);
		FILE *status = fopen(text, "r");

		while (fgets(text, sizeof(text), status)) {
			if (sscanf(text, "voluntary_ctxt_switches: %lu", &value) == 1)
				sum += value;
			/* One that is running never matches the last count. */
			if (!strncmp(text, "State:\tR", 8))
				sum += rand();
		}
		fclose(status);
	}
	closedir(tasks);
	return sum;
}

static void idle(void)
{
	open_device();
	struct pair pair = make_pair(RC);

	round_trip(&pair, 8, 0);
	for (int tries = 0; tries < 20; tries++) {
		unsigned long before = background_activity();

		usleep(1100000);
		if (background_activity() == before)
			return;
	}
	FAIL("the adapter never rests");
}

static void forked_child(void)
{
	open_device();
	struct pair pair = make_pair(RC);

	if (!(child = fork())) {
		CHECK(!ibv_alloc_pd(context));
		OK(munmap(source, 2 * HALF));
		open_device();
		pair = make_pair(RC);
		round_trip(&pair, 8, 0);
		exit(0);
	}
	join(child);
	if (!(child = vfork())) {
		closefrom(3);
		_exit(0);
	}
	join(child);
	round_trip(&pair, 8, 0);
	destroy_end(&pair.a);
	destroy_end(&pair.b);
	close_device();
}

static void *write_for_ever(void *fd)
{
	while (write(*(int *)fd, source, HALF))
		;
	return NULL;
}

static void cancelled_thread(void)
{
	pthread_t thread;
	void *result;
	int ends[2];

	open_device();
	OK(pipe(ends));
	OK(pthread_create(&thread, NULL, write_for_ever, &ends[1]));
	EQUAL(read(ends[0], target, 1), 1);
	OK(pthread_cancel(thread));
	OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
}

static void *work_while_cancelled(void *pair)
{
	OK(pthread_cancel(pthread_self()));
	round_trip(pair, 8, 0);
	return pair;
}

/* The adapter writes the completion event on the thread that posts. */
static void cancelled_verb(void)
{
	struct shape shape = RC;
	pthread_t thread;
	void *result;

	open_device();
	CHECK(shape.channel = ibv_create_comp_channel(context));
	struct pair pair = make_pair(shape);

	OK(ibv_req_notify_cq(pair.b.recv_cq, 0));
	OK(pthread_create(&thread, NULL, work_while_cancelled, &pair));
	OK(pthread_join(thread, &result));
	CHECK(result == &pair);
}

static void say_exited(void)
{
	puts("exited");
}

static void *work_after(void *main_thread)
{
	OK(pthread_join((pthread_t)main_thread, NULL));
	/* Long enough for a wrong end of the process to come first. */
	usleep(100000);
	if (!context)
		open_device();
	struct pair pair = make_pair(RC);

	round_trip(&pair, 8, 0);
	usleep(100000);
	puts("worked");
	return NULL;
}

static void main_leaves_before_opening(void)
{
	pthread_t thread;

	OK(atexit(say_exited));
	OK(pthread_create(&thread, NULL, work_after, (void *)pthread_self()));
	pthread_exit(NULL);
}

static void main_leaves_after_opening(void)
{
	open_device();
	main_leaves_before_opening();
}

static void *use_a_pair(void *unused)
{
	struct pair pair = make_pair(RC);

	for (int i = 0; i < 100; i++) {
		OK(post_receive(&pair.b, i, target, 64));
		OK(post_send(&pair.a, i, 64, IBV_SEND_SIGNALED | IBV_SEND_INLINE));
		SUCCEEDS(pair.a.send_cq, i);
		SUCCEEDS(pair.b.recv_cq, i);
	}
	destroy_end(&pair.a);
	destroy_end(&pair.b);
	return unused;
}

static void two_threads(void)
{
	pthread_t thread;

	open_device();
	OK(pthread_create(&thread, NULL, use_a_pair, NULL));
	use_a_pair(NULL);
	OK(pthread_join(thread, NULL));
	close_device();
}

enum { HANDED_OVER = 16 };

static void take_over(uint64_t wr_id)
{
	EQUAL(*(int *)wr_id, 1);
	free((void *)wr_id);
}

static void *poll_plain(void *cq)
{
	for (int i = 0; i < HANDED_OVER; i++)
		take_over(next_completion(cq).wr_id);
	return NULL;
}

static void *poll_extended(void *argument)
{
	struct ibv_cq_ex *cq = argument;

	for (int taken = 0; taken < HANDED_OVER;) {
		if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
			continue;
		do
			take_over(cq->wr_id), taken++;
		while (!ibv_next_poll(cq));
		ibv_end_poll(cq);
	}
	return NULL;
}

/* Only each request's own completion orders the two threads' use of what its wr_id leads to. */
static void poster_and_poller(void)
{
	open_device();
	for (int extended = 0; extended < 2; extended++) {
		struct ibv_cq_init_attr_ex attr = { .cqe = 2 * HANDED_OVER };
		struct ibv_cq *cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &attr));
		struct end end = { .shape = RC };
		pthread_t thread;

		CHECK(cq && (end.qp = try_qp(&end.shape, cq, cq)));
		connect_end(&end, end.qp->qp_num);
		OK(pthread_create(&thread, NULL, extended ? poll_extended : poll_plain, cq));
		for (int i = 0; i < HANDED_OVER; i++) {
			int *state = malloc(sizeof(*state));
			struct ibv_send_wr wr = request(&end, IBV_WR_RDMA_WRITE, (uintptr_t)state, NULL, 0);

			*state = 1;
			OK(post(&end, &wr));
		}
		OK(pthread_join(thread, NULL));
		OK(ibv_destroy_qp(end.qp));
		OK(ibv_destroy_cq(cq));
	}
	close_device();
}

static void forked_child_opens(void)
{
	open_device();
	close_device();
	child = fork();
	open_device();
	use_a_pair(NULL);
	close_device();
	if (child)
		join(child);
}

static void *count_up(void *counter)
{
	++*(volatile int *)counter;
	return NULL;
}

/* A race and a use after free, for the sanitizers to find. */
static void own_bugs(void)
{
	int *volatile counter = calloc(1, sizeof(*counter));
	pthread_t thread;

	open_device();
	OK(pthread_create(&thread, NULL, count_up, counter));
	usleep(100000);
	count_up(counter);
	OK(pthread_join(thread, NULL));
	free(counter);
	count_up(counter);
}

/* As when a Python program imports a wheel after the system's libibverbs has been used. */
static void second_libibverbs(void)
{
	open_device();
	void *copy = dlopen("./libibverbs-0a1b2c3d.so.1", RTLD_NOW | RTLD_LOCAL);

	CHECK(copy);
	__typeof__(ibv_get_device_list) *list = dlsym(copy, "ibv_get_device_list");
	struct ibv_device **devices = list(NULL);
	Dl_info provider;

	CHECK(devices && devices[0] && devices[0] != context->device);
	CHECK(context = ibv_open_device(devices[0]));
	CHECK(dladdr(context->ops.post_send, &provider) && strstr(provider.dli_fname, "libbnxt_re_rs"));
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(mr = ibv_reg_mr(pd, source, 2 * HALF, ALL_ACCESS));
	use_a_pair(NULL);
}

static void closed_descriptors(void)
{
	int files[8];

	for (int way = 0; way < 4; way++) {
		ibv_free_device_list(ibv_get_device_list(NULL));
		if (way == 0)
			closefrom(3);
		if (way == 1)
			OK(close_range(3, 1000, 0));
		if (way == 2)
			OK(syscall(SYS_close_range, 3, ~0U, 0));
		for (int fd = 3; way == 3 && fd < 1024; fd++)
			close(fd);
	}
	for (size_t i = 0; i < COUNT(files); i++)
		CHECK((files[i] = memfd_create("own", 0)) >= 0);
	open_device();
	struct pair pair = make_pair(RC);

	round_trip(&pair, 5000, 0);
	for (size_t i = 0; i < COUNT(files); i++)
		EQUAL(lseek(files[i], 0, SEEK_END), 0);
}

/* The first call of a function that the shim replaces. */
static void pending_dlerror(void)
{
	CHECK(!dlerror() && !dlopen("./missing.so", RTLD_NOW));
	OK(euidaccess("/", F_OK));
	CHECK(dlerror());
}

/* How UCX and NCCL learn whether there are dma-buf regions. */
static void dmabuf_probe(void)
{
	open_device();
	CHECK(!ibv_reg_dmabuf_mr(pd, 0, 4096, 0, -1, ALL_ACCESS) && errno == EBADF);
}

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, signal);
}

/* Handles one fault of its own, on a small stack, and dies of the second. */
static void own_faults(void)
{
	enum { GUARD = 1 << 16, SMALL_STACK = 1 << 14 };
	volatile uint8_t *guard = mmap(NULL, GUARD + SMALL_STACK, PROT_READ | PROT_WRITE,
				       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct sigaction action = { .sa_handler = recover, .sa_flags = SA_ONSTACK | SA_RESETHAND }, old;

	OK(mprotect((void *)guard, GUARD, PROT_READ));
	OK(sigaltstack(&(stack_t){ .ss_sp = (void *)guard + GUARD, .ss_size = SMALL_STACK }, NULL));
	open_device();
	OK(sigaction(SIGSEGV, &action, &old));
	CHECK(old.sa_handler != recover);
	struct pair pair = make_pair(RC);

	round_trip(&pair, 5000, 0);
	if (!sigsetjmp(recovery, true))
		*guard = 1;
	round_trip(&pair, 5000, 0);
	puts("recovered");
	fflush(stdout);
	*guard = 1;
}

static void broken_rules(void)
{
	struct shape small = RC;

	open_device();
	for (int out_of_bounds = 0; out_of_bounds < 2; out_of_bounds++) {
		struct pair pair = make_pair(RC);
		struct ibv_sge sge = span(source, 8);
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, 1, &sge, 1);

		wr.wr.rdma.rkey += !out_of_bounds;
		wr.wr.rdma.remote_addr += out_of_bounds * HALF;
		OK(post(&pair.a, &wr));
		EXPECT(pair.a.send_cq, 1, IBV_WC_REM_ACCESS_ERR);
	}
	struct pair pair = make_pair(UD);

	OK(post_send(&pair.a, 1, 8, IBV_SEND_SIGNALED));
	SUCCEEDS(pair.a.send_cq, 1);

	struct ibv_ah_attr other_family = { .is_global = 1, .port_num = PORT };

	OK(ibv_query_gid(context, PORT, 0, &other_family.grh.dgid));
	bool is_ipv4 = !memcmp(other_family.grh.dgid.raw, (uint8_t[12]){ [10] = 0xff, 0xff }, 12);

	other_family.grh.dgid = (union ibv_gid){ .raw[15] = 1 };
	memset(&other_family.grh.dgid.raw[10], is_ipv4 ? 0 : 0xff, 2);
	CHECK(!ibv_create_ah(pd, &other_family) && errno == EINVAL);

	small.cqe = 1;
	pair = make_pair(small);
	for (int i = 0; i < 16; i++) {
		struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, i, NULL, 0);

		OK(post(&pair.a, &wr));
	}
	struct ibv_async_event event;

	do
		OK(ibv_get_async_event(context, &event));
	while (event.event_type != IBV_EVENT_CQ_ERR);
}

int main(int count, char **arguments)
{
#define SCENARIO(name) { #name, name }
	const struct { const char *name; void (*run)(void); } scenarios[] = {
		SCENARIO(provider), SCENARIO(every_gid), SCENARIO(stream), SCENARIO(killed_peer),
		SCENARIO(idle), SCENARIO(forked_child), SCENARIO(cancelled_thread),
		SCENARIO(own_faults), SCENARIO(broken_rules), SCENARIO(cancelled_verb),
		SCENARIO(closed_descriptors), SCENARIO(main_leaves_before_opening),
		SCENARIO(main_leaves_after_opening), SCENARIO(two_threads),
		SCENARIO(forked_child_opens), SCENARIO(own_bugs), SCENARIO(second_libibverbs),
		SCENARIO(pending_dlerror), SCENARIO(dmabuf_probe), SCENARIO(poster_and_poller),
	};

	for (size_t i = 0; count == 2 && i < COUNT(scenarios); i++) {
		if (!strcmp(arguments[1], scenarios[i].name)) {
			scenarios[i].run();
			return 0;
		}
	}
	FAIL("no such scenario");
}
