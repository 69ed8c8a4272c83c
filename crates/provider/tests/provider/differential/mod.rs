//! Stock and our provider, given one stream of requests, must ask the same of kernel and NIC.
#![cfg(target_arch = "x86_64")]

mod commands;
mod differences;

use std::collections::BTreeMap;
use std::fmt::Debug;

use bnxt_re_harness::{CHIPS, Provider, Sandbox, Setup, is_full_run};

type Run = fn(&Sandbox, Setup, &str) -> String;

/// A WQE or a PSN entry.
#[derive(Debug, PartialEq)]
struct Entry {
    qp: u32,
    bytes: Vec<u8>,
}

/// What crossed to the adapter. Between these lists, the order is the adapter's business.
#[derive(Default)]
struct Record {
    sends: Vec<Entry>,
    psn_entries: Vec<Entry>,
    /// Everything else, by its kind.
    lines: BTreeMap<&'static str, Vec<String>>,
}

fn bytes(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

impl Record {
    fn of(setup: Setup, seed: u32, run: Run) -> Self {
        // A fresh fabric hands out the same QP numbers.
        let sandbox = Sandbox::with_c_program("differential");
        let mut record = Self::default();
        let output = run(&sandbox, setup, &format!("./differential {seed}"));
        output.lines().for_each(|line| record.add(line));
        record
    }

    fn add(&mut self, line: &str) {
        let entry = |qp: &str, hex| Entry { qp: qp.parse().unwrap(), bytes: bytes(hex) };
        let whole = Some(line.to_owned());
        let (kind, line) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["send", qp, hex] => return self.sends.push(entry(qp, hex)),
            ["retransmit", qp, hex] => return self.psn_entries.push(entry(qp, hex)),
            ["command", number, ref parts @ ..] => {
                ("commands", commands::from_command(number, parts))
            }
            ["method", id, ref parts @ ..] => ("commands", commands::from_method(id, parts)),
            ["doorbell", ..] => ("doorbells", whole),
            ["receive", ..] => ("receive WQEs", whole),
            ["completion", ..] => ("completions", whole),
            ["memory", ..] => ("memory", whole),
            _ => panic!("an unexpected line: {line}"),
        };
        self.lines.entry(kind).or_default().extend(line);
    }

    /// A push rings away from the page's first register.
    fn has_pushes(&self) -> bool {
        self.lines["doorbells"].iter().any(|line| !line.starts_with("doorbell 0 "))
    }
}

fn assert_same<T: Debug + PartialEq>(what: &str, stock: &[T], ours: &[T]) {
    assert!(!stock.is_empty(), "there are no {what}");
    for at in 0..stock.len().max(ours.len()) {
        assert_eq!(stock.get(at), ours.get(at), "{what}, number {at}: stock, then ours");
    }
}

#[test]
fn stock_and_our_provider_ask_the_same_of_kernel_and_nic() {
    compare(Sandbox::run);
}

#[test]
fn our_doorbell_stores_match_stocks_as_on_hardware() {
    compare(Sandbox::run_trapped);
}

fn compare(run_ours: Run) {
    let seeds = if is_full_run() { 1..=10 } else { 1..=1 };
    let chips = CHIPS.into_iter().filter(|chip| Provider::Stock65.on(chip).is_possible());
    for (chip, seed) in chips.flat_map(|chip| seeds.clone().map(move |seed| (chip, seed))) {
        println!("{chip}, seed {seed}");
        let mut stock = Record::of(Provider::Stock65.on(chip), seed, Sandbox::run);
        let mut ours = Record::of(Provider::OursOn65.on(chip), seed, run_ours);
        assert_eq!(ours.has_pushes(), chip == "p5");
        differences::allow(chip, &mut stock, &mut ours);
        assert_same("send WQEs", &stock.sends, &ours.sends);
        assert_same("PSN entries", &stock.psn_entries, &ours.psn_entries);
        for (kind, lines) in &stock.lines {
            assert_same(kind, lines, &ours.lines[kind]);
        }
    }
}
