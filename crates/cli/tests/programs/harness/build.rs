//! Builds what the tests run, once each.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

const C_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c");
const EXAMPLES: [&str; 2] = ["client", "server"];

pub fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
}

/// The command and its libraries. `cargo test` builds no `cdylib`, so this asks cargo again.
pub fn product() -> &'static [PathBuf] {
    static FILES: LazyLock<[PathBuf; 3]> = LazyLock::new(|| {
        // With examples, dependencies get the features that `cargo test` has just built them with.
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--workspace", "--all-features", "--lib"]);
        cargo.args(EXAMPLES.iter().flat_map(|name| ["--example", name]));
        succeed(cargo.args((!cfg!(debug_assertions)).then_some("--release")));
        ["bnxt-re", "libbnxt_re_preload.so", "libbnxt_re_rs.so"].map(built)
    });
    &*FILES
}

/// The library's client and server, once [`product`] has been built.
pub fn examples() -> [PathBuf; 2] {
    EXAMPLES.map(|name| built("examples").join(name))
}

fn built(name: &str) -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_bnxt-re")).with_file_name(name)
}

pub fn c_program(name: &str) -> PathBuf {
    let sources = Path::new(C_SOURCES);
    let mut files = vec![sources.join("rig.c")];
    match fs::read_dir(sources.join(name)) {
        Ok(entries) => files.extend(entries.map(|entry| entry.unwrap().path())),
        Err(_) => files.push(sources.join(format!("{name}.c"))),
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
    compile("cc", name, &files, &["-libverbs", "-lpthread", "-ldl"])
}

pub fn c_library(name: &str) -> PathBuf {
    let source = Path::new(C_SOURCES).join(format!("{name}.c"));
    compile("cc", &format!("lib{name}.so"), &[source], &["-shared", "-fPIC"])
}

pub fn mpi_program(name: &str) -> PathBuf {
    let source = Path::new(C_SOURCES).join(format!("{name}.c"));
    compile("mpicc", name, &[source], &[])
}

fn compile(compiler: &str, name: &str, files: &[PathBuf], options: &[&str]) -> PathBuf {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let build = || {
        let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        // Another test process may be using the last one.
        let draft = output.with_extension(std::process::id().to_string());
        let mut cc = Command::new(compiler);
        cc.args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-I", C_SOURCES]);
        succeed(cc.arg("-o").arg(&draft).args(files).args(options));
        fs::rename(draft, &output).unwrap();
        output
    };
    BUILT.lock().unwrap().entry(name.to_owned()).or_insert_with(build).clone()
}
