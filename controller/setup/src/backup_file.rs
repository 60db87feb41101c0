//! A backup's file: its records as they are, or the same bytes in the age format.
//!
//! Both directions work in age's chunks of 64 KiB, so no plain copy is kept in memory or on disk.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, Write};

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, Identity, Recipient};
use anyhow::{anyhow, ensure};

use crate::{Identities, Recipients};

/// How an age file begins, and how one does that `age --armor` wrote.
pub(crate) const MAGIC: &[u8] = b"age-encryption.org/";
pub(crate) const ARMOR: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----";
/// Over twice what the most recipients take.
const MAX_HEADER_BYTES: u64 = 256 << 10;

/// Fills a file with a backup. The file is whole only after [`BackupWriter::finish`].
pub enum BackupWriter<'a> {
    Plain(&'a File),
    Encrypted(Box<StreamWriter<&'a File>>),
}

impl<'a> BackupWriter<'a> {
    /// Empties the file. Each beginning has a new file key, so a backup may start over.
    pub fn begin(mut file: &'a File, recipients: Option<&Recipients>) -> io::Result<BackupWriter<'a>> {
        file.set_len(0)?;
        file.rewind()?;
        let Some(recipients) = recipients else { return Ok(BackupWriter::Plain(file)) };
        let keys = recipients.keys.iter().map(|key| key.as_ref() as &dyn Recipient);
        let encryptor = Encryptor::with_recipients(keys).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(BackupWriter::Encrypted(Box::new(encryptor.wrap_output(file)?)))
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            BackupWriter::Plain(_) => Ok(()),
            BackupWriter::Encrypted(writer) => (*writer).finish().map(|_| ()),
        }
    }
}

impl Write for BackupWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            BackupWriter::Plain(file) => file.write(bytes),
            BackupWriter::Encrypted(writer) => writer.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            BackupWriter::Plain(file) => file.flush(),
            BackupWriter::Encrypted(writer) => writer.flush(),
        }
    }
}

/// A backup's file, with the keys that may decrypt it. It can be read any number of times, one after another.
pub struct BackupFile<'a> {
    pub file: &'a File,
    pub identities: &'a Identities,
}

impl<'a> BackupFile<'a> {
    fn rewound(&self) -> io::Result<&'a File> {
        let mut file = self.file;
        file.rewind()?;
        Ok(file)
    }

    fn starts_with(&self, prefix: &[u8]) -> io::Result<bool> {
        let mut start = Vec::new();
        self.rewound()?.take(prefix.len() as u64).read_to_end(&mut start)?;
        Ok(start == prefix)
    }

    pub fn is_encrypted(&self) -> io::Result<bool> {
        self.starts_with(MAGIC)
    }

    /// The records, from the first.
    pub fn records(&self) -> anyhow::Result<Box<dyn Read + 'a>> {
        ensure!(!self.starts_with(ARMOR)?, "it is in age's armor, which rackem does not read; use `age --decrypt`");
        if !self.is_encrypted()? {
            return Ok(Box::new(self.rewound()?));
        }
        // age sets no limit on a header, and would read all of a damaged file into memory in search of its end.
        let start = BufReader::new(self.rewound()?.take(MAX_HEADER_BYTES));
        let header = Decryptor::new_buffered(start).map_err(explain)?;
        ensure!(
            !header.is_scrypt(),
            "it is encrypted to a passphrase, which rackem does not take; use `age --decrypt`"
        );
        ensure!(!self.identities.0.is_empty(), "it is encrypted; give the file of its secret key with --identity");

        let decryptor = Decryptor::new_buffered(BufReader::new(self.rewound()?)).map_err(explain)?;
        let keys = self.identities.0.iter().map(|key| key.as_ref() as &dyn Identity);
        Ok(Box::new(Decrypted(decryptor.decrypt(keys).map_err(explain)?)))
    }
}

fn explain(error: DecryptError) -> anyhow::Error {
    match error {
        // A damaged entry for the right key looks the same as an entry for another key.
        DecryptError::NoMatchingKeys => {
            anyhow!("it is not encrypted to any key of --identity, or its header is damaged")
        }
        DecryptError::UnknownFormat => anyhow!("its age header is damaged, or is of a later version of age"),
        DecryptError::Io(error) if error.kind() != ErrorKind::UnexpectedEof => error.into(),
        _ => anyhow!("its age header is damaged or cut short"),
    }
}

/// Says what age's "decryption error" means once the key has been accepted.
struct Decrypted<R>(R);

impl<R: Read> Read for Decrypted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => {
                io::Error::new(ErrorKind::InvalidData, "the key is right, but the file is damaged or cut short")
            }
            _ => error,
        })
    }
}
