//! The NIC under any WQE, retransmit entry and doorbell.
//!
//! It must not crash, or touch memory that no region allows it to.

use arbitrary::Arbitrary;
use bnxt_re::abi::uverbs::RegMrReply;
use bnxt_re_sim::Adapter;
use bnxt_re_sim::testing::driver::{ALL_ACCESS, Driver, ERR, RC, SEND_DEPTH, STATIC_WQE_BYTES, UD};
use zerocopy::IntoBytes;

use crate::input::{Damage, LinuxProfile, Number};

pub const REGION_BYTES: usize = 4096;
/// Where in the driver's data two regions start: one open to all, and one only to local reads.
const OPEN: usize = 0x2108;
const CLOSED: usize = 0x4108;
const DATA_BYTES: usize = 0x6000;
const WQE_SLOTS: u32 = 3;
const RECEIVE_DEPTH: u32 = 16;
const SEND_TYPES: [u8; 8] = [0, 1, 2, 4, 5, 6, 8, 0xb];
const RECEIVE_TYPE: u8 = 0x80;
const SIGNALLED: u8 = 1;
const STATE: u32 = 1;

/// An address near one of the regions, and the key of either.
#[derive(Arbitrary)]
pub struct Place {
    near_closed: bool,
    closed_key: bool,
    offset: Number,
    backwards: bool,
}

#[derive(Arbitrary)]
pub enum Step {
    Send { kind: u8, length: Number, local: Place, remote: Place, lost: bool, damage: Damage },
    Receive { length: Number, local: Place, damage: Damage },
    DamageTable(Damage),
    Doorbell { kind: u8, of_cq: bool, low: Number },
    Fail,
}

pub struct Rig {
    pub driver: Driver,
    regions: [RegMrReply; 2],
    /// Fills what is in no region. It is new for each input, so that the fuzzer cannot learn it.
    secret: u64,
    sends: u32,
    receives: u32,
}

impl Rig {
    pub fn new(adapter: Adapter, datagrams: bool) -> Self {
        let driver = Driver::on(adapter, if datagrams { UD } else { RC });
        let secret = fastrand::u64(..);
        driver.data.put(0, [secret; DATA_BYTES / 8].as_bytes());
        let regions = [(OPEN, ALL_ACCESS), (CLOSED, 0)].map(|(start, access)| {
            driver.data.put(start, &[0; REGION_BYTES]);
            driver.register(driver.data.address() + start as u64, access).unwrap()
        });
        driver.data.put(0, &[0; REGION_BYTES]);
        Self { driver, regions, secret, sends: 0, receives: 0 }
    }

    /// The address and the key.
    pub fn locate(&self, place: &Place) -> (u64, u32) {
        let start =
            self.driver.data.address() + if place.near_closed { CLOSED } else { OPEN } as u64;
        let address = match place.backwards {
            true => start + REGION_BYTES as u64 - u64::from(place.offset.get()),
            false => start + u64::from(place.offset.get()),
        };
        (address, self.regions[usize::from(place.closed_key)].lkey)
    }

    fn wqe(&self, kind: u8, length: u32, local: &Place, remote: &Place) -> Vec<u8> {
        let ((near, lkey), (far, rkey)) = (self.locate(local), self.locate(remote));
        let is_atomic = kind >= 8 && kind != RECEIVE_TYPE;
        let fields = if is_atomic { [far, 1, 0] } else { [length.into(), far, rkey.into()] };
        let start = [kind, SIGNALLED, WQE_SLOTS as u8, 0];
        [&start, rkey.as_bytes(), fields.as_bytes(), near.as_bytes(), [lkey, length].as_bytes()]
            .concat()
    }

    fn send(&mut self, wqe: &[u8]) {
        let nth = self.sends;
        self.driver.place(nth as usize, wqe, nth.into()..u64::from(nth) + 1);
        self.sends += 1;
        self.driver
            .ring_send(self.sends * if self.driver.has_variable_wqes() { WQE_SLOTS } else { 1 });
    }

    fn receive(&mut self, wqe: &[u8]) {
        const RECEIVE_DOORBELL: u64 = 1;
        let stride = if self.driver.has_variable_wqes() { wqe.len() } else { STATIC_WQE_BYTES };
        self.driver.receive_ring.put(self.receives as usize * stride, wqe);
        self.receives = (self.receives + 1) % RECEIVE_DEPTH;
        self.driver.ring(RECEIVE_DOORBELL, self.driver.qp.qpn, self.receives);
    }

    pub fn take(&mut self, step: Step) {
        let driver = &self.driver;
        match step {
            Step::Send { kind, length, local, remote, lost, damage } => {
                let kind = SEND_TYPES[usize::from(kind) % SEND_TYPES.len()];
                let mut wqe = self.wqe(kind, length.get(), &local, &remote);
                damage.apply(&mut wqe);
                driver.adapter.controls().drop_nth_packet(lost.into());
                self.send(&wqe);
            }
            Step::Receive { length, local, damage } => {
                let mut wqe = self.wqe(RECEIVE_TYPE, length.get(), &local, &local);
                damage.apply(&mut wqe);
                self.receive(&wqe);
            }
            Step::DamageTable(damage) => {
                let entry_bytes =
                    if self.driver.has_variable_wqes() { 16 } else { STATIC_WQE_BYTES };
                let table = SEND_DEPTH as usize * entry_bytes;
                let mut bytes: [u8; 256] = driver.send_ring.get(table);
                damage.apply(&mut bytes);
                driver.send_ring.put(table, &bytes);
            }
            Step::Doorbell { kind, of_cq, low } => {
                let queue = if of_cq { driver.cq.1.cq_id } else { driver.qp.qpn };
                driver.ring(u64::from(kind % 16), queue, low.get());
            }
            Step::Fail => _ = driver.modify(ERR, STATE),
        }
    }

    /// Asserts that nothing outside the writable regions has changed, or been copied into them.
    pub fn check(&self) {
        self.driver.adapter.controls().pause();
        let data: [u8; DATA_BYTES] = self.driver.data.get(0);
        let secret = self.secret.to_ne_bytes();
        for start in [0, OPEN] {
            let copied = data[start..][..REGION_BYTES].windows(8).any(|it| it == secret);
            assert!(!copied, "memory outside every region was read");
        }
        assert!(
            data[CLOSED..][..REGION_BYTES] == [0; REGION_BYTES],
            "a read-only region was written"
        );
        let gaps =
            [REGION_BYTES..OPEN, OPEN + REGION_BYTES..CLOSED, CLOSED + REGION_BYTES..DATA_BYTES];
        for gap in gaps {
            let intact = data[gap].chunks(8).all(|it| it == secret);
            assert!(intact, "memory outside every region was written");
        }
    }
}

pub fn run((LinuxProfile(profile), datagrams): (LinuxProfile, bool), steps: Vec<Step>) {
    let mut rig = Rig::new(Adapter::new(profile), datagrams);
    steps.into_iter().for_each(|step| rig.take(step));
    rig.check();
}
