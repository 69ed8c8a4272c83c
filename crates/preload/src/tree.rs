//! The adapter's parts of `/sys` and `/dev`, as real files, so that every way to read them works.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use bnxt_re::kernel::boundary::Host;

const READ_ONLY: u32 = 0o444;
const NODES: &str = "/dev/infiniband";
/// Those below `/sys` hide the machine's own RDMA devices.
const ROOTS: [&str; 5] = [
    NODES,
    "/sys/class/infiniband",
    "/sys/class/infiniband_verbs",
    "/sys/class/misc/rdma_cm",
    "/sys/module/bnxt_re",
];

pub fn serves(path: &str) -> bool {
    let below = |root| path.strip_prefix(root);
    ROOTS.into_iter().filter_map(below).any(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The name of the device node at `path`.
pub fn node_name(path: &str) -> Option<&str> {
    let name = path.strip_prefix(NODES)?.trim_start_matches('/');
    (!matches!(name, "" | "." | "..")).then_some(name)
}

pub struct Tree {
    root: PathBuf,
    /// Contents by path below `/sys`.
    files: BTreeMap<String, String>,
}

impl Tree {
    /// Copies `host`'s files into `directory`. The copy is named after its contents, so processes
    /// share it and nobody has to clean up.
    pub fn publish(host: &dyn Host, directory: &Path) -> io::Result<Self> {
        let mut files = BTreeMap::new();
        collect(host, "class", &mut files);
        collect(host, "module", &mut files);
        let mut hasher = DefaultHasher::new();
        files.hash(&mut hasher);
        let root = std::path::absolute(directory)?.join(format!("tree-{:x}", hasher.finish()));
        let tree = Self { root, files };
        if !tree.root.exists() {
            let draft = tempfile::tempdir_in(directory)?;
            tree.write(draft.path())?;
            // Another process may have won the race.
            fs::rename(&draft, &tree.root)
                .or_else(|error| tree.root.exists().then_some(()).ok_or(error))?;
        }
        Ok(tree)
    }

    fn write(&self, root: &Path) -> io::Result<()> {
        for (path, contents) in &self.files {
            let path = root.join("sys").join(path);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&path, contents)?;
            // The shim does not see a relative path for what it is.
            fs::set_permissions(path, PermissionsExt::from_mode(READ_ONLY))?;
        }
        let nodes = root.join(NODES.trim_start_matches('/'));
        fs::create_dir_all(&nodes)?;
        // To `stat` and `access` a node is then a character device that anyone may use.
        self.nodes().try_for_each(|(name, _)| symlink("/dev/null", nodes.join(name)))
    }

    /// Where the file that a program calls `path` really is.
    pub fn locate(&self, path: &str) -> io::Result<CString> {
        let place = self.root.join(path.trim_start_matches('/'));
        Ok(CString::new(place.into_os_string().into_vec())?)
    }

    /// The file at `path` below `/sys`, less its newline.
    pub fn read(&self, path: &str) -> Option<&str> {
        self.files.get(path).map(|contents| contents.trim_end())
    }

    /// Each device node's name and its directory below `/sys`.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, &str)> {
        let directories = self.files.keys().filter_map(|path| path.strip_suffix("/dev"));
        directories.filter_map(|directory| Some((directory.rsplit_once('/')?.1, directory)))
    }

    pub fn device_number(&self, node: &str) -> Option<libc::dev_t> {
        let (_, directory) = self.nodes().find(|&(name, _)| name == node)?;
        let (major, minor) = self.read(&format!("{directory}/dev"))?.split_once(':')?;
        Some(libc::makedev(major.parse().ok()?, minor.parse().ok()?))
    }
}

/// Files that cannot be read, such as an unused GID's type, are left out.
fn collect(host: &dyn Host, path: &str, files: &mut BTreeMap<String, String>) {
    if let Ok(contents) = host.read_sysfs(path) {
        files.insert(path.to_owned(), contents);
        return;
    }
    for name in host.list_sysfs(path).unwrap_or_default() {
        collect(host, &format!("{path}/{name}"), files);
    }
}
