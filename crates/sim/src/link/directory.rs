//! The meeting place: a directory that no other user can enter or replace.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use crate::os::user;

const OWNER_ONLY: u32 = 0o700;
const OTHERS: u32 = 0o077;
const WRITABLE_BY_ALL: u32 = 0o002;
const ROOT: u32 = 0;

/// Where this user's processes meet unless told otherwise.
pub fn default_directory() -> PathBuf {
    let memory = Path::new("/dev/shm");
    let parent = if memory.is_dir() { memory } else { Path::new("/tmp") };
    parent.join(format!("bnxt-re-{}", user()))
}

/// Makes `directory` if it is missing, and refuses one that another user could get into or
/// replace. Programs load libraries through links in it.
pub fn make_private_directory(directory: &Path) -> io::Result<()> {
    let explain = |error: io::Error| {
        io::Error::new(error.kind(), format!("{}: {error}", directory.display()))
    };
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(OWNER_ONLY);
    builder.create(directory).map_err(explain)?;
    let entry = fs::symlink_metadata(directory).map_err(explain)?;
    let target = fs::metadata(directory).map_err(explain)?;
    let reason = if entry.uid() != user() || target.uid() != user() {
        "it belongs to another user"
    } else if target.mode() & OTHERS != 0 {
        "it is open to other users (mend that with chmod 700)"
    } else {
        return check_way_to(&path::absolute(directory)?).map_err(explain);
    };
    Err(explain(io::Error::new(io::ErrorKind::PermissionDenied, reason)))
}

/// Refuses `path` if another user could change where it leads.
fn check_way_to(path: &Path) -> io::Result<()> {
    for step in path.ancestors() {
        // Without a trailing slash, which would follow a link.
        let step = step.components().as_path();
        let entry = fs::symlink_metadata(step)?;
        let flaw = if ![ROOT, user()].contains(&entry.uid()) && !may_be_root(entry.uid()) {
            "belongs to another user"
        } else if entry.is_symlink() {
            check_way_to(&step.with_file_name(fs::read_link(step)?))?;
            continue;
        } else if entry.mode() & (WRITABLE_BY_ALL | libc::S_ISVTX) == WRITABLE_BY_ALL {
            "is writable by all (mend that with chmod +t)"
        } else {
            continue;
        };
        let reason = format!("it could be replaced, as {} {flaw}", step.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
    }
    Ok(())
}

/// In a user namespace, all owners from outside it show as one ID, root among them.
fn may_be_root(owner: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let maps_everyone = read("/proc/self/uid_map").contains(&u32::MAX.to_string());
    !maps_everyone && read("/proc/sys/kernel/overflowuid").trim().parse() == Ok(owner)
}
