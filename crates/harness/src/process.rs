//! Child processes that cannot outlive their test or hang it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// Only a hang takes this long, however loaded the machine.
const PATIENCE: Duration = Duration::from_secs(240);
/// How long a program has to end once its peer has failed.
const GRACE: Duration = Duration::from_secs(2);

fn becomes_true(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(becomes_true(PATIENCE, condition), "gave up waiting until {what}");
}

/// A process, in a group of its own, which is killed if this is dropped.
pub struct Running {
    child: Child,
    output: File,
    description: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::tempfile().unwrap();
        let description = format!("{command:?}");
        command.stdin(Stdio::null()).process_group(0);
        command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
        let child = command.spawn().unwrap_or_else(|error| panic!("{description}: {error}"));
        Self { child, output, description }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.status().is_some()
    }

    /// What it has written so far, to both streams.
    pub fn output(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().unwrap().len() as usize];
        self.output.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Sends a signal, by name, to the process and its children.
    pub fn signal(&mut self, name: &str) {
        if !self.has_ended() {
            let kill = format!("kill -{name} -{}", self.id());
            Command::new("sh").args(["-c", &kill]).status().unwrap();
        }
    }

    pub fn finish(self) -> Outcome {
        self.finish_within(PATIENCE)
    }

    pub fn finish_within(mut self, limit: Duration) -> Outcome {
        if !becomes_true(limit, || self.has_ended()) {
            self.signal("KILL");
            self.description += " (killed for taking too long)";
        }
        let status = self.child.wait().unwrap();
        Outcome { status, output: self.output(), description: self.description.clone() }
    }

    /// Waits for two peers. If one fails, the other is not left waiting for it.
    pub fn finish_both(mut peers: [Self; 2]) -> [Outcome; 2] {
        becomes_true(PATIENCE, || {
            let statuses = peers.each_mut().map(Self::status);
            statuses.iter().all(Option::is_some)
                || statuses.iter().flatten().any(|status| !status.success())
        });
        let outcomes = peers.map(|peer| peer.finish_within(GRACE));
        if outcomes.iter().any(|outcome| !outcome.status.success()) {
            outcomes.iter().for_each(|outcome| println!("{outcome}"));
        }
        outcomes
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal("KILL");
        _ = self.child.wait();
    }
}

/// How a process ended.
pub struct Outcome {
    pub status: ExitStatus,
    pub output: String,
    description: String,
}

impl Outcome {
    /// The output of a process that must have succeeded.
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self}");
        self.output
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\n{}\n{}", self.description, self.status, self.output)
    }
}
