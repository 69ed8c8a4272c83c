//! Real programs under `bnxt-re run`.
//!
//! By default each test runs a quick cut. With `BNXT_RE_TEST_ALL` set it runs its full matrix.

mod c_interface;
mod capture;
mod command;
mod connections;
mod differential;
mod doctor;
mod harness;
mod middleware;
mod python_suite;
mod selftest;
mod stress;
mod utilities;
