/* Preloaded into the tests' programs, whose servers would listen on every address. */
#include <netinet/in.h>
#include <dlfcn.h>

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	int (*next)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
	const struct sockaddr_in *v4 = address.__sockaddr_in__;
	const struct sockaddr_in6 *v6 = address.__sockaddr_in6__;

	if (v4->sin_family == AF_INET && v4->sin_addr.s_addr == INADDR_ANY) {
		struct sockaddr_in loopback = *v4;

		loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		return next(fd, &loopback, sizeof(loopback));
	}
	if (v6->sin6_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&v6->sin6_addr)) {
		struct sockaddr_in6 loopback = *v6;

		/* ::ffff:127.0.0.1, which IPv4 clients reach */
		loopback.sin6_addr.s6_addr32[2] = htonl(0xffff);
		loopback.sin6_addr.s6_addr32[3] = htonl(INADDR_LOOPBACK);
		return next(fd, &loopback, sizeof(loopback));
	}
	return next(fd, v4, length);
}
