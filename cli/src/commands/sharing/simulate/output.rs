//! A file that a simulation will write: checked before the run, and put in place whole after it.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use rackem_console::exit::{Exit, Outcome, REFUSED};

pub enum Output {
    File(PathBuf),
    /// A pipe or a device, which a rename would destroy.
    Stream(PathBuf, File),
}

/// Beside `path`, so that a rename can replace it.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let permissions = path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
    tempfile::Builder::new().prefix(".rackem-").permissions(permissions).tempfile_in(path.with_file_name(""))
}

impl Output {
    /// Refuses a path that is `in_use`, and otherwise adds it.
    pub fn check(path: PathBuf, in_use: &mut Vec<PathBuf>) -> Outcome<Output> {
        Output::open(&path, in_use)
            .map_err(|error| Exit::bad_input(format!("cannot write {}: {error}", path.display())))
    }

    fn open(path: &Path, in_use: &mut Vec<PathBuf>) -> io::Result<Output> {
        let append = || File::options().append(true).open(path);
        let real = match path.metadata() {
            // /dev/stdout may lead to a regular file that the shell has open.
            Ok(old)
                if !old.is_file()
                    || ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|at| path.starts_with(at)) =>
            {
                return Ok(Output::Stream(path.into(), append()?));
            }
            Ok(_) => append().and_then(|_| path.canonicalize())?,
            Err(error) => {
                let name = path.file_name().filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/"));
                let name = name.filter(|_| error.kind() == io::ErrorKind::NotFound).ok_or(error)?;
                Path::new(".").join(path).with_file_name("").canonicalize()?.join(name)
            }
        };
        if in_use.iter().any(|used| used.canonicalize().as_ref().unwrap_or(used) == &real) {
            return Err(io::Error::other("it is another of this simulation's files"));
        }
        draft(&real).map_err(|error| error.kind())?;
        in_use.push(real.clone());
        Ok(Output::File(real))
    }

    pub fn write(self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Outcome {
        let buffered = |file: &File| {
            let mut out = BufWriter::new(file);
            fill(&mut out).and_then(|()| out.flush())
        };
        let (path, written) = match &self {
            Output::Stream(path, stream) => (path, buffered(stream)),
            Output::File(path) => {
                let whole = draft(path).and_then(|draft| buffered(draft.as_file()).map(|()| draft));
                (path, whole.and_then(|draft| Ok(draft.persist(path).map(drop)?)))
            }
        };
        written.map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => error.into(),
            _ => Exit::new(REFUSED, format!("cannot write {}: {error}", path.display())),
        })
    }
}
