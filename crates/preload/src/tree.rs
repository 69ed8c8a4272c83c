//! The adapter's parts of `/sys` and `/dev`, as real files, so that every way to read them works.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use bnxt_re_sim::{PCI_BUS, Sysfs, SysfsEntry};

const READ_ONLY: u32 = 0o444;
/// How the name of a tree's directory starts.
const TREE: &str = "/tree-";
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

/// A copy of the adapter's files. It is named after its contents, so processes share it and nobody
/// has to clean up.
pub struct Tree {
    directory: PathBuf,
    copied: Option<(Arc<Sysfs>, PathBuf)>,
}

impl Tree {
    /// The copies will be in `directory`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self { directory: path::absolute(directory)?, copied: None })
    }

    /// Where the file that a program calls `path` really is, while `sysfs` is current.
    pub fn locate(&mut self, sysfs: Arc<Sysfs>, path: &str) -> io::Result<PathBuf> {
        let (_, root) = match &mut self.copied {
            Some(copied) if Arc::ptr_eq(&copied.0, &sysfs) => copied,
            stale => stale.insert((sysfs.clone(), publish(&sysfs, &self.directory)?)),
        };
        Ok(root.join(path.trim_start_matches('/')))
    }
}

fn publish(sysfs: &Sysfs, directory: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    sysfs.hash(&mut hasher);
    let root = directory.join(format!("{}{:x}", &TREE[1..], hasher.finish()));
    if !root.exists() {
        let draft = tempfile::tempdir_in(directory)?;
        write(sysfs, draft.path())?;
        // Another process may have won the race.
        fs::rename(&draft, &root).or_else(|error| root.exists().then_some(()).ok_or(error))?;
    }
    Ok(root)
}

fn write(sysfs: &Sysfs, root: &Path) -> io::Result<()> {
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
        fs::write(&place, contents)?;
        // The shim does not see a relative path for what it is.
        fs::set_permissions(place, PermissionsExt::from_mode(READ_ONLY))?;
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
