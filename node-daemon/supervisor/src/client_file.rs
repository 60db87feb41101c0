//! An attempt's own client file and its CA. The supervisor writes them, and the daemon replaces them when the CA is rotated.
//!
//! They are the user's, in a folder that is the daemon's, so nothing else can be put in their place.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use rackem_disk::Survive;
use rackem_proto::node as pb;

pub const FILE: &str = "client.toml";
/// Written after the client file.
pub const CA_FILE: &str = "ca.pem";

pub fn text(launch: &pb::Launch, token: &str) -> String {
    let (endpoints, token) = (launch.controllers.clone(), token.to_owned());
    toml::toml! { endpoints = endpoints ca = CA_FILE token = token }.to_string()
}

/// Gives the files this token and this CA. Gives `false` if the supervisor has yet to write them.
pub fn update(plan: &pb::Plan, token: &str, ca: &str) -> io::Result<bool> {
    let launch = plan.launch.as_ref().filter(|launch| !launch.token.is_empty());
    let Some((launch, folder)) = launch.zip(plan.heartbeat_folder.as_deref().map(Path::new)) else { return Ok(true) };
    if !folder.join(CA_FILE).exists() {
        return Ok(false);
    }
    let (owner, client) = (folder.join(FILE).metadata()?, text(launch, token));
    for (name, wanted) in [(CA_FILE, ca), (FILE, client.as_str())] {
        let path = folder.join(name);
        if rackem_disk::read_limited(&path, 1 << 20).is_ok_and(|old| old == wanted.as_bytes()) {
            continue;
        }
        rackem_disk::replace_with(&path, Survive::Crash, |file| {
            file.write_all(wanted.as_bytes())?;
            fchown(file.get_ref(), Some(owner.uid()), Some(owner.gid()))
        })?;
    }
    Ok(true)
}
