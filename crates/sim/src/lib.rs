//! A software bnxt_re adapter: a model of the kernel driver and the NIC.
