//! The connection manager under damaged, lost and replayed MADs, and any `rdma_cm` command.
//!
//! It must not crash, and its file must be readable exactly while an event waits.

use std::io;
use std::time::Duration;

use arbitrary::Arbitrary;
use bnxt_re::abi::rdma_cm::{CommandHeader, ConnParam, Id, command, port_space};
use bnxt_re_sim::cm::UserMemory;
use bnxt_re_sim::gsi::Datagram;
use bnxt_re_sim::gsi::mad::Mad;
use bnxt_re_sim::testing::cm::{Process, SERVER_QP, SERVICE, param, processes, run_over};
use zerocopy::IntoBytes;

use crate::input::{Damage, Number};

/// A `bool` picks the server, and else the client.
#[derive(Arbitrary)]
pub enum Step {
    /// Lets time pass, and delivers each MAD so many times.
    Pass {
        milliseconds: u16,
        copies: u8,
    },
    Replay {
        to: bool,
        which: u8,
        damage: Damage,
    },
    /// Takes an event, and accepts what it offers.
    Accept(bool),
    Disconnect(bool, Number),
    Command {
        of: bool,
        number: u8,
        length: u16,
        id: (u8, Number),
        damage: Damage,
    },
}

/// Reads as ones at every address, and forgets what is written.
struct Anywhere;

impl UserMemory for Anywhere {
    fn read(&self, _: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(1);
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

fn take(ends: &mut [Process; 2], seen: &mut Vec<Datagram>, step: Step) {
    match step {
        Step::Pass { milliseconds, copies } => {
            let span = Duration::from_millis(milliseconds.into());
            // Two copies of a message that is always answered would multiply for ever.
            let mut budget = 64_usize;
            run_over(&mut ends.each_mut(), span, |datagram| {
                seen.push(datagram.clone());
                budget = budget.saturating_sub(1);
                usize::from(copies % 3).min(budget)
            });
        }
        Step::Replay { to, which, damage } => {
            let Some(index) = usize::from(which).checked_rem(seen.len()) else {
                return;
            };
            let (Datagram { route, mut mad }, end) =
                (seen[index].clone(), &mut ends[usize::from(to)]);
            damage.apply(mad.as_mut_bytes());
            if let Some(mad) = Mad::parse(mad.as_bytes()) {
                end.management.receive(Datagram { route, mad }, end.now);
            }
        }
        Step::Accept(server) => {
            let end = &mut ends[usize::from(server)];
            let offer = if server { param(SERVER_QP, b"") } else { ConnParam::default() };
            _ = end.event().map(|event| end.accept(event.id, offer));
        }
        Step::Disconnect(of, id) => {
            _ = ends[usize::from(of)].ask::<()>(command::DISCONNECT, Id { id: id.get() });
        }
        Step::Command { of, number, length, id: (place, id), damage } => {
            let mut words = [0_u32; 96];
            words[usize::from(place) % words.len()] = id.get();
            let body = &mut words.as_mut_bytes()[..usize::from(length % 384)];
            damage.apply(body);
            let header = CommandHeader {
                command: u32::from(number % 32),
                in_size: body.len() as u16,
                out_size: length,
            };
            let (end, written) = (&mut ends[usize::from(of)], [header.as_bytes(), body].concat());
            _ = end.management.write(end.channel, &written, &Anywhere, end.now);
        }
    }
}

pub fn run(datagrams: bool, steps: Vec<Step>) {
    let space = if datagrams { port_space::UDP } else { port_space::TCP };
    let (mut ends, mut seen) = (processes(), Vec::new());
    let [client, server] = &mut ends;
    server.listen(space, SERVICE, 1);
    client.call(space, SERVICE);
    steps.into_iter().for_each(|step| take(&mut ends, &mut seen, step));
    for end in &mut ends {
        while end.event().is_some() {}
        end.management.close(end.channel, end.now);
    }
}
