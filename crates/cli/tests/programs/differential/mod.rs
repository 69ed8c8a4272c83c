//! Stock and our provider, given one stream of requests, must ask the same of kernel and NIC.
//!
//! The deliberate differences are all in `allow_differences`, and in docs/compatibility.md.

mod commands;

use std::collections::BTreeMap;

use crate::harness::{CHIPS, Provider, Sandbox, Setup, is_full_run};

/// Records of one kind, in order. Between kinds, the order is the adapter's business.
type Streams = BTreeMap<&'static str, Vec<String>>;

fn bytes(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

/// A doorbell's first digit is its type.
fn doorbell_stream(value: &str) -> &'static str {
    match &value[..1] {
        "0" => "send doorbells",
        "1" | "2" | "3" => "receive doorbells",
        "4" => "consumer doorbells",
        "5" | "6" => "arm doorbells",
        "c" | "d" => "push doorbells",
        _ => panic!("an unexpected doorbell: {value}"),
    }
}

fn record(setup: Setup, seed: u32) -> Streams {
    // A fresh fabric hands out the same QP numbers.
    let output =
        Sandbox::with_c_program("differential").run(setup, &format!("./differential {seed}"));
    let mut streams = Streams::new();
    for line in output.lines() {
        let whole = || Some(line.to_owned());
        let (stream, entry) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["command", number, ref parts @ ..] => {
                ("commands", commands::from_command(number, parts))
            }
            ["method", id, ref parts @ ..] => ("commands", commands::from_method(id, parts)),
            ["doorbell", _, value] => (doorbell_stream(value), whole()),
            ["send", ..] => ("send WQEs", whole()),
            ["retransmit", ..] => ("PSN entries", whole()),
            ["receive", ..] => ("receive WQEs", whole()),
            ["completion", ..] => ("completions", whole()),
            ["memory", ..] => ("memory", whole()),
            _ => panic!("{setup:?}: {line}"),
        };
        streams.entry(stream).or_default().extend(entry);
    }
    streams
}

fn allow_differences(_chip: &str, _stock: &mut Streams, _ours: &mut Streams) {}

fn first_difference(stream: &str, stock: &[String], ours: &[String]) -> Option<String> {
    let at = (0..stock.len().max(ours.len())).find(|&at| stock.get(at) != ours.get(at))?;
    Some(format!(
        "{stream}, number {at}:\n stock {:?}\n ours  {:?}\n",
        stock.get(at),
        ours.get(at)
    ))
}

#[test]
#[cfg(target_arch = "x86_64")]
fn stock_and_our_provider_ask_the_same_of_kernel_and_nic() {
    let seeds = if is_full_run() { 1..=10 } else { 1..=1 };
    let chips = CHIPS
        .into_iter()
        .filter(|chip| Provider::Stock65.on(chip).is_possible());
    for (chip, seed) in chips.flat_map(|chip| seeds.clone().map(move |seed| (chip, seed))) {
        let [mut stock, mut ours] =
            [Provider::Stock65, Provider::OursOn65].map(|provider| record(provider.on(chip), seed));
        assert!(ours["send WQEs"].len() > 2000 && ours["completions"].len() > 2000);
        assert_eq!(ours.contains_key("push doorbells"), chip == "p5");
        allow_differences(chip, &mut stock, &mut ours);
        assert!(
            stock.keys().eq(ours.keys()),
            "{chip}: {:?} and {:?}",
            stock.keys(),
            ours.keys()
        );
        let differences = stock
            .iter()
            .filter_map(|(name, stock)| first_difference(name, stock, &ours[name]));
        let differences: String = differences.collect();
        assert!(
            differences.is_empty(),
            "{chip}, seed {seed}:\n{differences}"
        );
    }
}
