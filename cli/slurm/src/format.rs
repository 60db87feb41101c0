//! The columns of squeue and sinfo: `--format`, `--Format`, `--sort` and `--iterate`.

use std::io::{self, Write};
use std::time::Duration;

use rackem_text::{excerpt, printable};

use super::options::Options;
use super::values;
use rackem_console::exit::Outcome;

pub const MAX_WIDTH: usize = 10_000;

/// Its letter in `--format` or a space, its names in `--Format`, its heading, and its value.
pub struct Field<T>(pub char, pub &'static str, pub &'static str, pub fn(&T) -> String);

pub struct Column<T: 'static> {
    pub field: &'static Field<T>,
    /// `None` is the widest value's, and zero is each value's own.
    width: Option<usize>,
    is_right: bool,
    suffix: String,
}

pub struct Format<T: 'static> {
    prefix: String,
    pub columns: Vec<Column<T>>,
}

fn lettered<T>(fields: &'static [Field<T>], letter: char) -> Result<&'static Field<T>, String> {
    let letters = || fields.iter().map(|field| field.0).filter(|letter| *letter != ' ');
    (fields.iter().find(|field| field.0 == letter && letter != ' '))
        .ok_or_else(|| format!("there is no field %{letter}; the letters are {}", String::from_iter(letters())))
}

fn named<T>(fields: &'static [Field<T>], name: &str) -> Result<&'static Field<T>, String> {
    let names = || Vec::from_iter(fields.iter().flat_map(|field| field.1.split_whitespace())).join(", ");
    (fields.iter().find(|field| field.1.split_whitespace().any(|known| known.eq_ignore_ascii_case(name))))
        .ok_or_else(|| format!("there is no field {:?}; there are {}", excerpt(name, 40), names()))
}

/// Reads `[.][WIDTH]`, and gives what follows.
fn size(text: &str) -> Result<(bool, usize, &str), String> {
    let digits = text.trim_start_matches(['.', '-']);
    let (width, rest) = digits.split_at(digits.find(|c: char| !c.is_ascii_digit()).unwrap_or(digits.len()));
    let width = if width.is_empty() { Some(0) } else { width.parse().ok().filter(|width| *width <= MAX_WIDTH) };
    Ok((text.starts_with('.'), width.ok_or(format!("a field is at most {MAX_WIDTH} wide"))?, rest))
}

impl<T> Format<T> {
    /// As the options say, or else `usual`.
    pub fn choose(options: &Options, fields: &'static [Field<T>], usual: &str) -> Outcome<Format<T>> {
        match options.get("format Format") {
            Some(given) if given.name() == "Format" => given.parse(|text| Format::by_names(fields, text)),
            Some(given) => given.parse(|text| Format::by_letters(fields, text)),
            None => Ok(Format::by_letters(fields, usual).map_err(anyhow::Error::msg)?),
        }
    }

    fn by_letters(fields: &'static [Field<T>], text: &str) -> Result<Format<T>, String> {
        if text == "%all" {
            let all = fields.iter().filter(|field| field.0 != ' ').map(|field| format!("%{}", field.0));
            return Format::by_letters(fields, &Vec::from_iter(all).join("|"));
        }
        let (mut format, mut rest) = (Format { prefix: String::new(), columns: Vec::new() }, text);
        loop {
            let (plain, after) = rest.split_once('%').unwrap_or((rest, ""));
            let literal = format.columns.last_mut().map_or(&mut format.prefix, |column| &mut column.suffix);
            *literal += plain;
            if after.is_empty() {
                return Ok(format);
            } else if let Some(after) = after.strip_prefix('%') {
                literal.push('%');
                rest = after;
                continue;
            }
            let (is_right, width, after) = size(after)?;
            let (width, after) = after.strip_prefix('#').map_or((Some(width), after), |after| (None, after));
            let mut letters = after.chars();
            let field = lettered(fields, letters.next().unwrap_or(' '))?;
            format.columns.push(Column { field, width, is_right, suffix: String::new() });
            rest = letters.as_str();
        }
    }

    pub fn by_names(fields: &'static [Field<T>], text: &str) -> Result<Format<T>, String> {
        let column = |item: &str| {
            let (name, shape) = item.split_once(':').unwrap_or((item, "20"));
            let (is_right, width, suffix) = size(shape)?;
            Ok(Column { field: named(fields, name.trim())?, width: Some(width), is_right, suffix: suffix.into() })
        };
        let columns = text.split(',').filter(|item| !item.is_empty()).map(column).collect::<Result<_, String>>()?;
        Ok(Format { prefix: String::new(), columns })
    }

    pub fn has(&self, letters: &str) -> bool {
        self.columns.iter().any(|column| letters.contains(column.field.0))
    }

    /// A row's cells, with line feeds between them. It is far smaller than the row.
    fn cells(&self, row: &T) -> String {
        Vec::from_iter(self.columns.iter().map(|column| printable(&column.field.3(row)))).join("\n")
    }

    /// Lays out rows of [`Format::cells`].
    fn text(&self, rows: impl IntoIterator<Item = String>, has_header: bool) -> String {
        let header = has_header.then(|| Vec::from_iter(self.columns.iter().map(|column| column.field.2)).join("\n"));
        let lines = Vec::from_iter(header.into_iter().chain(rows));
        let widest = |place: usize| {
            let cells = lines.iter().filter_map(|line| line.split('\n').nth(place));
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0).min(MAX_WIDTH)
        };
        let widths =
            self.columns.iter().enumerate().map(|(place, column)| column.width.unwrap_or_else(|| widest(place)));
        let (widths, mut text) = (Vec::from_iter(widths), String::new());
        for line in lines {
            text += &self.prefix;
            for ((cell, column), &width) in line.split('\n').zip(&self.columns).zip(&widths) {
                text += &match (width, column.is_right) {
                    (0, _) => cell.to_owned(),
                    (_, true) => format!("{cell:>width$.width$}"),
                    (_, false) => format!("{cell:<width$.width$}"),
                };
                text += &column.suffix;
            }
            text.push('\n');
        }
        text
    }
}

/// Fields, and whether each is descending.
pub struct Order<T: 'static>(Vec<(&'static Field<T>, bool)>);

