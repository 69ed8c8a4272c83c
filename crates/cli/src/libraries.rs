//! Finds the shim and the provider, and gives them names that the loaders accept.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use bnxt_re::abi::libibverbs::PRIVATE_ABIS;

const SHIM: &str = "libbnxt_re_preload";
const PROVIDER: &str = "libbnxt_re_rs";
/// Relative to the command's directory: as cargo builds them, and as they are installed.
const PLACES: [&str; 3] = [".", "../lib/bnxt-re", "../lib"];
/// These separate the entries of `LD_PRELOAD` and `RDMAV_DRIVERS`, and cannot be escaped.
const SEPARATORS: [u8; 3] = *b" :;";

/// The shim's entry for `LD_PRELOAD`. Links that it needs go in `private`.
pub fn shim(private: &Path) -> Result<PathBuf> {
    let stem = loadable(SHIM, &[".so".to_owned()], private)?;
    Ok(stem.with_extension("so"))
}

/// The provider's entry for `RDMAV_DRIVERS`. Links that it needs go in `private`.
pub fn provider(private: &Path) -> Result<PathBuf> {
    loadable(PROVIDER, &provider_suffixes(), private)
}

/// The provider's entry for `RDMAV_DRIVERS`, if it has been installed with its links.
pub fn installed_provider() -> Option<PathBuf> {
    in_place(&provider_file().ok()?, PROVIDER, &provider_suffixes())
}

/// The provider's shared object.
pub fn provider_file() -> Result<PathBuf> {
    find(PROVIDER)
}

fn provider_suffixes() -> [String; PRIVATE_ABIS.len()] {
    PRIVATE_ABIS.map(|abi| format!("-rdmav{abi}.so"))
}

fn find(name: &str) -> Result<PathBuf> {
    let command = env::current_exe().context("cannot tell where this command is")?;
    let home = command.parent().unwrap_or(&command);
    let file = format!("{name}.so");
    let mut places = PLACES.iter().filter_map(|place| home.join(place).canonicalize().ok());
    match places.find(|place| place.join(&file).is_file()) {
        Some(place) => Ok(place.join(file)),
        None => bail!(
            "{file} is neither in {} nor in ../lib/bnxt-re from there. `cargo install` leaves \
             libraries out: run `make install` in the source tree, or install the .deb",
            home.display()
        ),
    }
}

/// A path that names the library once any of `suffixes` is appended.
fn loadable(name: &str, suffixes: &[String], private: &Path) -> Result<PathBuf> {
    let library = find(name)?;
    if let Some(stem) = in_place(&library, name, suffixes) {
        return Ok(stem);
    }
    // Each build has its own links, so that several can run at once.
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let links = private.join(format!("links-{:x}", hasher.finish()));
    if has_separator(&links) {
        bail!(
            "{}: the loader cannot use a path with a space, colon or semicolon",
            private.display()
        );
    }
    fs::create_dir_all(&links).with_context(|| format!("cannot make {}", links.display()))?;
    for suffix in suffixes {
        let link = links.join(format!("{name}{suffix}"));
        if let Err(error) = symlink(&library, &link)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error).with_context(|| format!("cannot make {}", link.display()));
        }
    }
    Ok(links.join(name))
}

/// As [`loadable`], if the library's own directory will do.
fn in_place(library: &Path, name: &str, suffixes: &[String]) -> Option<PathBuf> {
    let exists = |suffix| library.with_file_name(format!("{name}{suffix}")).exists();
    (suffixes.iter().all(exists) && !has_separator(library)).then(|| library.with_file_name(name))
}

fn has_separator(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().iter().any(|byte| SEPARATORS.contains(byte))
}
