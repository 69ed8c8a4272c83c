//! The adapter as its users see it.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use bnxt_re::kernel::boundary::{DoorbellCallback, Host};
use bnxt_re_nic::{Config, Nic};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::controls::Controls;
use crate::device::Device;
use crate::engine::{self, Engine};
use crate::function::Function;
use crate::host::Machine;
use crate::kernel::{EventFiles, Kernel, Model, Sysfs};
use crate::link::{Capture, Fabric, Link};
use crate::netdev::{Netdev, Netdevs};
use crate::nldev;
use crate::profile::Profile;
use crate::summary::Contribution;
use crate::violation::{Violation, ViolationKind};

/// Another process may have to wait for a processor, as no NIC does.
const SHORTEST_TIMEOUT_WITH_PEERS: Duration = Duration::from_millis(50);

/// One software adapter. Contexts opened on it reach each other.
///
/// A clone is the same adapter. It lives as long as any clone or context does.
///
/// ```
/// use bnxt_re_sim::{Adapter, Profile};
///
/// let adapter = Adapter::builder(Profile::P7).loss(0.01).seed(7).build()?;
/// let context = adapter.open()?;
/// assert_eq!(context.chip(), bnxt_re::Chip::P7);
/// assert_eq!(adapter.violations(), []);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Adapter {
    profile: Profile,
    machine: Machine,
    events: Arc<[Arc<EventFiles>]>,
}

/// Sets up an [`Adapter`].
#[must_use]
pub struct Builder {
    profile: Profile,
    loss: f64,
    seed: u64,
    reuse_keys: bool,
    report_to_stderr: bool,
    fabric: Option<Fabric>,
    capture: Option<Capture>,
    interfaces: Vec<String>,
    summary: Option<PathBuf>,
}

impl Builder {
    /// Loses this share of packets, from 0 to 1.
    pub fn loss(mut self, share: f64) -> Self {
        self.loss = share;
        self
    }

    /// Seeds the choice of lost packets.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Hands out a freed memory key again at once, as firmware may.
    pub fn reuse_keys(mut self, at_once: bool) -> Self {
        self.reuse_keys = at_once;
        self
    }

    /// Prints each [`Violation`] to standard error as it happens.
    #[doc(hidden)]
    pub fn report_to_stderr(mut self, report: bool) -> Self {
        self.report_to_stderr = report;
        self
    }

    /// Joins `fabric`, and so reaches the other adapters on it.
    #[doc(hidden)]
    pub fn fabric(mut self, fabric: Fabric) -> Self {
        self.fabric = Some(fabric);
        self
    }

    /// Copies every frame to `capture`.
    #[doc(hidden)]
    pub fn capture(mut self, capture: Capture) -> Self {
        self.capture = Some(capture);
        self
    }

    /// Gives the adapter a device for each of these network interfaces, and not one for all.
    pub(crate) fn interfaces(mut self, names: Vec<String>) -> Self {
        self.interfaces = names;
        self
    }

    /// Adds what the adapter does to the file of a [`Summary`](crate::Summary).
    pub(crate) fn summary(mut self, file: Option<PathBuf>) -> Self {
        self.summary = file;
        self
    }

    /// Starts the adapter.
    ///
    /// # Errors
    /// If the loss is not from 0 to 1, or the process can have no more descriptors or threads.
    pub fn build(mut self) -> io::Result<Adapter> {
        if !(0.0..=1.0).contains(&self.loss) {
            let message = format!("packet loss must be from 0 to 1, not {}", self.loss);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let has_peers = self.fabric.is_some();
        let netdevs = (!self.interfaces.is_empty()).then(Netdevs::monitor).transpose()?;
        let fabric = self.fabric.take().map_or_else(Fabric::private, Ok)?;
        let mut link = Link::attach(&fabric, self.capture.take())?;
        link.transmitter.set_loss(self.loss, self.seed);
        let mut functions = Vec::new();
        match &netdevs {
            Some(netdevs) => self.interfaces.iter().try_for_each(|name| {
                self.add_function(&mut functions, &link, has_peers, Some(netdevs.named(name)?))
            })?,
            None => self.add_function(&mut functions, &link, has_peers, None)?,
        }
        let events = functions.iter().map(|function| function.kernel.events.clone()).collect();
        let news = netdevs.as_ref().map(|netdevs| netdevs.socket.clone());
        let mut device = Device::new(functions, link);
        device.netdevs = netdevs;
        if let Some(path) = &self.summary {
            device.summary = Contribution::join(path, device.link.station.id().slot())?;
        }
        let machine = Machine::new(Engine::start(device, has_peers)?);
        if let Some(news) = news {
            let engine = Arc::downgrade(&machine.engine);
            engine::spawn("bnxt-re-netdev", move || pass_on(&news, &engine))?;
        }
        Ok(Adapter { profile: self.profile, machine, events })
    }

    fn add_function(
        &self,
        functions: &mut Vec<Function>,
        link: &Link,
        has_peers: bool,
        netdev: Option<&Netdev>,
    ) -> io::Result<()> {
        let model = Model::from(self.profile);
        let mut config = Config::new(model.chip);
        if has_peers {
            config.shortest_timeout = SHORTEST_TIMEOUT_WITH_PEERS;
        }
        let mut nic = Nic::new(config);
        nic.reuse_keys(self.reuse_keys);
        let mut kernel = Kernel::new(model, link.station.clone(), Arc::new(EventFiles::new()?));
        kernel.driver.log.to_stderr = self.report_to_stderr;
        kernel.driver.index = functions.len() as u8;
        let mut function = Function::new(kernel, nic, &link.station, netdev)?;
        // librdmacm tells devices apart by their GUIDs, and a VLAN has the MAC of its parent.
        let guid = &mut function.kernel.driver.guid;
        while functions.iter().any(|other| other.kernel.driver.guid == *guid) {
            guid[4] -= 1;
        }
        functions.push(function);
        Ok(())
    }
}

/// Has the adapter read each piece of news about interfaces, even while the program sleeps.
fn pass_on(news: &OwnedFd, engine: &Weak<Engine>) {
    while retry_on_intr(|| poll(&mut [PollFd::new(news, PollFlags::IN)], None)).is_ok()
        && let Some(engine) = engine.upgrade()
    {
        engine.with(|_| ());
    }
}

impl Adapter {
    /// An adapter of its own, with no loss.
    ///
    /// # Panics
    /// If the process can have no more descriptors or threads. [`Builder::build`] does not panic.
    pub fn new(profile: Profile) -> Self {
        Self::builder(profile).build().expect("the software adapter can start")
    }

