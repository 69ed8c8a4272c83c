//! What post and poll cost in the raw and the safe layer, beside a bare loop that only stores the
//! same bytes. Arguments pick the rows whose names contain them. See docs/performance.md.

mod rust;

use std::env;

use bnxt_re_sim::Profile;
use rust::{Layer, ROWS};

/// A figure is the best of this many medians, taken in turns, since noise only ever adds.
const PASSES: usize = 41;
const ROUNDS: usize = 101;

fn main() {
    let wanted: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|word| name.contains(word));
    for (profile, mode) in [(Profile::P5, "static"), (Profile::P7, "variable")] {
        let title = format!("{profile} ({mode}), ns each");
        line(&title, ["bare", "raw", "safe", "raw/bare", "safe/raw"].map(String::from));
        for (name, row) in ROWS.into_iter().filter(|(name, _)| is_wanted(name)) {
            let mut best = [None::<f64>; 3];
            for _ in 0..PASSES {
                for (best, layer) in best.iter_mut().zip([Layer::Bare, Layer::Raw, Layer::Safe]) {
                    let median = layer.measure(profile, row, ROUNDS);
                    *best = median.map(|median| best.map_or(median, |best| best.min(median)));
                }
            }
            let [bare, raw, safe] = best;
            let ratio = |of: Option<f64>, to: Option<f64>| Some(of? / to?);
            let cells = [bare, raw, safe, ratio(raw, bare), ratio(safe, raw)];
            line(name, cells.map(|cell| cell.map_or("-".into(), |cell| format!("{cell:.2}"))));
        }
        println!();
    }
}

fn line(title: &str, cells: [String; 5]) {
    println!("{title:24}{}", cells.map(|cell| format!("{cell:>10}")).concat());
}
