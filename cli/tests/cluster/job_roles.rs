//! Jobs with roles, from a file and from the Rust SDK, and how the commands and the page show roles, parts and sizes.

use std::process::Stdio;

use futures_util::TryStreamExt;
use rackem_client::api::{JobState, StepSpec};
use rackem_client::{Output, OutputOptions, RoleSpec, StepEvent, Submission};
use serde_json::{Value, json};

use crate::browser::{Browser, DOWN};
use crate::harness::*;

/// It ends no line, so that the lines of two tasks would run together if nothing kept them apart.
const SAY: &str = r#"printf "$RACKEM_ROLE $RANK/$WORLD_SIZE $RACKEM_BLOCK $RACKEM_IMEX_CHANNEL $A"; echo >> said"#;

fn role(name: &str, keys: &str, script: &str) -> String {
    format!("[roles.{name}]\n{keys}\ncommand = {}\n", json!(["sh", "-c", script]))
}

fn submit_file(cluster: &Cluster, text: &str) -> u64 {
    cluster.write("job.toml", text);
    cluster.rackem("submit --file job.toml").ok().trim().parse().unwrap()
}

/// These fields of each item.
fn pick(list: &Value, fields: &[&str]) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| Value::from_iter(fields.iter().map(|field| item[field].clone())))
        .collect()
}

/// With one space between a table's cells.
fn squeezed(text: &str) -> String {
    String::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n"))
}

#[test]
fn roles_from_a_file_share_a_block_and_a_channel() {
    let cluster = Cluster::start("--racks 2 --trays 3", "grace = '1s'");
    cluster.reach(cluster.submit("--nodelist r1t01", &wait_for("never")), "running");
    let serve = format!("{SAY}; {}", wait_for("never"));
    let file = [
        "same_block = [['prefill', 'decode']]\nenv = { A = 'job' }\n".into(),
        role("prefill", "sidecar = true\nenv = { A = 'own' }", &serve),
        role("decode", "nodes = 2\nsegment = 2\nsidecar = true", &serve),
        role("client", "gpus_per_node = 0", &format!("{SAY}; {}", wait_for("go"))),
    ];
    let id = submit_file(&cluster, &file.concat());
    cluster.lines("said", 4);
    let job = cluster.reach(id, "running");
    let nodes = json!([["prefill", 0, "r2"], ["decode", 0, "r2"], ["decode", 1, "r2"], ["client", 0, "r2"]]);
    assert_eq!(pick(&job["nodes"], &["role", "rank", "block"]), nodes);
    let roles = json!([["prefill", true, false], ["decode", true, false], ["client", false, true]]);
    assert_eq!(pick(&job["roles"], &["name", "sidecar", "shares_nodes"]), roles);
    assert_eq!((&job["node_count"], &job["same_block"]), (&json!(3), &json!([["prefill", "decode"]])));
    assert_eq!(pick(&cluster.job(1)["nodes"], &["role", "rank", "extra", "lost"]), json!([[null, 0, false, false]]));
    let shown = squeezed(&cluster.rackem("job 2").ok());
    for expected in
        ["Same block prefill, decode\n", "decode (sidecar) 2 2 all gang sh -c", "decode 0 running 1 r2 r2t["]
    {
        assert!(shown.contains(expected), "no {expected:?} in {shown}");
    }
    assert!(cluster.rackem("jobs").ok().contains(", decode r2t["));

    let exec = |options: &str| Ran::of(&mut cluster.script(&format!("exec 2 {options}"), "echo $RACKEM_ROLE $A"));
    assert_eq!(exec("").ok(), "prefill own\n");
    assert_eq!(exec("--role decode --all").ok(), "decode job\ndecode job\n");
    assert_eq!(exec("--role Client").ok(), "client job\n");
    assert_eq!(exec(&format!("--node {}", job["nodes"][2]["name"].as_str().unwrap())).ok(), "decode job\n");
    exec("--role router").fails(2, "no role router; it has prefill, decode, client");

    // The test serves in the place of decode's first task, and calls in the place of the client's.
    let print = |role: &str, text: &str| Ran::of(&mut cluster.script(&format!("exec 2 --role {role}"), text)).ok();
    let server = std::net::TcpListener::bind(print("decode", "printf $MASTER_ADDR:$MASTER_PORT")).unwrap();
    server.set_nonblocking(true).unwrap();
    let _caller = std::net::TcpStream::connect(print("client", "printf $RACKEM_ROLE_DECODE_RENDEZVOUS")).unwrap();
    until("the call reaches decode", || server.accept().ok());

    // The sidecars never end by themselves.
    cluster.write("go", "");
    cluster.reach(id, "completed");
    let channel = &job["nodes"][0]["imex_channel"];
    let all = format!(
        "prefill.0: prefill 0/1 r2 {channel} own\ndecode.0: decode 0/2 r2 {channel} job\n\
         decode.1: decode 1/2 r2 {channel} job\nclient.0: client 0/1 r2 {channel} job\n"
    );
    assert_eq!(cluster.rackem("logs 2 --label").ok(), all);
    assert_eq!(cluster.rackem("logs 2 --role decode").ok().lines().count(), 2);
    assert_eq!(cluster.rackem("logs 2 --role decode --rank 1").ok(), format!("decode 1/2 r2 {channel} job"));
    cluster.rackem("logs 1 --role decode").fails(2, "no role decode; it has none");
    // The client has no node of its own to be counted for.
    let report = cluster.json("report --by size");
    assert_eq!(pick(&report["rows"], &["size", "jobs"]), json!([["1 node", 1], ["3 to 8 nodes", 1]]));
}

