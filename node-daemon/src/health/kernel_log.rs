//! Gives each line of the kernel's log once, from `/dev/kmsg` or from a file that may be rotated.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rackem_proto::node::LogCursor;

/// Of a file, no more than this much of the past is read, and of anything no more in one go.
const BACKLOG_BYTES: u64 = 16 << 20;
/// A longer line is taken as several. The device refuses a read that is too short for its record.
const LINE_BYTES: usize = 8_192;

struct Open {
    reader: BufReader<File>,
    /// `None` for a device, whose records are numbered instead.
    inode: Option<u64>,
    line: Vec<u8>,
}

#[derive(Default)]
pub struct KernelLog(Option<Open>);

impl KernelLog {
    /// Never waits for a line.
    pub fn read(&mut self, path: &Path, cursor: &mut LogCursor, mut each: impl FnMut(&str)) -> io::Result<()> {
        if let Some(open) = &mut self.0 {
            open.drain(cursor, &mut each)?;
            let is_replaced = |inode| path.metadata().is_ok_and(|now| now.ino() != inode || now.len() < cursor.offset);
            if !open.inode.is_some_and(is_replaced) {
                return Ok(());
            }
        }
        self.0.insert(Open::at(path, cursor)?).drain(cursor, &mut each)
    }
}

impl Open {
    fn at(path: &Path, cursor: &mut LogCursor) -> io::Result<Open> {
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let about = file.metadata()?;
        let inode = about.is_file().then(|| about.ino());
        if let Some(inode) = inode {
            let known = if inode == cursor.inode && cursor.offset <= about.len() { cursor.offset } else { 0 };
            (cursor.inode, cursor.offset) = (inode, known.max(about.len().saturating_sub(BACKLOG_BYTES)));
            file.seek(SeekFrom::Start(cursor.offset))?;
        }
        Ok(Open { reader: BufReader::with_capacity(LINE_BYTES, file), inode, line: Vec::new() })
    }

    fn drain(&mut self, cursor: &mut LogCursor, each: &mut impl FnMut(&str)) -> io::Result<()> {
        let mut read = 0;
        while read < BACKLOG_BYTES {
            let room = (LINE_BYTES - self.line.len()) as u64;
            match self.reader.by_ref().take(room).read_until(b'\n', &mut self.line) {
                // The kernel has overwritten records that were not read, and goes on with the next.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
                Ok(_) if !self.line.ends_with(b"\n") && self.line.len() < LINE_BYTES => break,
                Ok(_) => read += self.line.len() as u64,
            }
            let line = String::from_utf8_lossy(&self.line);
            if self.inode.is_some() {
                cursor.offset += self.line.len() as u64;
                each(&line);
            } else if let Some(sequence) = sequence(&line).filter(|sequence| *sequence >= cursor.sequence) {
                cursor.sequence = sequence.saturating_add(1);
                each(&line);
            }
            self.line.clear();
        }
        Ok(())
    }
}

/// A record is `PRIORITY,SEQUENCE,TIME,FLAGS;MESSAGE`, and perhaps indented lines that add to it.
fn sequence(line: &str) -> Option<u64> {
    line.split_once(';')?.0.split(',').nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn lines(log: &mut KernelLog, path: &Path, cursor: &mut LogCursor) -> String {
        let mut text = String::new();
        log.read(path, cursor, |line| text += line).unwrap();
        text
    }

    #[test]
    fn a_file_is_followed_through_a_restart_a_rotation_and_a_truncation() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut cursor, mut log) = (folder.path().join("log"), LogCursor::default(), KernelLog::default());
        let mut writer = File::create(&path).unwrap();
        write!(writer, "a\nhal").unwrap();
        assert_eq!(lines(&mut log, &path, &mut cursor), "a\n");
        write!(writer, "f\nb").unwrap();
        assert_eq!(lines(&mut log, &path, &mut cursor), "half\n");
        writeln!(writer).unwrap();
        log = KernelLog::default();
        assert_eq!(lines(&mut log, &path, &mut cursor), "b\n");
        std::fs::rename(&path, folder.path().join("old")).unwrap();
        writeln!(writer, "late").unwrap();
        assert_eq!(lines(&mut log, &path, &mut cursor), "late\n");
        let long = "x".repeat(LINE_BYTES * 2 + 1) + "\n";
        std::fs::write(&path, &long).unwrap();
        assert_eq!(lines(&mut log, &path, &mut cursor), long);
        std::fs::write(&path, "c\n").unwrap();
        assert_eq!(lines(&mut log, &path, &mut cursor), "c\n");
    }

    #[test]
    fn records_that_a_device_gives_again_are_skipped() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut cursor) = (folder.path().join("kmsg"), LogCursor::default());
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
        let mut writer = File::options().read(true).write(true).open(&path).unwrap();
        write!(writer, "6,0,1,-;a\n SUBSYSTEM=pci\n").unwrap();
        assert_eq!(lines(&mut KernelLog::default(), &path, &mut cursor), "6,0,1,-;a\n");
        write!(writer, "6,0,1,-;a\n4,1,2,-;b\n").unwrap();
        assert_eq!(lines(&mut KernelLog::default(), &path, &mut cursor), "4,1,2,-;b\n");
    }
}
