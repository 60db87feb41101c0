//! Docker, the images that the tests make, and containers that are removed when a test ends.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::harness::*;

/// A path from the repository's root.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).join(path)
}

pub static BASE: LazyLock<String> =
    LazyLock::new(|| Ran::of(&mut Command::new(source("cli/tests/cluster/deploy/make-base"))).ok().trim().into());

pub fn docker(words: &str) -> Command {
    let mut command = Command::new("docker");
    command.args(words.split_whitespace());
    command
}

pub fn unique_name() -> String {
    format!("rackem-test-{:08x}", rand::random::<u32>())
}

/// `cargo test` builds no shared library. This one has a folder of its own, so that it waits for no other build.
static PAM_MODULE: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("pam");
    let build = ["build", "--locked", "--offline", "--package", "rackem-pam", "--target-dir"];
    Ran::of(Command::new(env!("CARGO")).args(build).arg(&target).current_dir(source(""))).ok();
    target.join("debug/libpam_rackem.so")
});

/// `deploy/`, the binary under test and the PAM module, laid out as in a clone after its builds.
pub fn checkout() -> TempDir {
    let folder = tempfile::Builder::new().prefix("rackem-test-").tempdir().unwrap();
    let script = r#"chmod 755 .; cp -r "$0/deploy" "$0/.dockerignore" "$0/LICENSE" .; mkdir -p target/release target/dist
                    strip -o target/release/rackem "$1"; strip -o target/release/libpam_rackem.so "$2"
                    ln target/release/* target/dist"#;
    let built = [PathBuf::from(BINARY), PAM_MODULE.clone()];
    Ran::of(Command::new("sh").args(["-ec", script]).arg(source("")).args(built).current_dir(&folder)).ok();
    folder
}

/// The one block of shell in the page that has this text.
#[track_caller]
pub fn block_with(page: &str, text: &str) -> String {
    let mut found = Vec::from_iter(blocks(page, "sh").into_iter().filter(|block| block.contains(text)));
    assert_eq!(found.len(), 1, "{page} has {found:?} with {text:?}");
    found.remove(0)
}

/// A network with no way out. Its containers' names begin with its own.
pub struct Network(pub String);

impl Network {
    pub fn create() -> Network {
        let name = unique_name();
        Ran::of(&mut docker(&format!("network create --internal {name}"))).ok();
        Network(name)
    }

    /// The options of `docker run` that put a container on it. Names that it does not know are asked of nobody.
    pub fn options(&self) -> String {
        format!("--network {0} --label {0} --dns 127.0.0.1", self.0)
    }

    pub fn container(&self, name: &str) -> String {
        format!("{}-{name}", self.0)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let containers = Ran::of(&mut docker(&format!("ps -aq --filter label={}", self.0))).stdout;
        for container in containers.lines().filter(|_| std::thread::panicking()).take(12) {
            let Ran { stdout, stderr, .. } = Ran::of(&mut docker(&format!("logs --tail 15 {container}")));
            eprint!("{stdout}{stderr}");
        }
        Ran::of(&mut docker(&format!("rm --force --volumes {containers}")));
        Ran::of(&mut docker(&format!("network rm {}", self.0)));
    }
}
