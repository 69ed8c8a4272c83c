//! Counts the instructions of each path with callgrind, which noise cannot move. Fails if a path
//! exceeds its count in docs/performance.md, or grows with what it must not. `--record` rewrites
//! those counts.

mod page;
#[expect(dead_code, reason = "the bare loop has no budget")]
mod rust;
mod sides;

use std::process::ExitCode;
use std::{env, fs};

use bnxt_re_harness::{Provider, Running};
use bnxt_re_sim::Profile;
use rust::{BATCH, Layer};
use sides::{CSide, PROFILES};

const ROUNDS: usize = 16;
/// What another release of the compiler may add: this share, and one instruction.
const SLACK: f64 = 0.05;
/// The counts are recorded for this processor.
const ARCHITECTURE: &str = "x86_64";
const PART: &str = "instructions";
const HEADS: [&str; 7] =
    ["instructions each", "p5 our C", "p5 raw", "p5 safe", "p7 our C", "p7 raw", "p7 safe"];
const LAYERS: [Layer; 2] = [Layer::Raw, Layer::Safe];
/// Rows whose round is one call.
const GROWTH: [&str; 6] = [
    "lone_poll_1_qp",
    "lone_poll_1000_qps",
    "destroy_idle",
    "destroy_idle_deep",
    "destroy_busy",
    "destroy_busy_deep",
];
/// The first of each pair may cost no more than the second.
const FLAT: [(&str, &str); 3] = [
    ("lone_poll_1000_qps", "lone_poll_1_qp"),
    ("destroy_idle_deep", "destroy_idle"),
    ("destroy_busy_deep", "destroy_busy"),
];
/// Makes this program run the Rust rows, on the chip that follows.
const UNDER_CALLGRIND: &str = "--under-callgrind";
const CALLGRIND: &str = "valgrind -q --tool=callgrind --callgrind-out-file=counts \
    --collect-atstart=no --toggle-collect=*on_the_clock --dump-before=*end_of_row";

type Counts = Vec<(&'static str, Vec<Option<f64>>)>;

/// What threads run depends on how they meet.
fn rows() -> impl Iterator<Item = &'static str> {
    sides::rows().filter(|row| !row.starts_with("two_")).chain(GROWTH)
}

fn run_rust_rows(profile: Profile) {
    for layer in LAYERS {
        for row in rows().filter_map(sides::rust_row) {
            layer.measure(profile, row, ROUNDS);
        }
    }
}

/// Adds a column for each of `sides`, from the files that callgrind has left, one for each row run.
fn collect(c: &CSide, counts: &mut Counts, sides: usize, was_run: impl Fn(&str) -> bool) {
    let mut files = (1..).map(|number| c.0.path(&format!("counts.{number}")));
    for _ in 0..sides {
        for (row, cells) in counts.iter_mut() {
            cells.push(was_run(row).then(|| {
                let file = files.next().unwrap();
                let dump = fs::read_to_string(&file).unwrap();
                fs::remove_file(file).unwrap();
                let total = dump.lines().find_map(|line| line.strip_prefix("totals: "));
                let total: f64 = total.unwrap().parse().unwrap();
                assert!(total > 0.0, "callgrind has counted nothing for {row}");
                total / (ROUNDS * if GROWTH.contains(row) { 1 } else { BATCH }) as f64
            }));
        }
    }
}

fn count() -> Counts {
    let (c, myself) = (CSide::new(), env::current_exe().unwrap());
    c.0.import(&myself);
    let myself = myself.file_name().unwrap().display();
    let names = rows().collect::<Vec<_>>().join(" ");
    let mut counts: Counts = rows().map(|row| (row, Vec::new())).collect();
    for profile in PROFILES {
        let setup = Provider::OursOn65.on(profile.name());
        c.run(setup, &format!("{CALLGRIND} ./data_path {ROUNDS} {names}")).success();
        collect(&c, &mut counts, 1, |_| true);

        let line = format!("{CALLGRIND} ./{myself} {UNDER_CALLGRIND} {profile}");
        Running::start(c.0.plain("env").args(line.split_whitespace())).finish().success();
        collect(&c, &mut counts, LAYERS.len(), |row| sides::rust_row(row).is_some());
    }
    counts
}

fn cells<'a>(counts: &'a Counts, row: &str) -> &'a [Option<f64>] {
    &counts.iter().find(|(name, _)| *name == row).unwrap().1
}

fn budgets(row: &str) -> Vec<Option<f64>> {
    let (page, part) = page::find(PART);
    let line = page[part].lines().find_map(|line| line.strip_prefix(&format!("| {row} ")));
    let line = line.unwrap_or_else(|| panic!("{row} has no budget: run make bench-docs"));
    line.split('|').skip(1).map(|cell| cell.trim().parse().ok()).collect()
}

/// Reports each cell of `row` that is over its limit, and says whether there is none.
fn is_within(counts: &Counts, row: &str, limits: &[Option<f64>], what: &str) -> bool {
    let mut within = true;
    for ((count, limit), side) in cells(counts, row).iter().zip(limits).zip(&HEADS[1..]) {
        if let (Some(count), Some(limit)) = (*count, *limit)
            && count > limit * (1.0 + SLACK) + 1.0
        {
            eprintln!("{row}, {side}: {count:.1} instructions, against {limit:.1} for {what}");
            within = false;
        }
    }
    within
}

fn main() -> ExitCode {
    if let Some(chip) = env::args().skip_while(|word| word != UNDER_CALLGRIND).nth(1) {
        run_rust_rows(Profile::from_name(&chip).unwrap());
        return ExitCode::SUCCESS;
    }
    let has_budgets = env::consts::ARCH == ARCHITECTURE;
    assert!(has_budgets || !page::is_recording(), "budgets are recorded on {ARCHITECTURE}");
    let counts = count();
    page::show(PART, &page::table(&HEADS, 1, counts.clone()));
    let mut good = true;
    for (row, smaller) in FLAT {
        good &= is_within(&counts, row, cells(&counts, smaller), smaller);
    }
    if has_budgets {
        rows().for_each(|row| good &= is_within(&counts, row, &budgets(row), "its budget"));
    } else {
        eprintln!("note: the budgets are for {ARCHITECTURE}, so only growth is checked");
    }
    if good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
