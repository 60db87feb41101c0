//! Reads the whole lines that have been added to a file, which its user may also flood or truncate.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use memchr::{memchr, memrchr};

/// A line that has got this long without its end is passed over.
const LINE_BYTES: usize = 4 << 10;

pub struct Tail {
    offset: u64,
    /// The start of the line at the offset was not read.
    is_in_line: bool,
}

impl Tail {
    pub fn new(offset: u64) -> Tail {
        Tail { offset, is_in_line: false }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Of more than `most` bytes, it gives only the last.
    pub fn read(&mut self, file: &File, most: u64) -> io::Result<Vec<u8>> {
        let size = file.metadata()?.len();
        if size < self.offset {
            *self = Tail::new(0);
        }
        if size - self.offset > most {
            *self = Tail { offset: size - most, is_in_line: true };
        }
        let mut text = vec![0; (size - self.offset) as usize];
        file.read_exact_at(&mut text, self.offset)?;
        let end = memrchr(b'\n', &text).map_or(0, |at| at + 1);
        let start = if self.is_in_line { memchr(b'\n', &text).map_or(0, |at| at + 1) } else { 0 };
        if text.len() - end > LINE_BYTES {
            *self = Tail { offset: size, is_in_line: true };
        } else if end > 0 {
            *self = Tail::new(self.offset + end as u64);
        }
        text.truncate(end);
        text.drain(..start);
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn no_part_of_a_line_passes_for_a_whole_one() {
        let file = tempfile::Builder::new().append(true).tempfile().unwrap();
        let mut tail = Tail::new(0);
        let mut add = |text: &str, most| {
            file.as_file().write_all(text.as_bytes()).unwrap();
            String::from_utf8(tail.read(file.as_file(), most).unwrap()).unwrap()
        };
        assert_eq!(add("1\n2", 100), "1\n");
        assert_eq!(add("0\n", 100), "20\n");
        assert_eq!(add("1234\n56\n", 6), "56\n");
        assert_eq!(add(&"9".repeat(LINE_BYTES + 1), 1 << 20), "");
        assert_eq!(add("9\n57\n", 100), "57\n");
        file.as_file().set_len(0).unwrap();
        assert_eq!(add("58\n", 100), "58\n");
    }
}
