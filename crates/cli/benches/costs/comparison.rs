//! What post and poll cost: stock, our C provider, both Rust layers and a bare loop, in one run.
//! `--record` rewrites docs/performance.md and its chart. Other words pick the rows that have them.

mod chart;
mod page;
mod rust;
mod sides;

use std::{env, fs};

use bnxt_re_harness::Provider;
use bnxt_re_sim::Profile;
use rust::Layer;
use sides::{CSide, PROFILES};

/// A figure is the best of this many medians, taken in turns, since noise only ever adds.
const PASSES: usize = 21;
const ROUNDS: usize = 1001;
const PROVIDERS: [Provider; 2] = [Provider::Stock65, Provider::OursOn65];
const SIDES: [&str; 5] = ["stock", "our C", "raw", "safe", "bare"];

/// A row's name, and its nanoseconds on each of the sides.
type Times = (&'static str, [Option<f64>; SIDES.len()]);

/// Stock may lack the row, or fail its checks. Our provider may not.
fn measure_c(c: &CSide, profile: Profile, row: &str, rounds: usize) -> [Option<f64>; 2] {
    PROVIDERS.map(|provider| {
        let setup = Some(provider.on(profile.name())).filter(|setup| setup.is_possible())?;
        let outcome = c.run(setup, &format!("./data_path {rounds} {row}"));
        if provider.is_stock() && !outcome.status.success() {
            return None;
        }
        Some(outcome.success().lines().last()?.parse().unwrap())
    })
}

fn times(c: &CSide, profile: Profile, rows: &[&'static str]) -> Vec<Times> {
    let mut best: Vec<Times> = rows.iter().map(|&row| (row, [None; _])).collect();
    for _ in 0..PASSES {
        for (name, best) in &mut best {
            let rust = [Layer::Raw, Layer::Safe, Layer::Bare]
                .map(|layer| layer.measure(profile, sides::rust_row(name)?, ROUNDS));
            let medians = measure_c(c, profile, name, ROUNDS).into_iter().chain(rust);
            for (best, median) in best.iter_mut().zip(medians) {
                *best = best.iter().copied().chain(median).reduce(f64::min);
            }
        }
    }
    best
}

fn ratio(of: Option<f64>, to: Option<f64>) -> Option<f64> {
    Some(of? / to?)
}

fn time_table(profile: Profile, times: &[Times]) -> String {
    let title = format!("{profile}, ns each");
    let heads = [&[&*title][..], &SIDES, &["stock/C", "safe/C"]].concat();
    let rows = times.iter().map(|&(name, times @ [stock, ours, _, safe, _])| {
        (name, [&times[..], &[ratio(stock, ours), ratio(safe, ours)]].concat())
    });
    page::table(&heads, 2, rows)
}

/// How the C provider differs on P5, in a sentence.
fn p5_beside_p7(p5: &[Times], p7: &[Times]) -> String {
    let (mut least, mut most, mut pushed) = (f64::MAX, 0.0_f64, (0.0, 0.0));
    for (&(name, [stock, ours, ..]), (_, [_, on_p7, ..])) in p5.iter().zip(p7) {
        let share = ratio(ours, *on_p7).unwrap();
        match name {
            "post_inline_64" => pushed = (ours.unwrap(), stock.unwrap()),
            _ if name.starts_with("two_") => {}
            _ => (least, most) = (least.min(share), most.max(share)),
        }
    }
    let (ours, stock) = pushed;
    format!(
        "On P5, whose WQEs are static, one thread takes {least:.2} to {most:.2} times as long in our \
         C provider, except\nthat `post_inline_64` is also pushed, with two store fences: \
         {ours:.1} ns, against stock's {stock:.1}.\n"
    )
}

fn memory_table(c: &CSide) -> String {
    let rows = ["qp_depth_16", "qp_depth_256", "qp_depth_1024"].map(|row| {
        let sizes = PROFILES.map(|profile| measure_c(c, profile, row, 1));
        (row, sizes.map(|[stock, ours]| [stock, ours, ratio(ours, stock)]).concat())
    });
    let heads =
        ["KiB a QP", "p5 stock", "p5 ours", "ours/stock", "p7 stock", "p7 ours", "ours/stock"];
    page::table(&heads, 2, rows)
}

fn machine() -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = processors
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let stock = match Provider::Stock65.has_65() {
        true => "conda-forge's rdma-core 65",
        false => "the system's rdma-core, since 65 is not installed",
    };
    let cores = std::thread::available_parallelism().unwrap();
    let model = model.unwrap_or(std::env::consts::ARCH);
    format!("Processor: {model}, {cores} cores. Stock and libibverbs: {stock}.\n")
}

fn main() {
    let words: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    assert!(words.is_empty() || !page::is_recording(), "--record needs every row");
    let is_wanted = |row: &&str| words.is_empty() || words.iter().any(|word| row.contains(word));
    let (c, rows) = (CSide::new(), sides::rows().filter(is_wanted).collect::<Vec<_>>());
    page::show("machine", &machine());
    let [p5, p7] = PROFILES.map(|profile| times(&c, profile, &rows));
    println!("{}", time_table(Profile::P5, &p5));
    page::show("p7", &time_table(Profile::P7, &p7));
    if words.is_empty() {
        page::show("p5", &p5_beside_p7(&p5, &p7));
        page::show("memory", &memory_table(&c));
    }
    if page::is_recording() {
        fs::write(format!("{}/performance.svg", page::DOCS), chart::draw(&p7)).unwrap();
    }
}
