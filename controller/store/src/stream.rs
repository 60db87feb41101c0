//! A counted sequence of records: the form of a snapshot, on disk and on its way to a peer, and of a backup.

use std::io::{self, Read, Write};

use anyhow::{Context, bail, ensure};
use rackem_disk::record;
use rackem_proto::store::SnapshotRecord;
use rackem_proto::store::snapshot_record::Kind;

const CHUNK_BYTES: usize = 1 << 20;

/// Visits every record but the last, which says that none is missing.
pub fn read(mut input: impl Read, mut visit: impl FnMut(Kind) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut count = 0;
    loop {
        let next = record::read_next::<SnapshotRecord>(&mut input).with_context(|| format!("record {count}"))?;
        match next.context("it is cut short")?.kind {
            Some(Kind::End(expected)) => {
                ensure!(expected == count, "it has {count} of {expected} records");
                return Ok(());
            }
            Some(kind) => visit(kind).with_context(|| format!("record {count}"))?,
            None => bail!("record {count} is of a kind that this release does not know"),
        }
        count += 1;
    }
}

pub struct Records<W> {
    output: W,
    count: u64,
}

impl<W: Write> Records<W> {
    pub fn new(output: W) -> Records<W> {
        Records { output, count: 0 }
    }

    pub fn push(&mut self, kind: Kind) -> io::Result<()> {
        self.count += 1;
        self.output.write_all(&record::encode(&SnapshotRecord { kind: Some(kind) }))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.push(Kind::End(self.count))?;
        self.output.flush()
    }
}

/// Hands on what is written in pieces of a size for the network. `deliver` says whether anyone is still listening.
pub fn chunked(deliver: impl FnMut(Vec<u8>) -> bool) -> impl Write {
    struct Chunks<F>(F);

    impl<F: FnMut(Vec<u8>) -> bool> Write for Chunks<F> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
            if self.0(chunk.to_vec()) { Ok(chunk.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    io::BufWriter::with_capacity(CHUNK_BYTES, Chunks(deliver))
}
