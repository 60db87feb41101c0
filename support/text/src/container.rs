//! The values of Pyxis's options: image names, mounts and container names.

use crate::{Error, excerpt};

/// Where an image comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Image<'a> {
    /// A squashfs file.
    File(&'a str),
    Registry(Reference<'a>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference<'a> {
    /// Chooses among the user's credentials.
    pub user: Option<&'a str>,
    /// `HOST[:PORT]`
    pub registry: &'a str,
    pub repository: &'a str,
    pub tag: &'a str,
    /// `sha256:HEX`. It outranks the tag.
    pub digest: Option<&'a str>,
}

pub const DEFAULT_REGISTRY: &str = "docker.io";
const NAME_BYTES: usize = 128;

fn made_of(text: &str, marks: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// A path, or `[docker://][USER@][REGISTRY#]IMAGE[:TAG][@DIGEST]`. As in Docker, a `/` may stand for the `#`.
pub fn image(text: &str) -> Result<Image<'_>, Error> {
    let bad = |cause: &str| Error(format!("the image {:?} {cause}", excerpt(text, 200)));
    let name = text.strip_prefix("docker://").unwrap_or(text);
    if name.contains("://") {
        return Err(bad("is neither a squashfs file nor in a registry; write a path, or REGISTRY#IMAGE:TAG"));
    }
    let ends_as_file = [".sqsh", ".squashfs"].iter().any(|end| text.to_ascii_lowercase().ends_with(end));
    if text.starts_with(['/', '.']) || (ends_as_file && name == text) {
        return Ok(Image::File(text));
    }
    // enroot writes a digest as a tag.
    let (name, digest) = match name.rfind("@sha256:").or_else(|| name.rfind(":sha256:")) {
        Some(at) => (&name[..at], Some(&name[at + 1..])),
        None => (name, None),
    };
    let (user, name) = name.rsplit_once('@').map_or((None, name), |(user, name)| (Some(user), name));
    let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
    let (registry, name) = name
        .split_once('#')
        .or_else(|| name.split_once('/').filter(|(first, _)| is_host(first)))
        .unwrap_or((DEFAULT_REGISTRY, name));
    let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));

    let is_part = |part: &str| made_of(part, "._-") && part.starts_with(|c: char| c.is_ascii_alphanumeric());
    let is_hash = |hex: &str| hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    if user == Some("") {
        Err(bad("has no user before its @"))
    } else if !made_of(registry, ".-:[]") || !is_host(registry) {
        Err(bad("has a bad registry; write a host with a dot or a port, such as nvcr.io or registry:5000"))
    } else if !repository.split('/').all(is_part) || repository.contains(|c: char| c.is_ascii_uppercase()) {
        Err(bad("has a bad name; use small letters, digits and . _ - /, or begin a file's path with / or ./"))
    } else if !made_of(tag, "._-") || tag.len() > NAME_BYTES {
        Err(bad("has a bad tag; use at most 128 letters, digits and . _ -"))
    } else if digest.is_some_and(|digest| !is_hash(&digest["sha256:".len()..])) {
        Err(bad("has a bad digest; write sha256: and 64 hexadecimal digits"))
    } else {
        Ok(Image::Registry(Reference { user, registry, repository, tag, digest }))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount<'a> {
    /// `None` is an empty tmpfs.
    pub source: Option<&'a str>,
    /// `None` is where the source is on the host.
    pub target: Option<&'a str>,
    pub read_only: bool,
    pub no_devices: bool,
}

/// Flags that ask for what every mount is: recursive, without setuid, created if missing, and unseen by the host.
const GIVEN_FLAGS: [&str; 10] = [
    "bind",
    "rbind",
    "nosuid",
    "private",
    "rprivate",
    "slave",
    "rslave",
    "x-create=auto",
    "x-create=dir",
    "x-create=file",
];

/// `SOURCE[:TARGET[:FLAG+FLAG...]]`
pub fn mount(text: &str) -> Result<Mount<'_>, Error> {
    let bad = |cause: &str| Err(Error(format!("the mount {:?} {cause}", excerpt(text, 200))));
    let mut parts = text.splitn(3, ':');
    let (source, target, flags) = (parts.next().unwrap_or(""), parts.next(), parts.next().unwrap_or(""));
    let mut mount =
        Mount { source: Some(source).filter(|source| *source != "tmpfs"), target, read_only: false, no_devices: false };
    if source.is_empty() || (mount.source.is_none() && target.is_none()) {
        return bad("lacks a part; write SOURCE:TARGET or SOURCE:TARGET:ro");
    }
    if source == "umount" {
        return bad("asks to unmount, which is not supported; cover the folder with tmpfs:TARGET");
    }
    if target.is_some_and(|target| !target.starts_with('/')) {
        return bad("has a target that is not an absolute path; write SOURCE:TARGET or SOURCE:TARGET:ro");
    }
    if target.unwrap_or(source).split('/').all(str::is_empty) {
        return bad("would cover the whole image; give a target other than /");
    }
    for flag in flags.split('+').filter(|flag| !flag.is_empty()) {
        match flag.to_ascii_lowercase().as_str() {
            "ro" => mount.read_only = true,
            "rw" => mount.read_only = false,
            "nodev" => mount.no_devices = true,
            known if GIVEN_FLAGS.contains(&known) => {}
            _ => return bad(&format!("has the flag {:?}, which is not supported; use ro or rw", excerpt(flag, 40))),
        }
    }
    Ok(mount)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name<'a> {
    /// Safe as a part of a file's name.
    pub name: &'a str,
    /// It only joins a container that runs.
    pub must_run: bool,
}