impl<T> Order<T> {
    pub fn choose(options: &Options, fields: &'static [Field<T>], usual: &str) -> Outcome<Order<T>> {
        let key = |item: &str| {
            let name = item.trim_start_matches(['+', '-', '#']);
            let field = name.parse().map_or_else(|_| named(fields, name), |letter| lettered(fields, letter));
            field.map(|field| (field, item.starts_with('-')))
        };
        let read = |text: &str| text.split(',').filter(|item| !item.is_empty()).map(key).collect::<Result<_, _>>();
        Ok(Order(options.parse("sort", read)?.map_or_else(|| read(usual), Ok).map_err(anyhow::Error::msg)?))
    }

    /// Bytes that sort as the row does.
    fn key(&self, row: &T) -> Box<[u8]> {
        let mut key = Vec::new();
        for (field, is_descending) in &self.0 {
            let start = key.len();
            for run in runs(&field.3(row)) {
                match run {
                    Ok(number) => key.extend([1].into_iter().chain(number.abs_diff(i64::MIN).to_be_bytes())),
                    Err(text) => key.extend([2].into_iter().chain(text).chain([0])),
                }
            }
            key.push(0);
            key[start..].iter_mut().filter(|_| *is_descending).for_each(|byte| *byte = !*byte);
        }
        key.into()
    }
}

/// Rows that wait to be sorted. It keeps only what it will print of them.
pub struct Listing<'a, T: 'static> {
    format: &'a Format<T>,
    order: &'a Order<T>,
    rows: Vec<(Box<[u8]>, String)>,
}

