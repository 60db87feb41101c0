//! The frame around every stored protobuf message.
//!
//! ```text
//! CRC-32 of the rest (4 bytes) | format version (4) | length (4) | message      big-endian
//! ```

use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use prost::Message;

use crate::Survive;

/// The format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;
const HEADER: usize = 12;
/// The smallest that Linux has.
const PAGE: usize = 4_096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the record is cut short")]
    Truncated,
    #[error("the record's checksum does not match")]
    Checksum,
    #[error("the record has format version {0}, and this release reads up to {FORMAT_VERSION}; run a newer rackem")]
    Newer(u32),
    #[error("the record does not decode: {0}")]
    Decode(#[from] prost::DecodeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Error::Io(error) if error.kind() == io::ErrorKind::NotFound)
    }
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(HEADER + message.encoded_len());
    bytes.extend([0, FORMAT_VERSION, message.encoded_len() as u32].map(u32::to_be_bytes).as_flattened());
    message.encode(&mut bytes).expect("a Vec grows as needed");
    let checksum = crc32fast::hash(&bytes[4..]);
    bytes[..4].copy_from_slice(&checksum.to_be_bytes());
    bytes
}

fn header(bytes: &[u8]) -> Result<[u32; 3], Error> {
    let (words, _) = bytes.get(..HEADER).ok_or(Error::Truncated)?.as_chunks::<4>();
    Ok([0, 1, 2].map(|i| u32::from_be_bytes(words[i])))
}

pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Error> {
    let [checksum, version, length] = header(bytes)?;
    if bytes.len() - HEADER < length as usize {
        return Err(Error::Truncated);
    }
    if checksum != crc32fast::hash(&bytes[4..]) {
        return Err(Error::Checksum);
    }
    if version > FORMAT_VERSION {
        return Err(Error::Newer(version));
    }
    Ok(M::decode(&bytes[HEADER..])?)
}

/// The next record of a stream of them, or `None` at its end.
pub fn read_next<M: Message + Default>(stream: &mut impl Read) -> Result<Option<M>, Error> {
    let mut bytes = Vec::new();
    if stream.take(HEADER as u64).read_to_end(&mut bytes)? == 0 {
        return Ok(None);
    }
    let [_, _, length] = header(&bytes)?;
    stream.take(length.into()).read_to_end(&mut bytes)?;
    decode(&bytes).map(Some)
}

/// Reads a file that is one record.
pub fn load<M: Message + Default>(path: &Path) -> Result<M, Error> {
    decode(&std::fs::read(path)?)
}

/// Replaces a file with one record.
pub fn save(path: &Path, survive: Survive, message: &impl Message) -> io::Result<()> {
    crate::replace(path, survive, &encode(message))
}

/// [`save`] to survive a crash, for a file that changes often and that nobody reads while its writer lives. Making a
/// file costs far more than writing one, and a process is not killed halfway through a write to one page.
pub fn overwrite(path: &Path, message: &impl Message) -> io::Result<()> {
    let bytes = encode(message);
    let is_covered = |old: &std::fs::File| old.metadata().is_ok_and(|old| old.len() <= bytes.len() as u64);
    match std::fs::File::options().write(true).open(path) {
        Ok(old) if bytes.len() <= PAGE && is_covered(&old) => old.write_all_at(&bytes, 0),
        _ => crate::replace(path, Survive::Crash, &bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let good = encode(&"a message".to_owned());
        assert_eq!(decode::<String>(&good).unwrap(), "a message");
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<String>(&bad).is_err(), "bit {bit}");
            assert!(read_next::<String>(&mut bad.as_slice()).is_err(), "bit {bit}");
        }
        for length in 1..good.len() {
            assert!(matches!(read_next::<String>(&mut &good[..length]), Err(Error::Truncated)));
        }
    }

    #[test]
    fn a_record_is_overwritten_by_one_of_any_length() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record");
        for text in [5, 9, 9, 2, 2 * PAGE, 0].map(|length| "x".repeat(length)) {
            overwrite(&path, &text).unwrap();
            assert_eq!(load::<String>(&path).unwrap(), text);
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let mut bytes = encode(&7u32);
        bytes[7] = 2;
        let checksum = crc32fast::hash(&bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_be_bytes());
        assert!(matches!(decode::<u32>(&bytes), Err(Error::Newer(2))));
    }
}
