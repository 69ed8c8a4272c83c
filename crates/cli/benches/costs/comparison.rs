//! What post and poll cost: stock, our C provider, both Rust layers and a bare loop, in one run.
//! `--record` rewrites docs/performance.md and its chart.

mod chart;
mod page;
mod sides;

use std::fs;

use bnxt_re_harness::Provider;
use bnxt_re_sim::Profile;
use sides::rust::Layer;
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

fn times(c: &CSide, profile: Profile) -> Vec<Times> {
    let mut best: Vec<Times> = sides::rows().map(|row| (row, [None; _])).collect();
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
    let heads = [&[&*title][..], &SIDES, &["stock/C", "raw/bare", "safe/raw", "safe/C"]].concat();
    let rows = times.iter().map(|&(name, times @ [stock, ours, raw, safe, bare])| {
        let ratios = [ratio(stock, ours), ratio(raw, bare), ratio(safe, raw), ratio(safe, ours)];
        (name, [&times[..], &ratios].concat())
    });
    page::table(&heads, 2, rows)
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
    let c = CSide::new();
    page::show("machine", &machine());
    let panels = PROFILES.map(|profile| {
        let times = times(&c, profile);
        page::show(profile.name(), &time_table(profile, &times));
        (profile, times)
    });
    page::show("memory", &memory_table(&c));
    if page::is_recording() {
        fs::write(format!("{}/performance.svg", page::DOCS), chart::draw(&panels)).unwrap();
    }
}