impl<'a, T> Listing<'a, T> {
    pub fn new(format: &'a Format<T>, order: &'a Order<T>) -> Self {
        Listing { format, order, rows: Vec::new() }
    }

    pub fn add(&mut self, rows: &[T]) {
        self.rows.extend(rows.iter().map(|row| (self.order.key(row), self.format.cells(row))));
    }

    /// Rows that sort alike keep their order.
    pub fn text(mut self, has_header: bool) -> String {
        self.rows.sort_by(|(a, _), (b, _)| a.cmp(b));
        self.format.text(self.rows.into_iter().map(|(_, cells)| cells), has_header)
    }
}

/// A key by which numbers, durations and names with numbers in them sort as people count.
fn runs(text: &str) -> Vec<Result<i64, Vec<u8>>> {
    let duration = || rackem_text::Span::parse_time_limit(text).ok().map(|span| span.unwrap_or_default().0 as i64);
    if let Some(number) = text.parse().ok().or_else(|| text.contains(':').then(duration)?) {
        return vec![Ok(number)];
    }
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| String::from_utf8_lossy(run).parse().map_err(|_| run.to_vec())).collect()
}

/// Prints a listing once, or again and again with `--iterate`.
pub async fn print(options: &Options, listing: impl AsyncFn() -> Outcome<String>) -> Outcome {
    let interval = options.parse("iterate", values::positive)?;
    let is_dated = (options.has("long") || interval.is_some()) && !options.has("noheader");
    let is_titled = super::names_the_cluster(options)? && !options.has("noheader");
    let cluster = if is_titled { format!("CLUSTER: {}\n", rackem_client::slurm::CLUSTER_NAME) } else { String::new() };
    loop {
        let date = is_dated.then(|| jiff::ZonedDateTime::now().strftime("%a %b %d %H:%M:%S %Y\n").to_string());
        let text = date.unwrap_or_default() + &cluster + &listing().await?;
        io::stdout().write_all(text.as_bytes())?;
        let Some(seconds) = interval else { return Ok(()) };
        rackem_console::show::line("")?;
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    }
}

/// Whether a document is to be printed, and not a table.
pub fn is_json(options: &Options) -> bool {
    let is_json = options.has("json");
    for given in ["sort", "iterate"].into_iter().filter_map(|name| options.peek(name)).filter(|_| is_json) {
        given.warn("it has no effect with --json");
    }
    is_json
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options;

    static FIELDS: [Field<(&str, &str)>; 2] =
        [Field('n', "Name", "NAME", |row| row.0.into()), Field('t', "Time", "TIME", |row| row.1.into())];

    fn listing(flags: &str) -> String {
        let options = options::of(&format!("squeue -h {flags}")).unwrap();
        let rows = vec![("n10", "59:00"), ("n9\x1b", "1:00:00")];
        let text = || {
            let (format, order) = (Format::choose(&options, &FIELDS, "%n")?, Order::choose(&options, &FIELDS, "")?);
            let mut listing = Listing::new(&format, &order);
            listing.add(&rows);
            Ok(listing.text(false))
        };
        text().unwrap_or_else(|exit: rackem_console::exit::Exit| exit.message)
    }

    #[test]
    fn columns_are_cut_padded_and_sorted() {
        for (flags, expected) in [
            ("-o <%2n|%.6t>%%", "<n1| 59:00>%\n<n9|1:00:0>%\n"),
            ("-o %#t| -S -t", "1:00:00|\n59:00  |\n"),
            ("-O name:|,TIME:.8 -S n", "n9\\u{1b}| 1:00:00\nn10|   59:00\n"),
            ("-O time", "59:00               \n1:00:00             \n"),
            ("-o %q", "--format: there is no field %q; the letters are nt"),
            ("-o %99999n", "--format: a field is at most 10000 wide"),
        ] {
            assert_eq!(listing(flags), expected, "{flags}");
        }
    }
}