#[test]
fn why_and_a_failure_name_the_role() {
    let cluster = Cluster::start("--racks 2 --trays 2", "grace = '1s'");
    let blocker = cluster.submit("-N 2 --segment 1 --nodelist r[1-2]t01", &wait_for("go"));
    cluster.reach(blocker, "running");
    let fail = format!("[ $RANK = 0 ] || {{ echo broken; exit 7; }}; {}", wait_for("never"));
    let file = role("small", "", "echo from small") + &role("wide", "nodes = 2\nsegment = 2", &fail);
    let id = submit_file(&cluster, &file);
    until("the reason names the role", || {
        cluster.rackem(&format!("why {id}")).ok().contains("role wide").then_some(())
    });
    cluster.rackem(&format!("cancel {blocker}")).ok();
    cluster.rackem(&format!("wait {id}")).fails(7, "The last lines of rank 1 of wide in attempt 1:\n    broken");

    let ran = cluster.rackem("run --file job.toml --role wide --label");
    ran.fails(7, "`rackem logs 3 --attempt 1 --role wide --rank 1` prints");
    assert_eq!(ran.stdout, "wide.1: broken\n");
    cluster.rackem("run --file job.toml --role narrow").fails(2, "no role narrow");
    cluster.write("idle.toml", "[roles.a]\ncommand = ['true']\n[roles.b]\nnodes = 1");
    cluster.rackem("submit --file idle.toml").fails(2, "idle.toml: line 3 ([roles.b]): the role b has no `command`");

    cluster.write("same.toml", "command = ['true']\n[roles.a]\n[roles.b]");
    let submit = |output: &str| cluster.rackem(&format!("submit --hold --file same.toml --output {output}"));
    for of_one_task in ["out.%t", "out.%n"] {
        submit(of_one_task).fails(1, "several roles would write to");
    }
    ["out", "out.%o.%t"].into_iter().for_each(|output| _ = submit(output).ok());

    // The top level and the flags are the roles' defaults, and the longest name is taken.
    let name = "n".repeat(rackem_state::limits::ROLE_NAME_BYTES);
    cluster.write("two.toml", &format!("chdir = '/usr'\ntasks_per_node = 3\n[roles.{name}]\n[roles.b]\nchdir = '/'"));
    let printed = cluster.rackem("run --file two.toml --tasks-per-node 2 -- pwd").ok();
    let mut folders = Vec::from_iter(printed.lines());
    folders.sort_unstable();
    assert_eq!(folders, ["/", "/", "/usr", "/usr"]);
}

