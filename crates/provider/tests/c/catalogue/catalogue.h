/* The ways that a bnxt_re provider has been seen to fail, each with the right result. */
#pragma once

#include "rig.h"

enum {
	SLOT = 16,
	HEADER_SLOTS = 2,
	/* Offsets in a WQE. */
	WQE_TYPE = 0,
	WQE_FLAGS = 1,
	WQE_SLOTS = 2,
	WQE_INLINE_FLAG = 0x10,
	/* More requests than it takes to lap a ring of the default shape. */
	LAPS = 1500,
};

void add_case(const char *name, const char *chips, void (*run)(void));

/* Defines a case for the chips named. Each runs in a process of its own, on an open device. */
#define CASE_ON(chips, name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) { add_case(#name, chips, name); } \
	static void name(void)
#define CASE(name) CASE_ON("p4 p5 p7", name)

/* Starts a new record of what crosses to the adapter. */
void start_trace(void);
/* The number of records that hold `text`. */
int count_traced(const char *text);
/* The bytes that end the last such record. */
const uint8_t *last_traced(const char *text);
/* Waits for the next asynchronous event of this type, and acknowledges it. */
struct ibv_async_event await_event(enum ibv_event_type type);
bool is_readable(int fd, int milliseconds);