/// `NAME[:auto|:exec]`
pub fn name(text: &str) -> Result<Name<'_>, Error> {
    let bad = |cause: &str| Err(Error(format!("the container name {:?} {cause}", excerpt(text, 200))));
    let (name, flag) = text.split_once(':').unwrap_or((text, ""));
    if name.is_empty() || name.len() > NAME_BYTES || name.contains(|c: char| c == '/' || c.is_control()) {
        return bad("must have 1 to 128 bytes, and no / or control character");
    }
    match flag {
        "" | "auto" | "exec" => Ok(Name { name, must_run: flag == "exec" }),
        _ => bad("has a flag that is not supported; use NAME or NAME:exec"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_files_or_references() {
        for path in ["/images/a.sqsh", "./a", "../a#b", "images/nemo+24.SQSH"] {
            assert_eq!(image(path), Ok(Image::File(path)));
        }
        let hash = format!("sha256:{}", "0a".repeat(32));
        let cases = [
            ("ubuntu".to_owned(), (None, "docker.io", "ubuntu", "latest", None)),
            ("pytorch/pytorch:2.1".into(), (None, "docker.io", "pytorch/pytorch", "2.1", None)),
            ("nvcr.io#nvidia/pytorch:24.01-py3".into(), (None, "nvcr.io", "nvidia/pytorch", "24.01-py3", None)),
            ("docker://nvcr.io/nvidia/nemo:dev".into(), (None, "nvcr.io", "nvidia/nemo", "dev", None)),
            ("a@b.org@localhost:5000#x".into(), (Some("a@b.org"), "localhost:5000", "x", "latest", None)),
            ("[::1]:5000/x".into(), (None, "[::1]:5000", "x", "latest", None)),
            (format!("u@r.io#x:1@{hash}"), (Some("u"), "r.io", "x", "1", Some(&*hash))),
            (format!("r.io#x:{hash}"), (None, "r.io", "x", "latest", Some(&*hash))),
        ];
        for (text, (user, registry, repository, tag, digest)) in &cases {
            let expected = Reference { user: *user, registry, repository, tag, digest: *digest };
            assert_eq!(image(text), Ok(Image::Registry(expected)));
        }
    }

    #[test]
    fn mounts_and_names_are_read_as_pyxis_reads_them() {
        let plain = Mount { source: Some("/a b"), target: None, read_only: false, no_devices: false };
        assert_eq!(mount("/a b"), Ok(plain.clone()));
        assert_eq!(mount("/a b:/c:ro+rprivate"), Ok(Mount { target: Some("/c"), read_only: true, ..plain.clone() }));
        assert_eq!(mount("tmpfs:/c:"), Ok(Mount { source: None, target: Some("/c"), ..plain }));
        assert_eq!(name("ray-head:exec"), Ok(Name { name: "ray-head", must_run: true }));
    }

    #[test]
    fn refusals_name_the_part() {
        let images = [
            ("", "bad name"),
            ("Ubuntu", "bad name"),
            ("--help", "bad name"),
            ("r.io#a//b", "bad name"),
            ("a:", "bad tag"),
            ("#a", "bad registry"),
            ("registry#a", "bad registry"),
            ("@a", "no user"),
            ("a@sha256:12", "bad digest"),
            ("dockerd://a", "neither"),
        ];
        let mounts = [
            (":/a", "lacks"),
            ("tmpfs", "lacks"),
            ("/a:ro", "not an absolute"),
            ("/a://", "whole image"),
            ("/a:/b:ro+shared", "\"shared\""),
            ("umount:/a", "unmount"),
        ];
        let names = [("../a", "no /"), (":exec", "1 to 128"), ("a:no_exec", "flag")];
        let refusals = (images.map(|(text, cause)| (image(text).err(), cause)).into_iter())
            .chain(mounts.map(|(text, cause)| (mount(text).err(), cause)))
            .chain(names.map(|(text, cause)| (name(text).err(), cause)));
        for (refusal, cause) in refusals {
            assert!(refusal.as_ref().is_some_and(|refusal| refusal.0.contains(cause)), "{cause}: {refusal:?}");
        }
    }
}
