//! The adapter's parts of `/sys` and `/dev`, as real files, so that every way to read them works.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use bnxt_re_sim::reserved::Reserved;
use bnxt_re_sim::{PCI_BUS, Sysfs, SysfsEntry};

const READ_ONLY: u32 = 0o444;
/// How the name of a tree's directory starts.
const TREE: &str = "/tree-";
/// The newest trees stay even if no process holds them, since one may be a working directory.
const KEPT_TREES: usize = 16;
const NODES: &str = "/dev/infiniband";
/// Those below `/sys` hide the machine's own RDMA devices.
const ROOTS: [&str; 5] = [
    NODES,
    "/sys/class/infiniband",
    "/sys/class/infiniband_verbs",
    "/sys/class/misc/rdma_cm",
    "/sys/module/bnxt_re",
];
/// The adapter has what starts with one of these and its PCI bus.
const PCI_ROOTS: [&str; 2] = ["/sys/devices/pci", "/sys/bus/pci/devices/"];

pub fn serves(path: &str) -> bool {
    let below = |root| path.strip_prefix(root);
    ROOTS.into_iter().filter_map(below).any(|rest| rest.is_empty() || rest.starts_with('/'))
        || PCI_ROOTS.into_iter().filter_map(below).any(|rest| rest.starts_with(PCI_BUS))
}

/// The name of the device node at `path`.
pub fn node_name(path: &str) -> Option<&str> {
    let name = path.strip_prefix(NODES)?.trim_start_matches('/');
    (!matches!(name, "" | "." | "..")).then_some(name)
}

/// What a program calls the file that is really at `place`, if that is in a tree.
pub fn original_path(place: &[u8]) -> Option<&str> {
    let start = place.windows(TREE.len()).rposition(|part| part == TREE.as_bytes())?;
    let rest = str::from_utf8(&place[start + TREE.len()..]).ok()?;
    Some(rest.trim_start_matches(|letter: char| letter.is_ascii_hexdigit()))
        .filter(|path| path.starts_with("/sys/") || serves(path))
}

/// A copy of the adapter's files. It is named after its contents, so processes share it.
pub struct Tree {
    directory: PathBuf,
    copy: Option<Snapshot>,
}

struct Snapshot {
    of: Arc<Sysfs>,
    root: PathBuf,
    /// Keeps other processes from removing it.
    _lock: Reserved<File>,
}

impl Tree {
    /// The copies will be in `directory`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self { directory: path::absolute(directory)?, copy: None })
    }

    /// Where the file that a program calls `path` really is, while `sysfs` is current.
    pub fn locate(&mut self, sysfs: Arc<Sysfs>, path: &str) -> io::Result<PathBuf> {
        let copy = match &mut self.copy {
            Some(copy) if Arc::ptr_eq(&copy.of, &sysfs) => copy,
            stale => stale.insert(publish(sysfs, &self.directory)?),
        };
        Ok(copy.root.join(path.trim_start_matches('/')))
    }
}

fn publish(sysfs: Arc<Sysfs>, directory: &Path) -> io::Result<Snapshot> {
    let mut hasher = DefaultHasher::new();
    sysfs.hash(&mut hasher);
    let root = directory.join(format!("{}{:x}", &TREE[1..], hasher.finish()));
    loop {
        match File::open(&root) {
            Ok(lock) => {
                lock.lock_shared()?;
                if root.exists() {
                    return Ok(Snapshot { of: sysfs, root, _lock: Reserved::new(lock) });
                }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                remove_unused(directory)?;
                let draft = tempfile::tempdir_in(directory)?;
                write(&sysfs, draft.path())?;
                // Another process may have won the race.
                fs::rename(&draft, &root).or_else(|it| root.exists().then_some(()).ok_or(it))?;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Each network, and each change to one, has a tree of its own, and they would fill `/dev/shm`.
fn remove_unused(directory: &Path) -> io::Result<()> {
    let entries = fs::read_dir(directory)?.flatten();
    let mut trees: Vec<_> = entries
        .filter(|entry| entry.file_name().to_str().is_some_and(|it| it.starts_with(&TREE[1..])))
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    trees.sort();
    for (_, root) in trees.iter().rev().skip(KEPT_TREES) {
        if let Ok(lock) = File::open(root)
            && lock.try_lock().is_ok()
        {
            // It goes in one step, so that nobody finds half of it.
            let bin = tempfile::tempdir_in(directory)?;
            _ = fs::rename(root, &bin);
            drop(lock);
        }
    }
    Ok(())
}

fn write(sysfs: &Sysfs, root: &Path) -> io::Result<()> {
    let mut written = HashMap::new();
    for (path, entry) in sysfs.entries() {
        let place = root.join("sys").join(path);
        place.parent().map_or(Ok(()), fs::create_dir_all)?;
        let contents = match entry {
            SysfsEntry::File(contents) => contents,
            // Whoever opens it is given another file, with the value.
            SysfsEntry::Counter { .. } => "",
            SysfsEntry::Link(target) => {
                symlink(relative(path, target), place)?;
                continue;
            }
        };
        // Most files are empty GIDs, which would take a page each. A counter is known by its name.
        if !contents.is_empty()
            && written.get(contents).is_some_and(|same| fs::hard_link(same, &place).is_ok())
        {
            continue;
        }
        fs::write(&place, contents)?;
        // The shim does not see a relative path for what it is.
        fs::set_permissions(&place, PermissionsExt::from_mode(READ_ONLY))?;
        written.insert(contents, place);
    }
    let nodes = root.join(NODES.trim_start_matches('/'));
    fs::create_dir_all(&nodes)?;
    // To `stat` and `access` a node is then a character device that anyone may use.
    sysfs.nodes().try_for_each(|(name, _)| symlink("/dev/null", nodes.join(name)))
}

/// The way from the link at `path` to `target`. As in sysfs, it ends in the target's name.
fn relative(path: &str, target: &str) -> String {
    let [from, to] = [path, target].map(|path| path.split('/').collect::<Vec<_>>());
    let shared = from.iter().zip(&to[..to.len() - 1]).take_while(|(a, b)| a == b).count();
    "../".repeat(from.len() - 1 - shared) + &to[shared..].join("/")
}