#[test]
fn the_sdk_describes_roles_and_reads_and_steps_by_role() {
    let cluster = Cluster::start("--trays 2", "grace = '1s'");
    let command = |flag| ["sh".into(), "-c".into(), format!("{SAY}; {}", wait_for(flag))];
    let server = RoleSpec::new("server", command("never")).nodes(2).sidecar(true).env("A", "own");
    let rider = RoleSpec::new("client", command("go")).gpus_per_node(0);
    assert!(rider.clone().option("time", "1h").unwrap_err().to_string().contains("is for a whole job"));
    let job = Submission::of_roles([server, rider]).same_block(["server", "client"]).env("A", "job");
    let job = job.env("PATH", "/usr/bin:/bin").working_dir(cluster.path("")).unwrap();
    block_on(async {
        let client = cluster.client();
        let id = client.submit(job).await.unwrap().job_id;
        let job = client.wait_for(id, |job| job.state() == JobState::Running).await.unwrap();
        assert!(job.spec.unwrap().roles[1].shares_nodes);
        let spec = StepSpec {
            command: vec!["printenv".into(), "RACKEM_ROLE".into()],
            job_environment: true,
            ..Default::default()
        };
        let events: Vec<_> = client.run_step_in_role(id, 1, "client", spec).1.try_collect().await.unwrap();
        assert!(events.contains(&StepEvent::Data { rank: 0, stderr: false, bytes: b"client\n".into() }), "{events:?}");

        cluster.rackem(&format!("exec {id} -- true")).ok();
        let steps = async || {
            let records = client.steps(id).await.unwrap().value;
            Vec::from_iter(records.iter().map(|one| format!("{} {} {}", one.role, one.step, one.name)))
        };
        assert_eq!(steps().await, ["server 0 true", "client 0 printenv"]);

        cluster.lines("said", 3);
        cluster.write("go", "");
        assert_eq!(client.wait(id).await.unwrap().state(), JobState::Completed);
        assert_eq!(steps().await, ["server 0 true", "client 0 printenv"]);
        let read = async |role: Option<&str>| {
            let mut options = OutputOptions::default();
            options.role = role.map(String::from);
            let pieces: Vec<_> = client.output(id, options).try_collect().await.unwrap();
            let text = |piece| match piece {
                Output::Origin { role, .. } => role,
                Output::Data { bytes, .. } => String::from_utf8(bytes).ok(),
                _ => None,
            };
            Vec::from_iter(pieces.into_iter().filter_map(text)).join("|")
        };
        let place = format!("r1 {}", job.nodes[0].imex_channel);
        let of_client = format!("client|client 0/1 {place} job");
        assert_eq!(read(None).await, format!("server|server 0/2 {place} own|server 1/2 {place} own|{of_client}"));
        assert_eq!(read(Some("client")).await, of_client);
    });
}

