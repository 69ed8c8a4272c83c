/*
 * Preloaded before the shim, this makes dlsym give NULL for the shim's doorbell. Our provider then
 * stores its doorbells as on hardware, and the shim does not trap stock's.
 */
__asm__(".globl bnxt_re_software_doorbell\n"
	".set bnxt_re_software_doorbell, 0");
