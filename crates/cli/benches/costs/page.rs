//! The figures of docs/performance.md. Each part lies between `<!-- NAME -->` and `<!-- end -->`.

use std::ops::Range;
use std::{env, fs};

pub const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs");

pub fn is_recording() -> bool {
    env::args().any(|argument| argument == "--record")
}

fn path() -> String {
    format!("{DOCS}/performance.md")
}

/// The page, and where a part is in it.
pub fn find(part: &str) -> (String, Range<usize>) {
    let (page, marker) = (fs::read_to_string(path()).unwrap(), format!("<!-- {part} -->\n"));
    let start = page.find(&marker).expect("the page has the part") + marker.len();
    let end = start + page[start..].find("<!-- end -->").expect("the part has an end");
    (page, start..end)
}

/// Prints `text`, and with `--record` puts it in the page.
pub fn show(part: &str, text: &str) {
    println!("{text}");
    if is_recording() {
        let (mut page, range) = find(part);
        page.replace_range(range, text);
        fs::write(path(), page).unwrap();
    }
}

/// A Markdown table that lines up as plain text too. A missing figure is a dash.
pub fn table<'a>(
    heads: &[&str],
    decimals: usize,
    rows: impl IntoIterator<Item = (&'a str, Vec<Option<f64>>)>,
) -> String {
    const NAME_WIDTH: usize = 18;
    let width = |column: usize| heads[column + 1].len().max("1234.56".len());
    let line = |name: &str, cell: &dyn Fn(usize) -> String| {
        let pad = |column| format!(" {:>1$} |", cell(column), width(column));
        let cells: String = (0..heads.len() - 1).map(pad).collect();
        format!("| {name:NAME_WIDTH$} |{cells}\n")
    };
    let mut text = line(heads[0], &|column| heads[column + 1].into());
    text += &line(&"-".repeat(NAME_WIDTH), &|column| "-".repeat(width(column) - 1) + ":");
    for (name, figures) in rows {
        text += &line(name, &|column| {
            figures[column].map_or("-".into(), |figure| format!("{figure:.decimals$}"))
        });
    }
    text
}
