//! The files of a new container that say who its user is and how names are resolved.
//!
//! They are copies and not mounts, so that programs in the container can replace them.

use std::path::Path;
use std::{fs, io};

use nix::unistd::{getgid, getuid};

use super::Request;
use super::image::read_in;

pub fn write(image: &Path, changes: &Path, request: &Request) -> io::Result<()> {
    let (hosts, home) = (request.hosts_file, request.variables.home_inside(false));
    let etc = changes.join("etc");
    fs::create_dir_all(&etc)?;
    for (name, source) in [("hosts", hosts), ("resolv.conf", "/etc/resolv.conf")] {
        if let Ok(text) = fs::read(source) {
            fs::write(etc.join(name), text)?;
        }
    }
    let (uid, gid, home) = (getuid(), getgid(), home.unwrap_or(Path::new("/")).display());
    let user = request.user.map(|name| format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"));
    let group = request.group.map(|name| format!("{name}:x:{gid}:"));
    for (name, root, own) in [("passwd", "root:x:0:0::/root:/bin/sh", user), ("group", "root:x:0:", group)] {
        fs::write(etc.join(name), with_entries(&read_in(image, &format!("etc/{name}"))?, root, own.as_deref()))?;
    }
    Ok(())
}

/// The image keeps its root, and `own` replaces whoever has its name or its id.
fn with_entries(table: &str, root: &str, own: Option<&str>) -> String {
    let field = |line: &str, place| line.split(':').nth(place).map(String::from);
    let is_root = |line: &str| field(line, 2).as_deref() == Some("0");
    let own = own.filter(|own| !is_root(own));
    let clashes =
        |line: &str| own.is_some_and(|own| [0, 2].iter().any(|place| field(line, *place) == field(own, *place)));
    let root = (!table.lines().any(is_root)).then_some(root);
    root.into_iter()
        .chain(table.lines().filter(|line| !clashes(line)))
        .chain(own)
        .flat_map(|line| [line, "\n"])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_takes_the_place_of_the_images_own() {
        let table = "root:x:0:0:theirs\nubuntu:x:1000:1000\nme:x:7:7\nother:x:8:8";
        let ours = |own| with_entries(table, "root:x:0:0:ours", Some(own));
        assert_eq!(ours("me:x:1000:5"), "root:x:0:0:theirs\nother:x:8:8\nme:x:1000:5\n");
        assert_eq!(ours("root:x:0:0:mine"), format!("{table}\n"));
        assert_eq!(with_entries("", "root:x:0:", None), "root:x:0:\n");
    }
}
