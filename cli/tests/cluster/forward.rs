//! `port-forward`. A local cluster's nodes share this host's loopback, so the tests play the jobs' servers.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use rackem_client::ForwardOptions;
use rackem_proto::PORT_CONNECTIONS;
use rustix::net::sockopt::set_socket_linger;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const LOG: &str = "forward.log";
const FOREVER: &str = "exec sleep 600";

/// Starts a `port-forward --json`, and gives its local ports.
fn start<const N: usize>(cluster: &Cluster, command: &mut Command) -> (Running, [u16; N]) {
    let log = std::fs::File::create(cluster.path(LOG)).unwrap();
    let mut process = Running(command.arg("--json").stdout(Stdio::piped()).stderr(log).spawn().unwrap());
    let mut line = String::new();
    BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let pairs: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("{}", cluster.read(LOG)));
    assert_eq!(pairs[0]["address"], "127.0.0.1");
    (process, std::array::from_fn(|place| pairs[place]["local"].as_u64().unwrap() as u16))
}

#[track_caller]
fn says(cluster: &Cluster, text: &str) {
    until(text, || cluster.read(LOG).contains(text).then_some(()));
}

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A server that repeats what it hears, and adds `!` once it has heard all.
fn echo() -> u16 {
    let (listener, port) = listen();
    std::thread::spawn(move || {
        loop {
            let (mut caller, _) = listener.accept().unwrap();
            std::thread::spawn(move || io::copy(&mut &caller, &mut &caller).and_then(|_| caller.write_all(b"!")));
        }
    });
    port
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(("127.0.0.1", port))?;
    socket.set_read_timeout(Some(Duration::from_secs(120)))?;
    Ok(socket)
}

fn rest(mut socket: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).map(|_| bytes)
}

/// Sends the bytes, closes that direction, and gives all that comes back.
fn exchange(port: u16, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let socket = connect(port)?;
    std::thread::scope(|scope| {
        scope.spawn(|| (&socket).write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write)));
        rest(&socket)
    })
}

/// A connection to [`echo`] that has been answered.
fn established(port: u16) -> TcpStream {
    let mut socket = connect(port).unwrap();
    socket.write_all(b"a").unwrap();
    socket.read_exact(&mut [0]).unwrap();
    socket
}

#[track_caller]
fn assert_reset(socket: &TcpStream) {
    assert_eq!(rest(socket).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

/// Writes to a peer that does not read, until no more is taken. Gives how much was.
fn fill(mut socket: &TcpStream) -> usize {
    socket.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let (chunk, mut sent) = (vec![7; 1 << 20], 0);
    while let Ok(length) = socket.write(&chunk) {
        sent += length;
        assert!(sent < 128 << 20, "nothing holds the writer up");
    }
    sent
}

#[test]
fn connections_behave_as_tcps_own() {
    let cluster = Cluster::start("--trays 1", "");
    let job = cluster.submit("--hold", FOREVER);
    let (server, port) = listen();
    let (_forward, [echoing, plain]) =
        start(&cluster, &mut cluster.command(&format!("port-forward {job} 0:{} 0:{port}", echo())));

    let mut early = connect(echoing).unwrap();
    early.write_all(b"early").unwrap();
    early.shutdown(Shutdown::Write).unwrap();
    says(&cluster, "job 1 is pending");
    cluster.rackem(&format!("release {job}")).ok();
    assert_eq!(rest(&early).unwrap(), b"early!");

    std::thread::scope(|scope| {
        for number in 0..50_u8 {
            scope.spawn(move || assert_eq!(exchange(echoing, &[number]).unwrap(), [number, b'!']));
        }
    });
    let large = Vec::from_iter((0..2_000_000_u32).flat_map(u32::to_be_bytes));
    let echoed = exchange(echoing, &large).unwrap();
    assert!(echoed.strip_suffix(b"!") == Some(&large[..]), "{} bytes", echoed.len());
    assert_eq!(cluster.rackem(&format!("exec {job} -- printenv RACKEM_STEP")).ok(), "0\n");

    // A reader that pauses holds up its writer, and neither the other direction nor another connection.
    let pair = || (connect(plain).unwrap(), server.accept().unwrap().0);
    let (near, far) = pair();
    let (up, down) = (fill(&near), fill(&far));
    assert_eq!(exchange(echoing, b"past").unwrap(), b"past!");
    far.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest(&near).unwrap().len(), down);
    near.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest(&far).unwrap().len(), up);

    for is_near in [true, false] {
        let (near, far) = pair();
        let (mut leaving, mut staying) = if is_near { (near, far) } else { (far, near) };
        leaving.write_all(b"a").unwrap();
        staying.read_exact(&mut [0]).unwrap();
        set_socket_linger(&leaving, Some(Duration::ZERO)).unwrap();
        drop(leaving);
        assert_reset(&staying);
    }
}