#[test]
fn run_logs_and_job_tell_of_a_segment_that_starts_again() {
    let cluster = Cluster::start("--trays 3", "grace = '1s'");
    let script = format!("printf \"start $RACKEM_SEGMENT_ATTEMPT\"; echo >> said; {}", wait_for("go"));
    cluster.write("job.toml", &role("train", "nodes = 2\nsegment = 1\nrestart = 'segment'", &script));
    let file = |name| Stdio::from(std::fs::File::create(cluster.path(name)).unwrap());
    let mut run =
        Running(cluster.command("run -l --file job.toml").stdout(file("out")).stderr(file("err")).spawn().unwrap());
    cluster.lines("said", 2);
    let node = cluster.reach(1, "running")["nodes"][1]["name"].as_str().unwrap().to_owned();
    cluster.rackem(&format!("node drain {node} --now")).ok();
    until("run has told", || {
        cluster.read("err").contains("job 1: segment 1 of train runs again, on r1t").then_some(())
    });

    let job = cluster.job(1);
    assert_eq!(pick(&job["segments"], &["segment", "state", "starts"]), json!([[0, "running", 1], [1, "running", 2]]));
    assert_eq!(pick(&job["parts"], &["name", "role"]), json!([["segment 1 of train", "train"]]));
    let shown = squeezed(&cluster.rackem("job 1").ok());
    assert!(shown.contains("train 1 running 2 r1") && shown.contains("WHY IT LAST STOPPED"), "{shown}");
    let events = cluster.rackem("events --kind job.part_stopped,job.part_running").ok();
    assert_eq!(events.matches("segment 1 of train on r1t").count(), 2, "{events}");

    cluster.lines("said", 3);
    cluster.write("go", "");
    assert!(run.0.wait().unwrap().success());
    let (said, again) = (cluster.read("err"), "rackem: job 1: segment 1 of train starts again\n");
    assert!(said.contains(&format!("segment 1 of train stops: {node}")) && said.contains(again), "{said}");
    assert_eq!(cluster.read("out"), "train.1: start 1\ntrain.0: start 1\ntrain.1: start 2\n");
    let logs = cluster.rackem("logs 1 --rank 1");
    assert_eq!((logs.stdout.as_str(), logs.stderr.as_str()), ("start 1\nstart 2\n", again));
}

#[test]
fn listings_and_reports_follow_a_jobs_size() {
    let cluster = Cluster::start("--trays 3", "grace = '1s', debug_nodes = 0, [budgets.a]");
    let id = cluster.submit("-N 1-3 --resize live --min-runtime 1h --hold", &wait_for("go"));
    assert!(squeezed(&cluster.rackem("jobs").ok()).contains(" pending 1-3 "));
    cluster.rackem("release 1").ok();
    cluster.reach(id, "running");
    let has = |nodes| until("it has that size", || Some(cluster.job(id)).filter(|job| job["node_count"] == nodes));
    let job = has(3);
    assert_eq!(pick(&json!([job]), &["min_nodes", "max_nodes", "resize", "restart"]), json!([[1, 3, "live", "gang"]]));
    assert!(squeezed(&cluster.rackem("jobs").ok()).contains(" running 3 (1-3) "));
    let summary = || cluster.json("report")["summary"].clone();
    until("the extras have had some time", || (summary()["free_gpu_hours"].as_f64() > Some(0.004)).then_some(()));

    let other = cluster.submit("-N 2 --min-runtime 1h --account a", &wait_for("never"));
    cluster.reach(other, "running");
    has(1);
    let shown = squeezed(&cluster.rackem("job 1").ok());
    assert!(shown.contains("Nodes 1-3; it has 1\nResize live\n") && shown.contains(" 3 ###\n"), "{shown}");
    assert!(shown.contains("node 2 given back"), "{shown}");
    cluster.write("go", "");
    let sizes = cluster.reach(id, "completed")["sizes"].as_array().unwrap().clone();

    let at = |size: &Value| size["at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let extra_hours = sizes.windows(2).map(|pair| {
        4.0 * (pair[0]["nodes"].as_f64().unwrap() - 1.0) * at(&pair[1]).duration_since(at(&pair[0])).as_secs_f64()
            / 3_600.0
    });
    let (expected, found) = (extra_hours.sum::<f64>(), summary());
    assert!((found["free_gpu_hours"].as_f64().unwrap() - expected).abs() < 2e-4, "{expected}: {found:#}");
    assert!(found["occupancy_pct"].as_f64() <= Some(100.0), "{found:#}");
}

