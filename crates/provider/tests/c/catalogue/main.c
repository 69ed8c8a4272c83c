/* Runs the cases named, or all that suit the chip. Those named slow_* run only by name. */
#include "catalogue.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_CASES = 128, MAX_LINE = 4096, PATIENCE_SECONDS = 200 };

static struct entry {
	const char *name, *chips;
	void (*run)(void);
} cases[MAX_CASES];
static int case_count, trace = -1;

void add_case(const char *name, const char *chips, void (*run)(void))
{
	CHECK(case_count < MAX_CASES);
	cases[case_count++] = (struct entry){ name, chips, run };
}

void start_trace(void)
{
	CHECK((trace = memfd_create("trace", 0)) >= 0);
	control("trace", trace);
}

static int scan_trace(const char *text, char last[MAX_LINE])
{
	char line[MAX_LINE];
	int count = 0;

	snprintf(line, sizeof(line), "/proc/self/fd/%d", trace);
	FILE *file = fopen(line, "r");

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		if (strstr(line, text) && ++count)
			strcpy(last, line);
	fclose(file);
	return count;
}

int count_traced(const char *text)
{
	return scan_trace(text, (char[MAX_LINE]){});
}

const uint8_t *last_traced(const char *text)
{
	static uint8_t bytes[MAX_LINE / 2];
	char line[MAX_LINE];

	CHECK(scan_trace(text, line));
	memset(bytes, 0, sizeof(bytes));
	const char *digits = strrchr(line, ' ') + 1;

	for (int i = 0; sscanf(digits + 2 * i, "%2hhx", &bytes[i]) == 1; i++)
		;
	return bytes;
}

bool is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

struct ibv_async_event await_event(enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	return event;
}

static bool passes(const struct entry *entry)
{
	int status;

	fflush(stdout);
	pid_t child = fork();

	if (!child) {
		alarm(PATIENCE_SECONDS);
		open_device();
		entry->run();
		EQUAL(control("malformed", 0), 0);
		exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	printf("%s %s%s%s\n", status ? "FAILED" : "ok", entry->name, WIFSIGNALED(status) ? ": " : "",
	       WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "");
	return !status;
}

static bool is_wanted(const struct entry *entry, char **names)
{
	if (!*names) {
		char generation[3] = {};

		memcpy(generation, getenv("BNXT_RE_INTERNAL_CHIP"), 2);
		return strstr(entry->chips, generation) && strncmp(entry->name, "slow_", 5);
	}
	while (*names && strcmp(*names, entry->name))
		names++;
	return *names;
}

int main(int count, char **arguments)
{
	int run = 0, passed = 0;

	CHECK(count > 0);
	for (int i = 0; i < case_count; i++)
		if (is_wanted(&cases[i], arguments + 1) && ++run)
			passed += passes(&cases[i]);
	printf("%d of %d cases hold\n", passed, run);
	return !run || passed != run;
}
