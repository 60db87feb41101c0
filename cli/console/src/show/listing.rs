//! Listings that are printed a page at a time, so that one of any length takes the memory of a page.

use std::io::{self, IsTerminal, Write};

use comfy_table::{ColumnConstraint, Width, presets};
use rackem_client::api::Job;
use rackem_client::{Client, JobFilter, Read};
use rackem_text::printable;
use serde_json::Value;

use super::{fresh, line};
use crate::exit::Outcome;

/// Between columns.
const GAP: u16 = 2;

/// Hands each page of jobs to `take`. The first stale one gives a warning.
pub async fn each_page(client: &Client, filter: &JobFilter, mut take: impl AsyncFnMut(Vec<Job>) -> Outcome) -> Outcome {
    let (mut pages, mut has_warned) = (client.job_pages(filter), false);
    while let Some(Read { value, stale }) = pages.next().await? {
        take(fresh(Read { value, stale: stale && !has_warned })).await?;
        has_warned |= stale;
    }
    Ok(())
}

/// A column is as wide as its widest cell so far.
pub struct Table<'a> {
    /// Until it has been printed.
    header: &'a [&'a str],
    widths: Vec<u16>,
}

impl<'a> Table<'a> {
    /// An empty `header` gives a table without one.
    pub fn new(header: &'a [&'a str]) -> Table<'a> {
        Table { header, widths: Vec::new() }
    }

    pub fn print(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
        if !self.header.is_empty() {
            table.set_header(std::mem::take(&mut self.header));
        } else if table.is_empty() {
            return Ok(());
        }
        let needed = table.column_max_content_widths();
        self.widths.resize(needed.len().max(self.widths.len()), 0);
        for ((column, width), needed) in table.column_iter_mut().zip(&mut self.widths).zip(needed) {
            *width = needed.max(*width);
            column.set_padding((0, GAP));
            column.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(width.saturating_add(GAP))));
        }
        line(table.trim_fmt())
    }
}

/// Prints what [`super::json`] would print for the whole array.
#[derive(Default)]
pub struct JsonArray {
    is_begun: bool,
}

impl JsonArray {
    pub fn print(&mut self, items: impl IntoIterator<Item = Value>) -> io::Result<()> {
        let (mut text, is_indented) = (String::new(), io::stdout().is_terminal());
        for item in items {
            text.push(if std::mem::replace(&mut self.is_begun, true) { ',' } else { '[' });
            text += &if is_indented { format!("\n{item:#}").replace('\n', "\n  ") } else { item.to_string() };
        }
        io::stdout().lock().write_all(text.as_bytes())
    }

    pub fn finish(self) -> io::Result<()> {
        line(match (self.is_begun, io::stdout().is_terminal()) {
            (false, _) => "[]",
            (true, false) => "]",
            (true, true) => "\n]",
        })
    }
}
