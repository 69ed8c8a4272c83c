//! The totals of `bnxt-re run --summary`, which a program and its children add to.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{array, fmt, io, process};

use crate::function::Function;
use crate::link::Totals;

const NOUNS: [&str; 4] = ["requests", "bytes", "resends", "violations"];
/// After those comes the number of adapters that have started.
const ADAPTERS: usize = NOUNS.len();
type Counts = [u64; ADAPTERS + 1];

/// The totals so far. Their file is removed when this is dropped.
pub struct Summary {
    path: PathBuf,
    totals: Totals,
}

impl Summary {
    /// Makes a file for new totals in `directory`.
    pub fn create(directory: &Path) -> io::Result<Self> {
        // Containers that share the directory may have the same process IDs.
        let path = directory.join(format!("summary-{}-{:x}", process::id(), fastrand::u64(..)));
        Ok(Self { totals: Totals::map(&File::create_new(&path)?)?, path })
    }

    /// The file that the program's adapters must add to.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds these totals to those of an enclosing `run`.
    pub fn add_to(&self, path: &Path) -> io::Result<()> {
        open(path)?.inspect(|totals| totals.add(0, self.counts()));
        Ok(())
    }

    fn counts(&self) -> Counts {
        array::from_fn(|index| self.totals.get(index))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.counts();
        // Always the plural, so that one pattern matches every line.
        let parts: [_; ADAPTERS] = array::from_fn(|at| format!("{} {}", counts[at], NOUNS[at]));
        f.write_str(&parts.join(", "))?;
        if counts[ADAPTERS] == 0 {
            f.write_str(" (no process found the adapter; a statically linked one cannot)")?;
        }
        Ok(())
    }
}

impl Drop for Summary {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// `None` if the summary has been printed already, as a daemon may find.
fn open(path: &Path) -> io::Result<Option<Totals>> {
    match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => Totals::map(&file?).map(Some),
    }
}

/// One adapter's part in a summary.
pub struct Contribution {
    totals: Totals,
    slot: usize,
    published: Counts,
}

impl Contribution {
    pub fn join(path: &Path, slot: usize) -> io::Result<Option<Self>> {
        Ok(open(path)?.map(|totals| Self { totals, slot, published: Counts::default() }))
    }

    /// Adds what has happened since the last call.
    pub fn publish(&mut self, functions: &[Function]) {
        let mut counts = [0, 0, 0, 0, 1];
        for Function { kernel, nic, .. } in functions {
            let it = nic.counters();
            let own = [it.requests, it.request_bytes, it.resent_pkts, kernel.driver.log.total];
            counts.iter_mut().zip(own).for_each(|(sum, count)| *sum += count);
        }
        let growth = counts.iter().zip(self.published).map(|(now, before)| now - before);
        self.totals.add(self.slot, growth);
        self.published = counts;
    }
}
