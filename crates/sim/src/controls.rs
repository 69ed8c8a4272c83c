//! Failures on demand, and counters, for tests.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bnxt_re_nic::limits::CQE_BYTES;
use bnxt_re_nic::{Counters, Nic, Side};
use parking_lot::Mutex;

use crate::function::Function;
use crate::gid::GidTable;
use crate::host::Machine;
use crate::kernel::{AsyncEvent, Element, Errno};
use crate::log::Traced;
use crate::page::Pages;

/// Failures on demand, from [`Adapter::controls`](crate::Adapter::controls), to test a program's
/// error paths.
///
/// ```
/// # use std::time::Duration;
/// # use bnxt_re::{QpConfig, Rc, Request, Status};
/// # use bnxt_re_sim::{Adapter, Profile};
/// let adapter = Adapter::new(Profile::P7);
/// # let context = adapter.open()?;
/// # let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(256)?);
/// # let mut qp = pd.create_qp::<Rc>(&QpConfig::new(&cq))?;
/// # qp.connect(&qp.endpoint()?, &qp.endpoint()?)?;
/// adapter.controls().pause();
/// qp.send.post(Request::send(pd.buffer(64)?))?;
/// adapter.controls().fail_qp(qp.number());
/// let completion = cq.wait(Duration::from_secs(60))?.expect("the request comes back");
/// assert_eq!(completion.status(), Status::Flushed);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
pub struct Controls<'a>(pub(crate) &'a Machine);

impl fmt::Debug for Controls<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controls").finish_non_exhaustive()
    }
}

/// What has crossed the boundary since [`Controls::trace`].
pub struct Trace(Arc<Mutex<Vec<Traced>>>);

impl Trace {
    /// Takes out all that has been recorded.
    pub fn take(&self) -> Vec<Traced> {
        std::mem::take(&mut self.0.lock())
    }
}

const NO_SUCH_QP: &str = "the adapter has no QP with this number";

impl Controls<'_> {
    /// Fails the QP with this number, as firmware does on a fatal error: its requests are flushed, and
    /// its context gets [`QpFatal`](bnxt_re::AsyncEvent::QpFatal). Its peer is not told.
    ///
    /// # Panics
    /// If the adapter has no such QP.
    pub fn fail_qp(&self, qp: u32) {
        self.with(|device| device.nic.fail_qp(qp)).expect(NO_SUCH_QP);
    }

    /// Takes the port down or up, with [`PortError`](bnxt_re::AsyncEvent::PortError) or
    /// [`PortActive`](bnxt_re::AsyncEvent::PortActive). While it is down every packet is lost, so an RC
    /// request ends in [`RetryExceeded`](bnxt_re::Status::RetryExceeded) unless it is up again in time.
    pub fn set_port_up(&self, up: bool) {
        self.change_sysfs(|device| device.set_port_up(up));
    }

    /// Removes the device for good. Each context gets [`DeviceFatal`](bnxt_re::AsyncEvent::DeviceFatal),
    /// waits fail, and nothing new can be made. Closing a QP still returns its buffers.
    pub fn remove_device(&self) {
        self.change_sysfs(|device| device.kernel.remove_device(&mut device.nic));
    }

    /// Stops packets and timers until [`resume`](Self::resume), so that requests stay in flight. Objects
    /// can still be made, modified and destroyed.
    pub fn pause(&self) {
        self.0.engine.with(|device| device.is_paused = true);
    }

    /// Ends a [`pause`](Self::pause), and does the work that has piled up before it returns.
    pub fn resume(&self) {
        self.0.engine.with(|device| device.is_paused = false);
        self.0.engine.wake();
    }

    /// Loses the `nth` packet from now, counting from 1. Acknowledgements count too.
    pub fn drop_nth_packet(&self, nth: u64) {
        self.with(|device| device.nic.drop_nth_packet(nth));
    }

    /// How many packets the adapter has sent, lost ones included.
    pub fn packets_sent(&self) -> u64 {
        self.counters().tx_pkts
    }
}

