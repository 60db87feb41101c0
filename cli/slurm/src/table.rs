//! The tables of sacct, sacctmgr and sshare: padded under a rule, or parsable.

use std::io::Write;

use rackem_text::{excerpt, printable};

use super::format::MAX_WIDTH;
use super::options::Options;
use rackem_console::exit::{Exit, Outcome};

/// Its name, its width, which is negative if it is set to the left, and its value.
pub struct Field<T>(pub &'static str, pub i32, pub fn(&T) -> String);

pub struct Column<T> {
    pub name: &'static str,
    width: i32,
    pub value: fn(&T) -> String,
}

/// The fields that a command has.
pub struct Fields<T: 'static> {
    /// An abbreviation means the first that it begins.
    pub filled: &'static [Field<T>],
    /// The names of those that are not recorded, with spaces between them.
    pub blank: &'static str,
}

impl<T> Fields<T> {
    fn columns(&self) -> impl Iterator<Item = Column<T>> {
        let filled = self.filled.iter().map(|&Field(name, width, value)| Column { name, width, value });
        filled.chain(self.blank.split_whitespace().map(|name| Column { name, width: 10, value: |_| String::new() }))
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.columns().map(|column| column.name).collect()
    }

    /// Each item is `NAME[%[-]WIDTH]`.
    pub fn choose(&self, items: impl IntoIterator<Item = impl AsRef<str>>) -> Outcome<Vec<Column<T>>> {
        let mut chosen = Vec::new();
        for item in items {
            let item = item.as_ref();
            let invalid = || {
                let known = Vec::from_iter(self.filled.iter().map(|field| field.0)).join(", ");
                Exit::bad_input(format!("Invalid field requested: {:?}; there are {known}", excerpt(item, 40)))
            };
            let (name, width) = item.split_once('%').map_or((item, None), |(name, width)| (name, Some(width)));
            let fits = |width: &i32| width.unsigned_abs() as usize <= MAX_WIDTH;
            let width = width.map(|width| width.parse().ok().filter(fits).ok_or_else(invalid)).transpose()?;
            let meant = match name.to_lowercase().as_str() {
                "all" => self.columns().take(self.filled.len()).collect(),
                "" => return Err(invalid()),
                start => {
                    let first = self.columns().find(|column| column.name.to_lowercase().starts_with(start));
                    vec![first.ok_or_else(invalid)?]
                }
            };
            chosen.extend(meant.into_iter().map(|column| Column { width: width.unwrap_or(column.width), ..column }));
        }
        Ok(chosen)
    }
}

pub struct Table<T> {
    pub columns: Vec<Column<T>>,
    is_padded: bool,
    delimiter: String,
    ends_in_delimiter: bool,
    /// What is not yet printed. The header waits for the first rows, so that a refusal comes alone.
    text: String,
}

impl<T> Table<T> {
    pub fn new(options: &Options, columns: Vec<Column<T>>) -> Table<T> {
        let style = options.get("parsable parsable2").map(|given| given.name());
        let mut table = Table {
            columns,
            is_padded: style.is_none(),
            delimiter: style.map_or(" ".into(), |_| options.text("delimiter").unwrap_or("|".into())),
            ends_in_delimiter: style != Some("parsable2"),
            text: String::new(),
        };
        if options.has("noheader") {
            return table;
        }
        let room = |column: &Column<T>| column.width.unsigned_abs() as usize;
        let is_padded = table.is_padded;
        table.add_cells(|column| match room(column) {
            room if is_padded && room > 0 => format!("{:.room$}", column.name),
            _ => column.name.into(),
        });
        if is_padded {
            table.add_cells(|column| "-".repeat(room(column)));
        }
        table
    }

    pub fn add(&mut self, row: &T) {
        self.add_cells(|column| (column.value)(row));
    }

    pub fn add_cells(&mut self, cell: impl Fn(&Column<T>) -> String) {
        let width = |column: &Column<T>| if self.is_padded { column.width } else { 0 };
        let cells = self.columns.iter().map(|column| padded(&printable(&cell(column)), width(column)));
        let line = Vec::from_iter(cells).join(&self.delimiter);
        self.text += &line;
        self.text += if self.ends_in_delimiter { &self.delimiter } else { "" };
        self.text.push('\n');
    }

    /// Prints what has been added since the last call.
    pub fn print(&mut self) -> Outcome {
        Ok(std::io::stdout().write_all(std::mem::take(&mut self.text).as_bytes())?)
    }
}

/// What is cut short ends in `+`.
fn padded(cell: &str, width: i32) -> String {
    match width.unsigned_abs() as usize {
        0 => cell.into(),
        room if cell.chars().count() > room => format!("{cell:.0$}+", room - 1),
        room if width < 0 => format!("{cell:<room$}"),
        room => format!("{cell:>room$}"),
    }
}