#[test]
fn place_takes_as_much_of_a_range_as_fits() {
    let cluster = Cluster::unstarted("");
    cluster.write("topology.conf", "BlockName=a Nodes=a[1-4]\nBlockName=b Nodes=b[1-4]\n");
    let place = |options: &str| format!("place --topology topology.conf {options}");
    assert_eq!(cluster.json(&place("-N 2-8 --segment 2 --busy a1"))["nodes"].as_array().unwrap().len(), 6);
    assert_eq!(
        squeezed(&cluster.rackem(&place("-N 2-3 --busy a[1-4]")).ok()),
        "placed\nSEGMENT BLOCK NODES\n0 b b[1-3]\n"
    );
    assert_eq!(cluster.json(&place("-N 6-8 --busy a[1-4]"))["outcome"], "pending");
}

#[test]
#[ignore = "needs chromedriver, Chromium and certutil"]
fn the_page_shows_roles_segments_and_sizes() {
    let cluster = Cluster::start("--racks 2 --trays 3", "grace = '1s', debug_nodes = 0, [budgets.a]");
    let script = format!("echo \"<img src=x> from $RACKEM_ROLE\"; {}", wait_for("never"));
    let file = [
        "name = 'serve'\nresize = 'live'\nmin_runtime = '1h'\nsame_block = ['learner', 'router']\n".into(),
        role("learner", "restart = 'segment'", &script),
        role("rollout", "nodes = '1-5'\nsegment = 1\nrestart = 'segment'\nsidecar = true", &script),
        role("router", "gpus_per_node = 0\nsidecar = true", &script),
    ];
    submit_file(&cluster, &file.concat());
    let browser = Browser::start(&cluster);
    browser.open(&cluster.rackem("web").ok());
    browser.sees("nav", "Queue");
    browser.value("(location.hash = '#/job/1')");
    browser.sees("#sizes", "6 nodes now");
    assert!(browser.sees("#roles", "1–5").contains("<img src=x>"));
    browser.sees("#output pre", "<img src=x> from learner");
    browser.value("document.querySelector('#role').focus()");
    browser.press(&DOWN.repeat(2));
    browser.sees("#output pre", "from router");

    cluster.submit("-N 4 --min-runtime 1h", &wait_for("never"));
    browser.sees("#sizes", "2 nodes now");
    browser.sees("#parts", "given back");
    let node = cluster.job(1)["nodes"][1]["name"].as_str().unwrap().to_owned();
    cluster.rackem(&format!("node drain {node} --now --reason <script>alert(1)</script>")).ok();
    browser.sees("#parts", "<script>alert(1)</script>");
    assert!(browser.sees("#placement tbody tr", "waiting").contains("rollout"));
    browser.sees("#placement", "1 node in 1 rack");
    assert!(browser.count("#sizes .steps div") >= 3);
    assert_eq!(browser.count("main :is(img, script)"), 0);
    browser.check_console();
}

#[test]
fn a_role_that_is_done_is_shown_so_and_a_role_can_be_signalled() {
    let cluster = Cluster::start("--trays 3", "grace = '1s'");
    let listen = format!("trap 'echo $RACKEM_ROLE >> got' USR1; echo >> said; {}", wait_for("go"));
    let id = submit_file(&cluster, &[role("0", "", "true"), role("a", "", &listen), role("b", "", &listen)].concat());
    let states = json!([["0", "completed"], ["a", "running"], ["b", "running"]]);
    until("the first is done", || (pick(&cluster.job(id)["segments"], &["role", "state"]) == states).then_some(()));
    assert!(cluster.rackem("jobs").ok().contains("role 0 r1t"));
    cluster.rackem("slurm install bin").ok();
    let rows = Ran::of(&mut cluster.shell("bin/squeue -h -t all -o '%i %T' | sort")).ok();
    assert_eq!(rows, "1+0 COMPLETED\n1+1 RUNNING\n1+2 RUNNING\n");

    cluster.lines("said", 2);
    cluster.rackem("signal 1 USR1 --role b").fails(0, "sent to 1 task");
    assert_eq!(cluster.lines("got", 1), "b\n");
    cluster.rackem("signal 1 USR1 --role c").fails(2, "no role c");
    cluster.rackem("submit --file job.toml -- true").fails(2, "the command would have no effect");
}
