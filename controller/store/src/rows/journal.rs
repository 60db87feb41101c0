//! The journal's rows: the audit trail and the events, in the order of the log.
//!
//! A row's key is its shelf and the position of its last line. Expiry leaves a mark in place of the
//! last line that it drops, so a reader that comes to a mark knows that it has missed something.

use std::fmt;
use std::str::FromStr;

use rackem_proto::store::journal_line::Item;
use rackem_proto::store::{Baseline, JournalLine, JournalRow, Shelf};
use rackem_state::{State, Time};

use super::Rows;
use super::tables::{Direction, Keys, Table, Writer};

const SHELVES: [Shelf; 3] = [Shelf::Changes, Shelf::OwnJobs, Shelf::Events];
/// The last byte of a key. A mark has a key of its own, so that a replay of the log cannot overwrite it.
const ROW: u8 = 0;
const MARK: u8 = 1;
const BEYOND: u8 = 2;

/// A line's place. The epoch comes first, because a restore takes the log back to an earlier index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    epoch: u64,
    index: u64,
    number: u32,
}

impl Position {
    /// Just after every line that has led to this state. Rows beyond it may be half written.
    pub fn end_of(state: &State) -> Position {
        Position { epoch: state.cluster().map_or(0, |cluster| cluster.epoch), index: state.index(), number: u32::MAX }
    }

    fn key(self, shelf: i32, last: u8) -> Vec<u8> {
        let Position { epoch, index, number } = self;
        [&[shelf as u8][..], &epoch.to_be_bytes(), &index.to_be_bytes(), &number.to_be_bytes(), &[last]].concat()
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.epoch, self.index, self.number)
    }
}

impl FromStr for Position {
    type Err = ();

    fn from_str(text: &str) -> Result<Position, ()> {
        let [epoch, index, number] = Vec::from_iter(text.splitn(3, '-'))[..] else { return Err(()) };
        let (epoch, index) = (epoch.parse().map_err(drop)?, index.parse().map_err(drop)?);
        Ok(Position { epoch, index, number: number.parse().map_err(drop)? })
    }
}

#[derive(Debug, PartialEq)]
pub struct Line {
    pub position: Position,
    pub at: Time,
    /// `None` is the mark: the lines up to this one have expired.
    pub item: Option<Item>,
}

fn is_mark(row: &JournalRow) -> bool {
    row.lines.iter().all(|line| line.item.is_none())
}

fn last_number(row: &JournalRow) -> u32 {
    row.lines.last().map_or(0, |line| line.number)
}

fn key(row: &JournalRow) -> Vec<u8> {
    let position = Position { epoch: row.epoch, index: row.index, number: last_number(row) };
    position.key(row.shelf, if is_mark(row) { MARK } else { ROW })
}

fn lines(JournalRow { epoch, index, at, lines, .. }: JournalRow) -> impl DoubleEndedIterator<Item = Line> {
    let line =
        move |JournalLine { number, item }| Line { position: Position { epoch, index, number }, at: Time(at), item };
    lines.into_iter().map(line)
}

pub fn put(writer: &mut Writer, row: &JournalRow) -> anyhow::Result<()> {
    writer.put(Table::Journal, &key(row), row)
}

impl Rows {
    fn journal_rows(&self, keys: Keys, direction: Direction) -> impl Iterator<Item = JournalRow> {
        self.pages(Table::Journal, keys, direction).flatten().map(|pair| self.decode(&pair))
    }

    /// The rows from the baseline up to this log index, and the marks, which may stand for some of those.
    pub(super) fn journal(&self, baseline: Baseline, through: u64) -> impl Iterator<Item = JournalRow> {
        let first = Position { epoch: baseline.epoch, index: baseline.below, number: 0 };
        let rows = SHELVES.into_iter().flat_map(move |shelf| {
            self.journal_rows(Keys::between(first.key(shelf.into(), ROW), [shelf as u8 + 1]), Direction::Forward)
        });
        rows.filter(move |row| row.index <= through || is_mark(row))
    }

    /// Oldest first.
    pub fn lines_after(&self, shelf: Shelf, after: Position, end: Position) -> impl Iterator<Item = Line> {
        let keys = Keys::between(after.key(shelf.into(), BEYOND), end.max(after).key(shelf.into(), BEYOND));
        self.journal_rows(keys, Direction::Forward).flat_map(lines).filter(move |line| line.position > after)
    }

    /// Newest first.
    pub fn lines_before(&self, shelf: Shelf, before: Position) -> impl Iterator<Item = Line> {
        let keys = Keys::between([shelf as u8], Position { number: u32::MAX, ..before }.key(shelf.into(), BEYOND));
        let all = self.journal_rows(keys, Direction::Backward).flat_map(|row| lines(row).rev());
        all.filter(move |line| line.position < before)
    }

    pub(super) fn expire_journal(&self, state: &State) {
        for shelf in SHELVES {
            let horizon = crate::journal::horizon(shelf, state.policy(), state.now());
            let keys = Keys::between([shelf as u8], Position::end_of(state).key(shelf.into(), BEYOND));
            let expired = self.journal_rows(keys, Direction::Forward).take_while(|row| row.at < horizon.0);
            let Some(last) = expired.last() else { continue };
            // The mark goes in first, so that no reader can pass the place unawares.
            let mark = JournalRow { lines: vec![JournalLine { number: last_number(&last), item: None }], ..last };
            self.change(|writer| put(writer, &mark));
            for page in self.pages(Table::Journal, Keys::between([shelf as u8], key(&mark)), Direction::Forward) {
                self.change(|writer| page.iter().try_for_each(|pair| writer.remove(Table::Journal, &pair.key)));
            }
        }
    }
}
