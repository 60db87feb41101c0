//! Clients that are not written in Rust: the Python SDK, whose tests are in `client/python/tests`, and grpcurl.

use std::process::Command;

use crate::harness::*;

/// The checkout may have no `.git`, so the repository is made here, with nothing generated in it.
const INSTALL_AND_TEST: &str = r#"
mkdir -p repository/client
cp -R "$ROOT/proto" repository
cp -R "$ROOT/client/python" repository/client
git -C repository init -q
git -C repository add .
git -C repository -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm test
git -C repository clean -qfdx

pip() { python -m pip --disable-pip-version-check "$@" -q --no-build-isolation --no-index --no-deps --no-cache-dir; }
pip install --no-compile --target from-git "git+file://$PWD/repository#subdirectory=client/python"
(cd repository/client/python && python -m hatchling build -t sdist -d ../../../dist)
pip wheel -w dist dist/rackem-*.tar.gz
pip install --no-compile --target from-wheel dist/rackem-*.whl
diff -r from-git/rackem from-wheel/rackem

PYTHONPATH="$PWD/from-wheel" python -B -m pytest -q -p no:cacheprovider --basetemp tmp "$ROOT/client/python/tests"
"#;

#[test]
#[ignore = "needs git, and python with the packages that .ci/run lists"]
fn the_python_sdk_installs_and_passes_its_tests() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", INSTALL_AND_TEST]).current_dir(folder.path());
    shell.env("ROOT", concat!(env!("CARGO_MANIFEST_DIR"), "/..")).env("RACKEM_BINARY", BINARY);
    let ran = Ran::of(&mut shell);
    assert!(ran.status == 0 && ran.stdout.contains(" passed"), "{}\n{}", ran.stdout, ran.stderr);
}

#[test]
#[ignore = "needs grpcurl on PATH"]
fn grpcurl_lists_describes_and_calls_through_reflection() {
    let cluster = Cluster::start("--trays 1", "");
    let script = blocks("docs/reference/api.md", "sh").into_iter().find(|block| block.contains("grpcurl")).unwrap();
    let mut shell = cluster.shell(&script);
    shell.env("CA", cluster.path("dev/ca.pem")).env("TOKEN", cluster.config().token);
    let printed = Ran::of(shell.env("ENDPOINT", cluster.address("c1"))).ok();
    for expected in ["rackem.v1.Scheduler\n", "rpc Submit (", r#""jobId": "1""#] {
        assert!(printed.contains(expected), "no {expected:?} in {printed}");
    }
    cluster.reach(1, "completed");
}
