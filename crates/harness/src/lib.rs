//! Runs programs under `bnxt-re run`, never as root, each test on a fabric of its own.
//!
//! A C program is found by its name, in `c/` here or in `tests/c/` of the provider or the command.
#![expect(missing_docs, reason = "only tests use this crate")]

mod build;
mod network;
mod process;
mod setup;

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use network::ADDRESS;
use network::Network;
pub use process::{Outcome, Running, wait_until};
pub use setup::{CHIPS, Provider, Setup, VENDOR_CHIPS, is_full_run};
use setup::{PATH, is_root};
use tempfile::TempDir;

const OWN_TABLES: &str = "/proc/net";
const NOBODY: u32 = 65534;
/// Below the kernel's range for outgoing connections.
const PORTS: std::ops::Range<u32> = 20000..30000;

/// A working directory with copies of the product, since root's build tree may be closed to others.
pub struct Sandbox {
    network: Option<Network>,
    directory: TempDir,
}

impl Sandbox {
    #[expect(clippy::new_without_default, reason = "it builds and copies the product")]
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("bnxt-re-test").tempdir();
        let sandbox = Self { network: None, directory: directory.unwrap() };
        if is_root() {
            chown(&sandbox.directory, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        for file in build::product().iter().chain([&build::c_library("loopback")]) {
            sandbox.import(file);
        }
        sandbox
    }

    /// Adds `./NAME`, built from `tests/c/NAME.c` or the files in `tests/c/NAME/`.
    pub fn with_c_program(name: &str) -> Self {
        let sandbox = Self::new();
        sandbox.import(&build::c_program(name));
        sandbox
    }

    /// Adds `./NAME-SANITIZER`, built as by [`with_c_program`](Self::with_c_program) but with
    /// `-fsanitize=SANITIZER`.
    pub fn with_sanitized_program(name: &str, sanitizer: &str) -> Self {
        let sandbox = Self::new();
        sandbox.import(&build::sanitized_program(name, sanitizer));
        sandbox
    }

    /// Its programs see only loopback and [`ADDRESS`].
    pub fn with_network() -> Self {
        let mut sandbox = Self::new();
        sandbox.network = Some(Network::new(sandbox.plain("unshare")));
        sandbox
    }

    /// Adds `./libNAME.so`, built from `tests/c/NAME.c`.
    pub fn import_c_library(&self, name: &str) {
        self.import(&build::c_library(name));
    }

    /// Adds `./NAME`, built from `tests/c/NAME.c` for MPI.
    pub fn import_mpi_program(&self, name: &str) {
        self.import(&build::mpi_program(name));
    }

    /// Adds `./client` and `./server`.
    pub fn import_examples(&self) {
        build::examples().iter().for_each(|file| self.import(file));
    }

    /// Copies `file` in, for everyone to read and run.
    pub fn import(&self, file: &Path) {
        // A copy made in this process could be open for writing in a child that another thread
        // has just forked, and then could not be run.
        build::succeed(Command::new("install").arg(file).arg(self.directory.path()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A command that runs here, with no adapter. Its servers cannot be reached from outside.
    pub fn plain(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = match &self.network {
            Some(network) => network.command(program),
            None => Command::new(program),
        };
        command.current_dir(&self.directory).env_clear();
        command.env("PATH", PATH).env("HOME", self.directory.path());
        command.env("BNXT_RE_DIR", self.path("meeting"));
        if self.network.is_none() {
            command.env("LD_PRELOAD", self.path("libloopback.so"));
        }
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// `bnxt-re run` with the words of `line`: any further options, then the program.
    pub fn command(&self, setup: Setup, line: &str) -> Command {
        let mut command = self.plain(self.path("bnxt-re"));
        command.arg("run");
        setup.apply(&mut command);
        command.args(line.split_whitespace());
        command
    }

    pub fn start(&self, setup: Setup, line: &str) -> Running {
        Running::start(&mut self.command(setup, line))
    }

    /// Runs `line`, which must succeed, and gives its output.
    pub fn run(&self, setup: Setup, line: &str) -> String {
        self.start(setup, line).finish().success()
    }

    /// Runs `line` with an imported C library preloaded before the shim.
    pub fn run_with_library(&self, name: &str, setup: Setup, line: &str) -> Outcome {
        let mut command = self.command(setup, line);
        command.env("LD_PRELOAD", self.path(&format!("lib{name}.so")));
        Running::start(&mut command).finish()
    }

    /// As [`run`](Self::run), where our provider has no callback and the shim traps its stores. It
    /// then posts, and finds a CQ empty, as it does on hardware.
    #[cfg(target_arch = "x86_64")]
    pub fn run_trapped(&self, setup: Setup, line: &str) -> String {
        self.import_c_library("trapped_doorbells");
        self.run_with_library("trapped_doorbells", setup, line).success()
    }

    /// Runs `line` as a server and as its client, which meet by TCP. Gives both outputs.
    pub fn run_pair(&self, setup: Setup, line: &str) -> [String; 2] {
        self.run_between([setup; 2], [line; 2])
    }

    /// As [`run_pair`](Self::run_pair), where the server and the client differ.
    pub fn run_between(&self, setups: [Setup; 2], lines: [&str; 2]) -> [String; 2] {
        let port = free_port();
        let mut server = self.start(setups[0], &format!("{} -p {port}", lines[0]));
        wait_until("the server listens", || self.is_listening(port) || server.has_ended());
        let client = self.start(setups[1], &format!("{} -p {port} 127.0.0.1", lines[1]));
        Running::finish_both([server, client]).map(Outcome::success)
    }

    pub fn is_listening(&self, port: u16) -> bool {
        let tables = self.network.as_ref().map_or(OWN_TABLES.into(), Network::tables);
        sockets(&tables).any(|socket| socket == (port, true))
    }

    /// What tshark prints for a capture.
    pub fn tshark(&self, file: &str, options: &str) -> String {
        let mut command = self.plain("tshark");
        command.args(["-n", "-r", file, "-o", "ip.check_checksum:TRUE"]);
        Running::start(command.args(options.split_whitespace())).finish().success()
    }
}

/// A TCP port that nothing else in this process will be given.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id() * 101;
    let next = |_| PORTS.start + (start + NEXT.fetch_add(1, Relaxed)) % PORTS.len() as u32;
    let mut ports = PORTS.map(next).map(|port| port as u16);
    // Finding out by listening could leak the socket into a child that is being forked.
    ports.find(|&port| !sockets(OWN_TABLES).any(|(local, _)| local == port)).unwrap()
}

/// Each TCP socket's port, and whether it listens.
fn sockets(tables: &str) -> impl Iterator<Item = (u16, bool)> + use<> {
    const LISTEN: &str = "0A";
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("{tables}/{table}")));
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let port = u16::from_str_radix(fields.get(1)?.split_once(':')?.1, 16).ok()?;
        Some((port, *fields.get(3)? == LISTEN))
    };
    let tables = tables.into_iter().flatten();
    tables.flat_map(move |table| table.lines().filter_map(parse).collect::<Vec<_>>())
}
