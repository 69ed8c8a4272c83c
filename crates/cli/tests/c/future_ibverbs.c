/* A libibverbs whose private ABI is newer than any provider here, so that it lists no device. */
#include <stddef.h>
#include <stdlib.h>

void verbs_register_driver_999(const void *ops)
{
	(void)ops;
}

void **ibv_get_device_list(int *count)
{
	static void *none[1];

	(void)count;
	if (getenv("CRASH"))
		_Exit(99);
	return none;
}

const char *ibv_get_device_name(void *device)
{
	(void)device;
	return NULL;
}

void *ibv_open_device(void *device)
{
	(void)device;
	return NULL;
}
