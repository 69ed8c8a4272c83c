//! Builds what the tests run, once each.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

const RIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/c");
/// The directories with C sources, relative to this crate's.
const C_SOURCES: [&str; 3] = ["c", "../provider/tests/c", "../cli/tests/c"];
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
        cargo.args(["build", "--workspace", "--all-features", "--lib", "--bin", "bnxt-re"]);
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

/// A file in cargo's output directory, whose `deps` holds the running test.
fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().with_file_name(name)
}

/// `NAME.c`, or the C files in the directory `NAME`.
fn sources(name: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for directory in C_SOURCES.map(|it| Path::new(env!("CARGO_MANIFEST_DIR")).join(it)) {
        files.push(directory.join(format!("{name}.c")));
        let parts = fs::read_dir(directory.join(name)).into_iter().flatten();
        files.extend(parts.map(|entry| entry.unwrap().path()));
    }
    files.retain(|file| file.is_file() && file.extension().is_some_and(|it| it == "c"));
    assert!(!files.is_empty(), "there is no {name}.c in {C_SOURCES:?}");
    files
}

pub fn c_program(name: &str) -> PathBuf {
    let files = [sources("rig"), sources(name)].concat();
    compile("cc", name, &files, &["-libverbs", "-lpthread", "-ldl"])
}

pub fn sanitized_program(name: &str, sanitizer: &str) -> PathBuf {
    let files = [sources("rig"), sources(name)].concat();
    let options = [&format!("-fsanitize={sanitizer}"), "-libverbs", "-lpthread", "-ldl"];
    compile("cc", &format!("{name}-{sanitizer}"), &files, &options)
}

pub fn c_library(name: &str) -> PathBuf {
    compile("cc", &format!("lib{name}.so"), &sources(name), &["-shared", "-fPIC"])
}

pub fn mpi_program(name: &str) -> PathBuf {
    compile("mpicc", name, &sources(name), &[])
}

fn compile(compiler: &str, name: &str, files: &[PathBuf], options: &[&str]) -> PathBuf {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let build = || {
        let output = built("c").join(name);
        fs::create_dir_all(built("c")).unwrap();
        // Another test process may be using the last one.
        let draft = output.with_extension(std::process::id().to_string());
        let mut cc = Command::new(compiler);
        cc.args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-I", RIG]);
        succeed(cc.arg("-o").arg(&draft).args(files).args(options));
        fs::rename(draft, &output).unwrap();
        output
    };
    BUILT.lock().unwrap().entry(name.to_owned()).or_insert_with(build).clone()
}
