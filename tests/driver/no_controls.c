/* Linked into the C tests for the guest, where no software adapter can be told to misbehave. */
#include "rig.h"

/* The first GID is for RoCE v1 there. This one is for RoCE v2, with the port's IPv4 address. */
__attribute__((constructor)) static void choose_gid(void)
{
	gid_index = 3;
}

long bnxt_re_software_control(const char *name, uint32_t argument)
{
	(void)argument;
	/* `bnxt-re pci --explain` reports what is malformed, and the host looks at that. */
	if (!strcmp(name, "malformed") || getenv("BNXT_RE_TEST_WITHOUT_FAULTS"))
		return 0;
	printf("needs the control %s: ", name);
	exit(0);
}