#[test]
fn it_goes_to_the_chosen_node_for_the_owner_and_operators_within_its_limits() {
    let cluster = Cluster::start("--trays 4", "");
    cluster.write(
        "job.toml",
        "command = ['sleep', '600']\n[roles.a]\nnodes = 1\n[roles.b]\nnodes = 2\ntasks_per_node = 2",
    );
    cluster.rackem("submit --file job.toml").ok();
    let job = cluster.reach(1, "running");
    let node = |place: usize| job["nodes"][place]["name"].as_str().unwrap().to_owned();

    // It is bound, so that no other test takes it, and does not listen.
    let unused = tokio::net::TcpSocket::new_v4().unwrap();
    unused.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = unused.local_addr().unwrap().port();
    let by_name = format!("--node {}", node(2));
    for (choice, place) in [("", 0), ("--role b --rank 1", 1), ("--role b --rank 2", 2), (by_name.as_str(), 2)] {
        let (_forward, [local]) = start(&cluster, &mut cluster.command(&format!("port-forward 1 0:{closed} {choice}")));
        assert!(exchange(local, b"").is_err());
        says(&cluster, &format!("{}: nothing listens on port {closed}", node(place)));
    }
    for (words, status, message) in [
        (format!("1 0:{closed} --role c"), 1, "has no role c"),
        (format!("1 0:{closed} --role b --rank 4"), 1, "has no rank 4 in the role b"),
        (format!("1 0:{closed} --role a {by_name}"), 1, "has no node"),
        (format!("9 0:{closed}"), 1, "there is no job 9"),
        (format!("1 0:localhost:{closed}"), 2, "write PORT or LOCAL:REMOTE"),
        (format!("1 {}", echo()), 1, "cannot listen on 127.0.0.1:"),
    ] {
        cluster.rackem(&format!("port-forward {words}")).fails(status, message);
    }

    let port = echo();
    let words = format!("port-forward 1 0:{port}");
    Ran::of(cluster.command(&words).env("RACKEM_CONFIG", cluster.user("stranger"))).fails(1, "belongs to");
    let token = cluster.rackem("token create --user boss --role operator").ok();
    let boss = cluster.client_file("boss.toml", |config| config.token = token.trim().into());
    let (mut forward, [local]) = start(&cluster, cluster.command(&words).env("RACKEM_CONFIG", boss));
    let open = [established(local), established(local)];
    let trail = cluster.json("audit --action job.port_forward");
    let entries = Vec::from_iter(trail.as_array().unwrap().iter().map(|entry| json!([entry["user"], entry["detail"]])));
    assert_eq!(entries, [json!(["boss", format!("port {port} of {}, in attempt 1", node(0))])]);
    cluster.rackem("token revoke --user boss").ok();
    open.iter().for_each(assert_reset);
    assert_eq!(forward.0.wait().unwrap().code(), Some(1));

    let fresh = cluster.submit("", FOREVER);
    cluster.reach(fresh, "running");
    block_on(async {
        let forward = cluster.client().forward(fresh, ForwardOptions::default());
        let mut open = Vec::new();
        for _ in 0..PORT_CONNECTIONS {
            open.push(forward.connect(port).await.unwrap());
        }
        let refusal = forward.connect(port).await.err().unwrap().to_string();
        assert!(refusal.contains("limit of 256 forwarded connections"), "{refusal}");
        // One that is dropped makes room.
        open.pop();
        while forward.connect(port).await.is_err() {}
    });

    let held = cluster.submit("--hold", FOREVER);
    let (_forward, [local]) = start(&cluster, &mut cluster.command(&format!("port-forward {held} 0:{port}")));
    let _waiting = Vec::from_iter((0..=PORT_CONNECTIONS).map(|_| connect(local)));
    says(&cluster, "refused, since 256 are open");
}

#[test]
fn it_follows_a_new_leader_and_a_new_attempt_and_ends_with_the_job() {
    let cluster = Cluster::start("--trays 1 --controllers 3", "node_timeout = '2m'");
    let job = cluster.submit("", &wait_for("end"));
    let words = format!("port-forward {job} 0:{}", echo());
    let (mut forward, [local]) = start(&cluster, &mut cluster.command(&words));

    let open = established(local);
    cluster.kill(&cluster.leader());
    assert_reset(&open);
    says(&cluster, "the controller went away; connect again");
    let open = established(local);
    cluster.rackem(&format!("requeue {job}")).ok();
    assert_reset(&open);
    says(&cluster, "forwarding to attempt 2");
    assert_eq!(exchange(local, b"again").unwrap(), b"again!");

    cluster.write("end", "");
    assert_eq!(forward.0.wait().unwrap().code(), Some(0));
    says(&cluster, "job 1 has ended: it is completed");
    cluster.rackem(&words).fails(1, "job 1 has ended: it is completed");
}

#[test]
fn it_succeeds_if_the_job_completes_before_it_has_seen_the_job_start() {
    let cluster = Cluster::start("--trays 1", "");
    let job = cluster.submit("--hold", &wait_for("end"));
    let (mut forward, [_]) = start(&cluster, &mut cluster.command(&format!("port-forward {job} 0:{}", echo())));
    says(&cluster, "job 1 is pending");
    signal(forward.0.id(), Signal::STOP);
    cluster.rackem(&format!("release {job}")).ok();
    cluster.reach(job, "running");
    cluster.write("end", "");
    cluster.reach(job, "completed");
    signal(forward.0.id(), Signal::CONT);
    assert_eq!(forward.0.wait().unwrap().code(), Some(0), "{}", cluster.read(LOG));
}

#[test]
#[ignore = "needs root"]
fn the_socket_on_the_node_is_the_jobs_users_whoever_forwards() {
    let cluster = Cluster::start("--trays 1", "");
    Ran::of(cluster.script("submit", FOREVER).env("RACKEM_CONFIG", cluster.user("nobody"))).ok();
    let (server, port) = listen();
    let (_forward, [local]) = start(&cluster, &mut cluster.command(&format!("port-forward 1 0:{port}")));
    let _near = connect(local).unwrap();
    let (_far, peer) = server.accept().unwrap();

    let ends = [peer.port(), port].map(|port| format!("0100007F:{port:04X}")).join(" ");
    let uid = until("Linux lists the socket", || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let line = sockets.lines().find(|line| line.contains(&ends))?;
        line.split_whitespace().nth(7)?.parse::<u32>().ok()
    });
    assert_eq!(uid, nix::unistd::User::from_name("nobody").unwrap().unwrap().uid.as_raw());
}
