//! Broadcom's driver: what it would let pass in silence, and the adapter reports.

use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::*;
use bnxt_re_sim::testing::driver::{EventFile, Memory, Node};
use bnxt_re_sim::{Adapter, Profile};
use memmap2::MmapRaw;

const INIT: u64 = 0xff_ffff;
const LAST: u64 = 0xf4 << 56;
const ARM_ALL: u64 = 0x64 << 56;
/// For each profile: the bit that asks for a CQ's copies, and where the reply has their key.
const P7: [(Profile, u64, usize); 3] =
    [(Profile::P7Vendor6, 0x2, 6), (Profile::P7Vendor7, 0x4, 4), (Profile::P7Vendor8, 0x4, 4)];

struct Context {
    node: Node,
    adapter: Adapter,
    doorbell: MmapRaw,
    ring: Memory,
}

struct Cq {
    handle: u32,
    id: u64,
    key: u64,
}

impl Context {
    fn new(profile: Profile) -> Self {
        let adapter = Adapter::new(profile);
        let node = Node(adapter.host().open("uverbs0").unwrap());
        let (core, reply): (GetContextReply, [u8; 88]) =
            node.call(GET_CONTEXT, Bare::default(), 1_u64).unwrap();
        drop(EventFile::own(core.async_fd));
        let (_, pd): (u32, [u8; 36]) = node.call(ALLOC_PD, Bare::default(), ()).unwrap();
        let key = if profile == Profile::P7Vendor6 { &pd[8..16] } else { &reply[53..61] };
        let doorbell = node.0.map(u64::from_ne_bytes(key.try_into().unwrap()), 1, true).unwrap();
        Self { node, adapter, doorbell, ring: Memory::new() }
    }

    fn create_cq(&self) -> Cq {
        let (_, asks, place) = P7.into_iter().find(|it| it.0 == self.adapter.profile()).unwrap();
        let request = CreateCq { cqe: 8, comp_channel: -1, ..CreateCq::default() };
        let (core, reply): (CreateCqReply, [u64; 7]) =
            self.node.call(CREATE_CQ, request, [self.ring.address(), 0, asks, 0, 0]).unwrap();
        Cq { handle: core.cq_handle, id: reply[0] & 0xffff_ffff, key: reply[place] }
    }

    fn destroy(&self, cq: &Cq) {
        let request = HandleWithReply { handle: cq.handle, ..HandleWithReply::default() };
        self.node.call::<DestroyCqReply, ()>(DESTROY_CQ, request, ()).unwrap();
    }

    /// Each word of the page of `cq`'s copies that is not 0, with its index.
    fn copies(&self, cq: &Cq) -> Vec<(usize, u64)> {
        let page = self.node.0.map_locked(cq.key & !0xfff, 4096).unwrap();
        let word = |at| u64::from(page.read(8 * at + 4)) << 32 | u64::from(page.read(8 * at));
        (0..512).map(|index| (index, word(index))).filter(|&(_, word)| word != 0).collect()
    }

    #[expect(unsafe_code, reason = "writes to a page of the driver's")]
    fn store(&self, cq: &Cq, index: usize, word: u64) {
        let page = self.node.0.map_locked(cq.key & !0xfff, 4096).unwrap();
        // SAFETY: the word is inside the page.
        unsafe { page.at::<u64>(8 * index).write_volatile(word) };
    }

    fn assert_last_reported(&self, count: usize, words: &str) {
        let reports = self.adapter.malformed();
        assert!(
            reports.len() == count && reports[count - 1].message.contains(words),
            "{reports:?}"
        );
    }
}

#[test]
fn copies_are_packed_in_release_230_and_a_cache_line_apart_in_233() {
    for (profile, stride, told) in
        [(Profile::P7Vendor6, 4, 32), (Profile::P7Vendor7, 8, 0), (Profile::P7Vendor8, 8, 0)]
    {
        let context = Context::new(profile);
        let (first, second) = (context.create_cq(), context.create_cq());
        assert_eq!((first.key % 4096, second.key % 4096), (0, told));
        assert_eq!(first.key / 4096 == second.key / 4096, profile != Profile::P7Vendor8);
        let block = |start| (start..start + 4).map(|index| (index, INIT));
        let both: Vec<_> = block(0).chain(block(stride)).chain([(2 * stride, LAST)]).collect();
        assert_eq!(context.copies(&second), both);
        context.destroy(&first);
        assert_eq!(context.copies(&second), both[4..]);
        assert_eq!(context.copies(&context.create_cq()), both);
    }
}

#[test]
fn a_copy_that_is_misplaced_stale_or_in_a_free_block_is_reported() {
    for (profile, ..) in P7 {
        let context = Context::new(profile);
        let (cq, neighbour) = (context.create_cq(), context.create_cq());
        let (arm, word) =
            (ARM_ALL | cq.id << 32, if profile == Profile::P7Vendor6 { 2 } else { 1 });
        let ring = || context.adapter.doorbell().ring(context.doorbell.as_ptr().addr(), arm);
        context.store(&cq, word, arm);
        ring();
        assert_eq!(context.adapter.malformed(), []);
        context.store(&cq, word, arm + 1);
        ring();
        context.assert_last_reported(1, "its copy is");
        context.destroy(&cq);
        context.assert_last_reported(2, "not its last doorbell");
        context.store(&neighbour, word, arm);
        context.create_cq();
        context.assert_last_reported(3, "free block");
    }
}

#[test]
fn abi_6_and_7_tell_copies_from_other_pages_by_the_lock_alone() {
    for profile in [Profile::P7Vendor6, Profile::P7Vendor7] {
        let context = Context::new(profile);
        assert!(context.node.0.map(context.create_cq().key, 4096, true).is_err());
        context.assert_last_reported(1, "physical address");
        assert!(context.node.0.map_locked(4096, 4096).is_err());
        context.assert_last_reported(2, "may crash");
    }
}

#[test]
fn only_abi_6_has_a_page_at_offset_0() {
    for (profile, expected) in
        P7.map(|it| it.0).into_iter().zip([(true, 0), (false, 1), (false, 0)])
    {
        let context = Context::new(profile);
        let is_mapped = context.node.0.map(0, 4096, true).is_ok();
        assert_eq!((is_mapped, context.adapter.malformed().len()), expected);
    }
}

#[test]
fn a_request_as_short_as_linuxs_is_reported() {
    for (profile, ..) in P7 {
        let context = Context::new(profile);
        let request = CreateCq { cqe: 8, comp_channel: -1, ..CreateCq::default() };
        let ours = [context.ring.address(), 0, 0];
        context.node.call::<CreateCqReply, ()>(CREATE_CQ, request, ours).unwrap();
        context.assert_last_reported(1, "has 24 bytes");
    }
}
