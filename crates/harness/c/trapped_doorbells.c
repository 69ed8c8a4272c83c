/*
 * Preloaded before the shim, this has our provider store its doorbells as on hardware, and the shim
 * trap them as it does stock's.
 */
#include "plain_doorbells.c"

const char bnxt_re_software_trap_all;
