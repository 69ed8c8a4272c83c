/* Run by `make portable`: functions that glibc 2.28 lacks work where the shim has their names. */
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <string.h>
#include <sys/stat.h>

#define CALL(name, ...) ((int (*)())dlsym(RTLD_DEFAULT, name))(__VA_ARGS__)

int main(void)
{
	const char *device = "/sys/class/infiniband/bnxt_re0";
	int node = open("/dev/infiniband/uverbs0", O_RDWR), high = fcntl(0, F_DUPFD, 500);
	struct stat status;

	assert(!strcmp(gnu_get_libc_version(), "2.28") && node >= 0 && high >= 0);
	assert(!CALL("stat", device, &status) && S_ISDIR(status.st_mode));
	assert(!CALL("lstat64", device, &status) && S_ISLNK(status.st_mode));
	assert(!CALL("fstatat64", AT_FDCWD, "/", &status, 0) && S_ISDIR(status.st_mode));
	assert(!CALL("fstat", node, &status) && S_ISCHR(status.st_mode));
	CALL("closefrom", 3);
	assert(fcntl(node, F_GETFD) < 0 && fcntl(high, F_GETFD) < 0);
	return 0;
}
