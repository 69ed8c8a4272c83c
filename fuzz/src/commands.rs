//! The adapter's kernel under any command, by `write` and by `ioctl`, and any `mmap`.
//!
//! It must not crash, or allocate by a size that is absurd.
#![expect(unsafe_code, reason = "sends commands")]

use std::fs;
use std::os::fd::RawFd;

use arbitrary::Arbitrary;
use bnxt_re::abi::ioctl::{Attribute, DRIVER_BNXT_RE, DRIVER_NAMESPACE, Header};
use bnxt_re::abi::uverbs::{CommandHeader, ExtendedHeader, command::EXTENDED};
use bnxt_re_sim::testing::driver::{Driver, Memory, RC};
use memmap2::{MmapMut, MmapRaw};
use zerocopy::IntoBytes;

use crate::input::{LinuxProfile, Number};

/// Holds the longest reply that a header can ask for.
const ARENA_BYTES: usize = 2 << 20;
/// Where Linux may have put this program's own memory.
const PROGRAM: std::ops::Range<u64> = 1 << 44..1 << 48;
const PAGE: usize = 4096;

/// Eight bytes of a command. None is an address of the program's, other than the arena.
#[derive(Arbitrary, Clone, Copy)]
pub enum Word {
    Pair(Number, Number),
    Any(u64),
    Arena,
}

#[derive(Arbitrary)]
pub struct Id {
    number: u8,
    drivers: bool,
}

impl Id {
    fn get(&self) -> u16 {
        u16::from(self.number % 24) + DRIVER_NAMESPACE * u16::from(self.drivers)
    }
}

#[derive(Arbitrary)]
pub enum Data {
    InPlace { length: u8, word: Word },
    Elsewhere { words: Vec<Word>, length: Number },
}

#[derive(Arbitrary)]
pub enum Step {
    Write { number: u8, length: u8, room: Number, words: [Word; 16] },
    Extended { number: u8, lengths: [u8; 4], words: [Word; 16] },
    Ioctl { object: Id, method: Id, attributes: Vec<(Id, bool, Data)> },
    Map { page: Number, length: Number, writable: bool },
}

struct Rig {
    driver: Driver,
    /// For replies and rings.
    arena: MmapRaw,
    /// For the inputs of an ioctl.
    inputs: Memory,
}

impl Rig {
    fn word(&self, word: Word) -> u64 {
        let value = match word {
            Word::Pair(low, high) => u64::from(low.get()) | u64::from(high.get()) << 32,
            Word::Any(value) => value,
            Word::Arena => return self.arena.as_mut_ptr().expose_provenance() as u64,
        };
        if PROGRAM.contains(&value) { !value } else { value }
    }

    fn bytes(&self, words: &[Word]) -> Vec<u8> {
        words.iter().flat_map(|&word| self.word(word).to_ne_bytes()).collect()
    }

    fn write(&self, parts: &[&[u8]]) {
        // SAFETY: each address is unmapped or in the arena, which outlives the node.
        _ = unsafe { self.driver.node.0.write(&parts.concat()) };
    }

    fn attribute(&self, place: usize, (id, mandatory, data): &(Id, bool, Data)) -> Attribute {
        let (len, data) = match data {
            Data::InPlace { length, word } => (u16::from(length % 9), self.word(*word)),
            Data::Elsewhere { words, length } => {
                let bytes = self.bytes(&words[..words.len().min(PAGE / 8)]);
                self.inputs.put(place * PAGE, &bytes);
                let address = self.inputs.address() + (place * PAGE) as u64;
                ((length.get() % PAGE as u32) as u16, address)
            }
        };
        Attribute { attr_id: id.get(), len, flags: (*mandatory).into(), reserved: 0, data }
    }

    fn take(&self, step: Step) {
        match step {
            Step::Write { number, length, room, words } => {
                let mut body = self.bytes(&words);
                body.resize(usize::from(length % 64) * 4, 0);
                let header = CommandHeader {
                    command: u32::from(number % 64),
                    in_words: (body.len() / 4 + 2) as u16,
                    out_words: room.get() as u16,
                };
                self.write(&[header.as_bytes(), &body]);
            }
            Step::Extended { number, lengths, words } => {
                let [in_words, out_words, provider_in_words, provider_out_words] =
                    lengths.map(|length| u16::from(length % 48));
                let mut body = self.bytes(&words);
                body.resize(usize::from(in_words + provider_in_words) * 8, 0);
                let command = EXTENDED | u32::from(number % 64);
                let header = CommandHeader { command, in_words, out_words };
                let response = self.word(Word::Arena);
                let extension =
                    ExtendedHeader { response, provider_in_words, provider_out_words, reserved: 0 };
                self.write(&[header.as_bytes(), extension.as_bytes(), &body]);
            }
            Step::Ioctl { object, method, attributes } => {
                let places = 0..self.inputs.0.len() / PAGE;
                let list: Vec<_> =
                    places.zip(&attributes).map(|(place, it)| self.attribute(place, it)).collect();
                let header = Header {
                    length: (size_of::<Header>() + size_of_val(&*list)) as u16,
                    object_id: object.get(),
                    method_id: method.get(),
                    num_attrs: list.len() as u16,
                    driver_id: DRIVER_BNXT_RE,
                    ..Header::default()
                };
                let mut request = [header.as_bytes(), list.as_bytes()].concat();
                // SAFETY: as for `write`, and the inputs outlive the node too.
                _ = unsafe { self.driver.node.0.ioctl(&mut request) };
            }
            Step::Map { page, length, writable } => {
                let offset = u64::from(page.get()) * PAGE as u64;
                _ = self.driver.node.0.map(offset, length.get() as usize, writable);
            }
        }
    }
}

fn open_pipes() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let is_pipe =
        |path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("pipe:"));
    let pipes = entries.filter(|entry| is_pipe(entry.path()));
    pipes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn run(LinuxProfile(profile): LinuxProfile, steps: Vec<Step>) {
    static AT_FIRST: std::sync::OnceLock<Vec<RawFd>> = std::sync::OnceLock::new();
    let ours = AT_FIRST.get_or_init(open_pipes);
    let rig = Rig {
        driver: Driver::new(profile, RC),
        arena: MmapMut::map_anon(ARENA_BYTES).unwrap().into(),
        inputs: Memory::new(),
    };
    steps.into_iter().for_each(|step| rig.take(step));
    drop(rig);
    for event_file in open_pipes().into_iter().filter(|pipe| !ours.contains(pipe)) {
        // SAFETY: a command made it, and nobody took it from the reply.
        unsafe { libc::close(event_file) };
    }
}
