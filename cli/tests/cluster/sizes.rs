//! Jobs whose size changes.

use crate::harness::*;
use crate::segments::{QUICK, finish, noting, starts};

/// A job that has so many trays until the file `flag` exists.
fn occupy(cluster: &Cluster, trays: u32, flag: &str) -> u64 {
    let id = cluster.submit(&format!("-N {trays}"), &wait_for(flag));
    cluster.reach(id, "running");
    id
}

#[test]
fn a_live_job_grows_and_gives_way_from_its_highest_segment_after_a_warning() {
    let cluster = Cluster::start("--trays 6", QUICK);
    occupy(&cluster, 4, "first");
    let handle = "trap 'echo $RANK >> warned; exit' USR1";
    let note = "echo $RACKEM_MIN_NODES-$RACKEM_MAX_NODES $PET_NNODES > range.$RANK";
    let options = "-N 2-6 --segment 2 --resize live --signal USR1@60";
    let id = cluster.submit(options, &format!("{handle}\n{}", noting(note)));
    let least = starts(&cluster, 0, 2);
    least[0].learns_of(&[&least[0], &least[1]]);
    assert_eq!(cluster.lines("range.0", 1), "2-6 2:6\n");

    cluster.write("first", "");
    let all = starts(&cluster, 0, 6);
    assert!(all.iter().map(|start| start.rank).eq(0..6));
    all.iter().for_each(|task| task.learns_of(&Vec::from_iter(&all)));
    let step = cluster.rackem(&format!("exec {id} --node {} -- printenv RACKEM_NODE_RANK", all[5].node)).ok();
    assert_eq!(step, "5\n");

    occupy(&cluster, 2, "second");
    let warned = cluster.read("warned");
    assert!(warned == "4\n5\n" || warned == "5\n4\n", "{warned}");
    assert!(all.iter().all(|task| is_running(task.pid) == (task.rank < 4)));
    all[0].learns_of(&Vec::from_iter(&all[..4]));
    let exec = |nodes: &str| cluster.rackem(&format!("exec {id} {nodes} -- printenv WORLD_SIZE"));
    assert_eq!(exec("--all").ok(), "4\n".repeat(4));
    exec(&format!("--node {}", all[5].node)).fails(1, "is not one of the job's nodes");

    cluster.write("second", "");
    let again = starts(&cluster, 6, 2);
    assert_eq!([again[0].rank, again[1].rank, again[0].attempt], [4, 5, 1]);
    finish(&cluster, id, 8);
}

#[test]
fn a_job_that_resizes_by_restarting_has_a_new_attempt_at_each_size() {
    let cluster = Cluster::start("--trays 4", QUICK);
    occupy(&cluster, 2, "first");
    let id = cluster.submit(
        "-N 2-4 --segment 2 --resize restart",
        &noting("echo $WORLD_SIZE $PET_NNODES > size.$RACKEM_ATTEMPT.$RANK; echo $MASTER_ADDR:$MASTER_PORT $RACKEM_RENDEZVOUS > at.$RANK"),
    );
    let size = |attempt: u32| cluster.lines(&format!("size.{attempt}.0"), 1);
    starts(&cluster, 0, 2);
    assert_eq!(size(1), "2 2\n");
    let addresses = cluster.lines("at.1", 1);
    let (master, rendezvous) = addresses.trim().split_once(' ').unwrap();
    let server = std::net::TcpListener::bind(master).unwrap();
    server.set_nonblocking(true).unwrap();
    let mut caller = std::net::TcpStream::connect(rendezvous).unwrap();
    std::io::Write::write_all(&mut caller, b"?").unwrap();
    until("the rendezvous leads to the first node", || server.accept().ok());
    cluster.write("first", "");
    let grown = starts(&cluster, 2, 4);
    assert_eq!(size(2), "4 4\n");
    grown[0].learns_of(&Vec::from_iter(&grown));
    occupy(&cluster, 2, "second");
    assert_eq!(size(3), "2 2\n");
    let shown = cluster.rackem(&format!("job {id}")).ok();
    assert!(shown.contains("preempted to grow to 4 nodes") && shown.contains("preempted to shrink for job"), "{shown}");
    finish(&cluster, id, 8);
}

#[test]
fn a_range_alone_starts_as_large_as_fits_and_stays_so() {
    let cluster = Cluster::start("--trays 6", QUICK);
    let other = occupy(&cluster, 1, "first");
    let id = cluster.submit("-N 2-6 --segment 2", &noting("echo $WORLD_SIZE $RACKEM_MAX_NODES > size.$RANK"));
    assert_eq!(cluster.lines("size.0", 1), "4 6\n");
    cluster.write("first", "");
    cluster.reach(other, "completed");
    // It has neither taken these two, nor gives way to a job that needs more.
    cluster.reach(cluster.submit("-N 2", "true"), "completed");
    let large = cluster.submit("-N 4", "true");
    cluster.reach(cluster.submit("-N 1 --time 1s --priority 1", "true"), "completed");
    assert_eq!(cluster.job(large)["state"], "pending");
    finish(&cluster, id, 4);
    cluster.reach(large, "completed");
}
