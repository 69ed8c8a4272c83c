//! The C provider, through libibverbs, on the software adapter. The programs are in `tests/c`.
//!
//! By default each test runs a quick cut. With `BNXT_RE_TEST_ALL` set it runs its full matrix.

mod catalogue;
mod differential;
mod loading;
mod stress;
