//! The main rows as bars.

use super::{SIDES, Times};

const ROWS: [&str; 8] = [
    "post_write",
    "post_datagram",
    "post_inline_64",
    "post_chain_16",
    "post_recv",
    "poll_send_16",
    "poll_recv_16",
    "poll_empty",
];
const COLOURS: [&str; SIDES.len()] = ["#d55e00", "#0072b2", "#56b4e9", "#009e73", "#999999"];
// In pixels.
const MARGIN: usize = 16;
const LABELS: usize = 120;
const LONGEST_BAR: usize = 400;
const WIDTH: usize = MARGIN + LABELS + LONGEST_BAR + 50;
const LEGEND_ENTRY: usize = 80;
const BAR: usize = 12;
const GROUP: usize = (SIDES.len() + 1) * BAR;
const TOP: usize = 5 * BAR;

fn text(x: usize, y: usize, words: &str) -> String {
    format!("<text x='{x}' y='{}'>{words}</text>\n", y + BAR - 2)
}

fn bar(x: usize, y: usize, length: usize, side: usize, label: &str) -> String {
    let (height, colour) = (BAR - 1, COLOURS[side]);
    format!("<rect x='{x}' y='{y}' width='{length}' height='{height}' fill='{colour}'/>")
        + &text(x + length + BAR / 3, y, label)
}

/// Each bar's row, side and nanoseconds.
fn bars(times: &[Times]) -> impl Iterator<Item = (usize, usize, f64)> {
    let rows = times
        .iter()
        .filter_map(|(name, times)| Some((ROWS.iter().position(|row| row == name)?, times)));
    rows.flat_map(|(row, times)| {
        (0..times.len()).filter_map(move |side| Some((row, side, times[side]?)))
    })
}

pub fn draw(times: &[Times]) -> String {
    let height = TOP + ROWS.len() * GROUP;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         font-family='sans-serif' font-size='11'>\n<rect width='100%' height='100%' fill='white'/>\n"
    );
    svg += &text(
        MARGIN,
        BAR,
        "Processor time for one request, in ns. Shorter is better. PCIe and the NIC are not included.",
    );
    for (side, name) in SIDES.iter().enumerate() {
        svg += &bar(MARGIN + side * LEGEND_ENTRY, 3 * BAR, BAR, side, name);
    }
    for (row, name) in ROWS.iter().enumerate() {
        svg += &text(MARGIN, TOP + row * GROUP + BAR, name);
    }
    let longest = bars(times).map(|(.., time)| time).fold(0.0, f64::max);
    for (row, side, time) in bars(times) {
        let length = (time / longest * LONGEST_BAR as f64).round() as usize;
        let y = TOP + row * GROUP + side * BAR;
        svg += &bar(MARGIN + LABELS, y, length, side, &format!("{time:.1}"));
    }
    svg + "</svg>\n"
}