    /// An adapter with other settings.
    pub fn builder(profile: Profile) -> Builder {
        Builder {
            profile,
            loss: 0.0,
            seed: 0,
            reuse_keys: false,
            report_to_stderr: false,
            fabric: None,
            capture: None,
            interfaces: Vec::new(),
            summary: None,
        }
    }

    /// Opens a context on it, just as [`bnxt_re::Device::open`] does on hardware.
    pub fn open(&self) -> bnxt_re::Result<bnxt_re::Context> {
        let removed = || io::Error::from_raw_os_error(libc::ENODEV);
        let device = bnxt_re::Device::list_on(self.host())?.pop();
        device.ok_or_else(|| bnxt_re::Error::kernel("open_device")(removed()))?.open()
    }

    /// The chip and kernel that this adapter models.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// The rules broken so far, oldest first: the first thousand of each kind.
    pub fn violations(&self) -> Vec<Violation> {
        self.machine.engine.with(|device| {
            let logs = device.functions.iter().map(|function| &function.kernel.driver.log);
            logs.flat_map(|log| log.violations().to_vec()).collect()
        })
    }

    /// The violations that are the provider's fault.
    #[doc(hidden)]
    pub fn malformed(&self) -> Vec<Violation> {
        let mut violations = self.violations();
        violations.retain(|violation| violation.kind == ViolationKind::Malformed);
        violations
    }

    /// The kernel boundary.
    #[doc(hidden)]
    pub fn host(&self) -> Arc<dyn Host> {
        Arc::new(self.machine.clone())
    }

    /// The files below `/sys` as they are now. It is the same `Arc` until one of them changes.
    #[doc(hidden)]
    pub fn sysfs(&self) -> Arc<Sysfs> {
        self.machine.engine.with(|device| device.sysfs.clone())
    }

    /// The messages that answer a request of RDMA netlink.
    #[doc(hidden)]
    pub fn netlink(&self, request: &[u8]) -> Vec<Vec<u8>> {
        self.machine.engine.with(|device| nldev::replies(&device.functions, request))
    }

    /// The doorbell of every context on this adapter.
    #[doc(hidden)]
    pub fn doorbell(&self) -> Box<dyn DoorbellCallback> {
        Box::new(self.machine.clone())
    }

    /// Whether `address` lies in a mapping of a doorbell page.
    #[doc(hidden)]
    pub fn is_doorbell(&self, address: usize) -> bool {
        self.machine
            .engine
            .with(|device| device.doorbell_owner(address).kernel.doorbell_owner(address).is_some())
    }

    /// Frees the event files that the program has closed, sooner than the next command would.
    #[doc(hidden)]
    pub fn reap_event_files(&self) {
        self.events.iter().for_each(|events| events.reap());
    }

    /// Waits until the data that the program can see has been acknowledged to its senders.
    #[doc(hidden)]
    pub fn prepare_for_exit(&self) {
        self.machine.engine.finish_round();
    }

    /// Failures on demand: a failed QP, a port that is down, a removed device, a lost packet.
    pub fn controls(&self) -> Controls<'_> {
        Controls(&self.machine)
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adapter").field("profile", &self.profile).finish_non_exhaustive()
    }
}
