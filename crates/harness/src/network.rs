//! A network of the test's own, for programs that pass over loopback or pick an address themselves.

use std::ffi::OsStr;
use std::process::Command;

use crate::process::{Running, wait_until};

/// The one address there besides loopback's, from a range that is kept for documentation.
pub const ADDRESS: &str = "192.0.2.1";

/// A network namespace whose only link leads back into it.
pub struct Network {
    keeper: Running,
}

impl Network {
    /// `unshare` is that program's command, with the user and environment to run it in.
    pub fn new(mut unshare: Command) -> Self {
        // Link-local addresses would appear while the programs start, and change the GID table.
        let script = format!(
            "ip link set lo up
            ip link add test0 type veth peer name test1
            for end in test0 test1; do ip link set $end mtu 9000 addrgenmode none; done
            for end in test0 test1; do ip link set $end up; done
            ip address add {ADDRESS}/24 dev test0
            until ip link show test0 | grep -q 'state UP'; do sleep 0.05; done
            echo ready
            exec sleep 3600"
        );
        unshare.args(["--map-current-user", "--keep-caps", "--net"]);
        let mut keeper = Running::start(unshare.args(["sh", "-ec", &script]));
        wait_until("the network is up", || keeper.has_ended() || keeper.output().contains("ready"));
        assert!(!keeper.has_ended(), "this test needs a network namespace: {}", keeper.output());
        Self { keeper }
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--user", "--net", "--preserve-credentials", "--target"]);
        command.arg(self.keeper.id().to_string()).arg(program);
        command
    }

    /// Where its tables of sockets are.
    pub fn tables(&self) -> String {
        format!("/proc/{}/net", self.keeper.id())
    }
}
