//! Real programs under `bnxt-re run`.
//!
//! By default each test runs a quick cut. With `BNXT_RE_TEST_ALL` set it runs its full matrix.

mod capture;
mod command;
mod connections;
mod doctor;
mod interfaces;
mod load;
mod middleware;
mod process;
mod python_suite;
mod scenarios;
mod selftest;
mod summary;
mod sysfs;
mod utilities;