/// For this workspace's own tests. A method that names a QP panics if there is none with that number.
#[doc(hidden)]
impl Controls<'_> {
    fn with<T>(&self, change: impl FnOnce(&mut Function) -> T) -> T {
        self.0.engine.with(|device| change(&mut device.functions[0]))
    }

    fn change_sysfs(&self, change: impl FnOnce(&mut Function)) {
        self.0.engine.with(|device| {
            change(&mut device.functions[0]);
            device.refresh_sysfs();
        });
    }

    /// The port's statistics.
    pub fn counters(&self) -> Counters {
        self.with(|device| device.nic.counters())
    }

    /// Fails the `nth` command or mapping from now with `errno`, counting from 1.
    pub fn fail_nth_call(&self, nth: u64, errno: i32) {
        self.fail_calls(nth..=nth, errno);
    }

    /// Fails each of these commands and mappings, counted as for [`fail_nth_call`](Self::fail_nth_call).
    pub fn fail_calls(&self, calls: std::ops::RangeInclusive<u64>, errno: i32) {
        self.with(|device| {
            let made = device.kernel.calls;
            let calls = made + calls.start()..=made + calls.end();
            device.kernel.faults.failure = Some((calls, Errno(errno)))
        });
    }

    /// Calls off [`fail_nth_call`](Self::fail_nth_call). True if that call had not yet come.
    pub fn cancel_failure(&self) -> bool {
        self.with(|device| device.kernel.faults.failure.take().is_some())
    }

    /// Keeps the next command that names an object in flight for `delay`. Meanwhile, destroying
    /// that object gives `EBUSY`.
    pub fn slow_next_command(&self, delay: Duration) {
        self.with(|device| device.kernel.faults.delay = Some(delay));
    }

    /// How many commands [`slow_next_command`](Self::slow_next_command) is holding up.
    pub fn commands_in_flight(&self) -> usize {
        self.with(|device| device.kernel.delayed_commands)
    }

    /// Fails the next QP that is moved to RESET during that move. The driver then takes it to be
    /// in ERR, and refuses INIT until a second RESET.
    pub fn fail_during_next_reset(&self) {
        self.with(|device| device.kernel.driver.fails_during_reset = true);
    }

    /// Makes the driver report this chip number and PCI device ID. The NIC stays as it is.
    pub fn set_chip_number(&self, number: u16) {
        self.change_sysfs(|device| device.kernel.driver.model.chip_number = number);
    }

    /// Refuses QPs with more inline data, as a driver that goes by firmware's limit does.
    pub fn limit_inline_data(&self, bytes: u32) {
        self.with(|device| device.kernel.driver.model.max_inline_data = bytes);
    }

    /// Leaves the MSN table's bit out of the context reply, as Linux 6.8 to 6.10 do.
    pub fn withhold_msn_bit(&self) {
        self.with(|device| device.kernel.driver.model.announces_msn_table = false);
    }

    /// How many commands and mappings there have been.
    pub fn calls(&self) -> u64 {
        self.with(|device| device.kernel.calls)
    }

    /// How many contexts, completion channels and objects with a handle the kernel holds.
    pub fn live_objects(&self) -> usize {
        self.with(|device| device.kernel.live_objects())
    }

    /// How many of the driver's pages the process has mapped.
    pub fn live_mappings(&self) -> io::Result<usize> {
        Pages::count_mapped(&self.0.pages_name)
    }

    /// Answers every `ioctl` with `ENOTTY`, as a kernel that takes only `write` does.
    pub fn refuse_ioctls(&self, refuse: bool) {
        self.with(|device| device.kernel.faults.refuses_ioctls = refuse);
    }

    /// Shows `observer` all that crosses the boundary from now. It must not call the adapter.
    pub fn observe(&self, observer: impl FnMut(Traced) + Send + 'static) {
        self.with(|device| {
            device.nic.set_tracing(true);
            device.kernel.driver.log.observer = Some(Box::new(observer));
        });
    }

    /// Records all that crosses the boundary from now, in place of any observer.
    pub fn trace(&self) -> Trace {
        let trace = Trace(Arc::default());
        let entries = Arc::downgrade(&trace.0);
        self.observe(move |traced| {
            _ = entries.upgrade().map(|entries| entries.lock().push(traced))
        });
        trace
    }

    /// The handle that the provider wants in a QP's CQEs.
    pub fn qp_handle(&self, qp: u32) -> u64 {
        self.with(|device| device.nic.qp_config(qp).expect(NO_SUCH_QP).qp_handle)
    }

    /// Writes `cqe` to one of a QP's CQs as it is, but for the phase bit.
    pub fn inject_cqe(&self, qp: u32, side: Side, cqe: [u8; CQE_BYTES as usize]) {
        self.with(|device| device.nic.inject_cqe(qp, side, cqe)).expect(NO_SUCH_QP);
    }

    /// Writes a no-op CQE to one of a QP's CQs.
    pub fn inject_no_op_cqe(&self, qp: u32, side: Side) {
        self.inject_cqe(qp, side, Nic::no_op_cqe());
    }

    /// Gives the contexts that are opened from now no callback, so a doorbell is a store that the
    /// adapter never sees. Benchmarks then use [`complete`](Self::complete).
    pub fn plain_doorbells(&self) {
        self.0.engine.with(|device| device.plain_doorbells = true);
    }

    /// Writes the CQEs for the next `count` WQEs in one of an RC QP's rings, and moves no data.
    /// False if there is no such QP, or the ring has no such WQEs.
    #[must_use]
    pub fn complete(&self, qp: u32, side: Side, count: u32) -> bool {
        self.with(|device| device.nic.complete(qp, side, count)).is_some()
    }

    /// Raises `SRQ_ERR` for the SRQ that a QP uses.
    pub fn fail_srq_of(&self, qp: u32) {
        self.with(|Function { kernel, .. }| {
            if let Some(id) = kernel.driver.qps.get(&qp).expect(NO_SUCH_QP).srq {
                kernel.raise(Element::Srq(id), AsyncEvent::SrqError);
            }
        });
    }

    /// Writes no terminal CQEs.
    pub fn withhold_terminal_cqes(&self, withhold: bool) {
        self.with(|device| device.nic.withhold_terminal_cqes(withhold));
    }

    /// Raises no `CQ_ERR`, which Linux's own driver never passes on. Only the QPs of a CQ that has
    /// overflowed then have an event.
    pub fn withhold_cq_errors(&self) {
        self.with(|device| device.kernel.driver.drops_cq_errors = true);
    }

    /// Writes no cut-off CQEs.
    pub fn withhold_cut_off_cqes(&self, withhold: bool) {
        self.with(|device| device.nic.withhold_cut_off_cqes(withhold));
    }

    /// Whether CQEs that already lie past an arm's index raise its event. At first only those
    /// do that came after the last event.
    pub fn arm_fires_for_old_cqes(&self, fires: bool) {
        self.with(|device| device.nic.arm_fires_for_old_cqes(fires));
    }

    /// Fills the doorbell FIFO. Above 250 every doorbell must wait; an alarm empties the FIFO.
    pub fn set_fifo_occupancy(&self, occupancy: u32) -> io::Result<()> {
        Ok(self.with(|device| device.kernel.set_fifo_occupancy(occupancy))?)
    }

    /// How often the driver has been notified of a FIFO that is more than 500 full.
    pub fn pacing_alarms(&self) -> u64 {
        self.with(|device| device.kernel.driver.pacing_alarms)
    }

    /// How many WQEs have been pushed.
    pub fn pushes(&self) -> u64 {
        self.with(|device| device.nic.pushes())
    }

    /// The rate limit that a QP has been given, in kbit/s.
    pub fn rate_limit(&self, qp: u32) -> u32 {
        self.with(|device| device.kernel.driver.qps.get(&qp).expect(NO_SUCH_QP).rate_limit)
    }

    /// Gives the next QP this number, below 2^20, if it is free.
    pub fn set_next_qp_number(&self, number: u32) {
        self.0.engine.with(|device| device.link.station.set_next_qp_number(number));
    }

    /// Makes the driver report another ABI version, and refuse contexts unless it is 1.
    pub fn set_driver_abi(&self, version: u32) {
        self.change_sysfs(|device| device.kernel.abi_version = version);
    }

    /// Gives the port the MTU with this code, as on a link with small frames.
    pub fn report_mtu(&self, code: u8) {
        self.change_sysfs(|device| device.kernel.driver.active_mtu = code);
    }

    /// Makes opening the device node fail, with `ENOENT` or `EACCES`, say.
    pub fn refuse_open(&self, errno: Option<i32>) {
        self.with(|device| device.kernel.faults.open_error = errno.map(Errno));
    }

    /// Leaves the port with one GID, a link-local one.
    pub fn keep_only_link_local_gid(&self) {
        self.change_sysfs(|device| device.kernel.driver.gids = GidTable::link_local());
    }
}
