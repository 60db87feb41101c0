//! The manual's recipes for Jupyter and VS Code. One sshd on loopback plays the login host and the node.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::*;

const PAGE: &str = "docs/researcher/interactive.md";

/// The page's first `sh` block that has this text.
pub fn block(text: &str) -> String {
    blocks(PAGE, "sh").into_iter().find(|block| block.contains(text)).unwrap()
}

fn free_ports<const N: usize>() -> [u16; N] {
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

/// Also writes `ssh_config`: the page's, and below it the way to this sshd.
fn start_sshd(cluster: &Cluster, port: u16) -> Running {
    std::fs::create_dir_all("/run/sshd").unwrap();
    Ran::of(&mut cluster.shell("for key in host_key user_key; do ssh-keygen -q -t ed25519 -N '' -f $key; done")).ok();
    let (here, programs) = (cluster.folder.path().display(), Path::new(BINARY).parent().unwrap().display());
    let server = format!(
        "ListenAddress 127.0.0.1:{port}
        HostKey {here}/host_key
        AuthorizedKeysFile {here}/user_key.pub
        StrictModes no
        PidFile none
        SetEnv PATH={programs}:/usr/bin:/bin RACKEM_CONFIG={here}/dev/client.toml\n"
    );
    let client = format!(
        "Host *
        HostName 127.0.0.1
        Port {port}
        IdentityFile {here}/user_key
        IdentityAgent none
        UserKnownHostsFile {here}/known_hosts
        StrictHostKeyChecking accept-new
        BatchMode yes\n"
    );
    cluster.write("sshd_config", &server);
    cluster.write("ssh_config", &(blocks(PAGE, "ssh_config").concat() + &client));
    let mut sshd = Command::new("/usr/sbin/sshd");
    sshd.args(["-D", "-e", "-f"]).arg(cluster.path("sshd_config"));
    let sshd = Running(sshd.stderr(File::create(cluster.path("sshd.log")).unwrap()).spawn().unwrap());
    assert!(cluster.lines("sshd.log", 1).contains("Server listening"), "{}", cluster.read("sshd.log"));
    sshd
}

#[test]
#[ignore = "needs root, sshd, curl, and jupyter on PATH with websocket-client beside it"]
fn a_kernel_of_jupyters_executes_code_from_a_laptop() {
    let cluster = Cluster::start("--trays 1", "");
    let [ssh, laptop, login, node] = free_ports();
    let _sshd = start_sshd(&cluster, ssh);
    // Jupyter's own guard against root, which is who runs this test.
    std::fs::create_dir(cluster.path(".jupyter")).unwrap();
    cluster.write(".jupyter/jupyter_server_config.json", r#"{"ServerApp": {"allow_root": true}}"#);
    let submit = block("jupyter lab").replace("8888", &node.to_string());
    assert_eq!(Ran::of(cluster.shell(&submit).env("HOME", cluster.path(""))).ok(), "1\n");
    let token = until("Jupyter has printed its token", || {
        assert!(cluster.job(1)["ended_at"].is_null(), "{:?}", cluster.rackem("logs 1"));
        let lines = Ran::of(&mut cluster.shell(&block("grep token=").replace(" 12 ", " 1 "))).stdout;
        Some(lines.split_once("token=")?.1.split_once('\n')?.0.to_owned())
    });

    let forward = block("port-forward")
        .replace("ssh ", "exec ssh -F ssh_config ")
        .replace(" 12 9000:8888", &format!(" 1 {login}:{node}"))
        .replace(" 8000:127.0.0.1:9000 ", &format!(" {laptop}:127.0.0.1:{login} "));
    let log = File::create(cluster.path("forward.log")).unwrap();
    let mut forward =
        Running(cluster.shell(&forward).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap());
    until("the forward is ready", || {
        assert!(forward.0.try_wait().unwrap().is_none(), "{}", cluster.read("forward.log"));
        cluster.read("forward.log").contains("forwarding to").then_some(())
    });

    let without_token = format!("curl -s -o /dev/null -w '%{{http_code}}' http://127.0.0.1:{laptop}/api/kernels");
    assert_eq!(Ran::of(&mut cluster.shell(&without_token)).ok(), "403");
    // The system's own python may come first on PATH.
    let execute = format!(
        r#""$(dirname "$(command -v jupyter)")/python" "$SCRIPT" 127.0.0.1:{laptop} {token} \
            'import os; print(6 * 7, os.environ["RACKEM_NODE"])'"#
    );
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/jupyter_execute.py");
    assert_eq!(Ran::of(cluster.shell(&execute).env("SCRIPT", script)).ok().trim(), "42 r1t01");

    cluster.rackem("cancel 1").ok();
    assert_eq!(forward.0.wait().unwrap().code(), Some(1));
    assert!(cluster.read("forward.log").contains("job 1 has ended: it is cancelled"));
}

/// VS Code runs `ssh -T -D PORT HOST`, writes a script to its shell, and reaches its server through the SOCKS port.
#[test]
#[ignore = "needs root, sshd and curl"]
fn remote_ssh_gets_a_shell_and_a_socks_forward_through_the_login_host() {
    let cluster = Cluster::start("--trays 1", "");
    let [ssh, socks] = free_ports();
    let _sshd = start_sshd(&cluster, ssh);
    assert_eq!(Ran::of(&mut cluster.shell(&block("sleep infinity"))).ok(), "1\n");
    cluster.reach(1, "running");
    assert!(cluster.rackem("jobs").ok().contains("r1t01"));

    let mut command = cluster.shell(&format!("exec ssh -F ssh_config -T -D {socks} r1t01 sh >shell.log"));
    let mut shell = Running(command.stdin(Stdio::piped()).spawn().unwrap());
    let mut input = shell.0.stdin.take().unwrap();
    input.write_all(b"echo ready-$((1 + 1))\n").unwrap();
    assert_eq!(cluster.lines("shell.log", 1), "ready-2\n");
    assert_eq!(cluster.read("sshd.log").matches("Accepted publickey").count(), 2, "the login host and the node");

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let fetch = format!("curl -sS --socks5 127.0.0.1:{socks} http://{}/", server.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut caller, _) = server.accept()?;
        caller.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 6\r\n\r\nserver")?;
        std::io::copy(&mut caller, &mut std::io::sink())
    });
    assert_eq!(Ran::of(&mut cluster.shell(&fetch)).ok(), "server");
    drop(input);
    assert!(shell.0.wait().unwrap().success());
}
