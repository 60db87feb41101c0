//! What jobs, steps and nodes use: how it is counted, where it is shown, and what it survives.

use serde_json::{Value, json};

use crate::browser::Browser;
use crate::harness::*;
use crate::{probe, slurm};

/// `burn` ends once it has had 0.3 s of CPU time, and `hold` has a process with 64 MiB for a moment.
const WORK: &str = r#"
burn() { sh -c 'until read -r ns _ < /proc/$$/schedstat; [ "$ns" -ge 300000000 ]; do :; done'; }
hold() { dd if=/dev/zero of=/dev/null bs=64M count=1 2>/dev/null; }
"#;
const MIB: f64 = (1 << 20) as f64;

#[track_caller]
fn figure(of: &Value, name: &str) -> f64 {
    of["usage"][name].as_f64().unwrap_or_else(|| panic!("{name} is not known: {of:#}"))
}

/// Waits until each of the job's nodes has such figures.
fn top_when(cluster: &Cluster, id: u64, is_so: impl Fn(&Value) -> bool) -> Value {
    let all_are = |top: &Value| top["nodes"].as_array().is_some_and(|all| !all.is_empty() && all.iter().all(&is_so));
    until("every node has reported", || Some(cluster.json(&format!("top {id}"))).filter(all_are))
}

fn has_burnt(node: &Value) -> bool {
    // Without cgroups, a living process's time is in whole ticks.
    node["usage"]["cpu_s"].as_f64() >= Some(0.27) && node["now"]["power_w"].is_number()
}

#[test]
fn short_jobs_are_counted_over_all_attempts_with_and_without_cgroups() {
    for mode in ["", "--unenforced"] {
        let cluster = Cluster::start(&format!("--trays 1 {mode}"), "");
        let held = cluster.job(cluster.submit("--hold", "true"));
        assert!(held["usage"].as_object().unwrap().values().all(Value::is_null), "{held:#}");

        // The second process is an orphan, which no task waits for.
        let script = format!("{WORK} burn; hold; ({{ burn; echo; }} &) | cat");
        let id = cluster.submit("--gpus-per-node 0", &script);
        cluster.reach(id, "completed");
        cluster.rackem(&format!("requeue {id}")).ok();
        let job = cluster.reach_attempt(id, 2, "completed");
        let [first, second] = [0, 1].map(|place| figure(&job["attempts"][place], "cpu_s"));
        assert!([first, second].iter().all(|cpu_s| (0.6..1.15).contains(cpu_s)), "{mode}: {job:#}");
        assert!((figure(&job, "cpu_s") - first - second).abs() < 1e-6, "{job:#}");
        assert!((64.0..128.0).contains(&(figure(&job, "max_memory_bytes") / MIB)), "{mode}: {job:#}");
        assert!(job["usage"]["gpu_busy_pct"].is_null() && job["usage"]["energy_j"].is_null(), "{job:#}");
        assert!(cluster.rackem(&format!("job {id}")).ok().contains("Peak memory"));
    }
}

#[test]
fn totals_survive_a_failover_a_daemons_restart_and_a_trays_death() {
    let cluster = Cluster::start("--trays 2 --controllers 3", "node_timeout = '3s'");
    cluster.rackem("dev fault r1t01 busy").ok();
    let id = cluster.submit("-N 2 --no-requeue", &format!("{WORK} burn; exec sleep 600"));
    let before = top_when(&cluster, id, has_burnt);

    // More samples come, and the log stands still.
    let applied = || cluster.converge()[0]["applied"].clone();
    until("three points are charted with no entry in the log", || {
        let (index, points) = (applied(), cluster.json(&format!("top {id}"))["history"].as_array().unwrap().len());
        until("the chart has grown", || cluster.json(&format!("top {id}"))["history"].get(points + 1).map(drop));
        (applied() == index).then_some(())
    });
    let energy = figure(&cluster.json(&format!("top {id}"))["nodes"][0], "energy_j");
    cluster.kill("r1t01");
    cluster.restart("r1t01");
    cluster.kill(&cluster.leader());
    let after = top_when(&cluster, id, has_burnt);
    assert!(figure(&after["nodes"][0], "energy_j") > energy, "{before:#} {after:#}");
    let [busy, idle] = [0, 1].map(|place| &after["nodes"][place]);
    assert!(figure(busy, "gpu_busy_pct") > 50.0 && figure(idle, "gpu_busy_pct") == 0.0, "{after:#}");
    assert!((1_900.0..2_100.0).contains(&idle["now"]["power_w"].as_f64().unwrap()), "{after:#}");
    let table = cluster.rackem(&format!("top {id}")).ok();
    assert!(table.lines().count() == 6 && table.contains("\nr1t02 ") && !table.contains('\x1b'), "{table}");

    cluster.rackem("dev kill r1t01 --power-off").ok();
    let job = cluster.reach(id, "failed");
    assert!((0.54..1.1).contains(&figure(&job, "cpu_s")), "{job:#}");
    assert!(figure(&job, "energy_j") > figure(&after, "energy_j"), "{job:#}");
    let ended = cluster.json(&format!("top {id}"));
    assert_eq!((&ended["usage"], &ended["now"]), (&job["usage"], &Value::Null));
}

#[test]
fn steps_have_their_own_usage_in_rackems_and_slurms_commands() {
    for mode in ["", "--unenforced"] {
        let cluster = slurm::start(&format!("--trays 2 {mode}"));
        cluster.write("work", WORK);
        let script = "#!/bin/sh\nsrun sh -c '. ./work; burn; hold'\nsrun -N 1 --gpus-per-node 1 sh -c '. ./work; burn; exec sleep 600'\n";
        cluster.write("job", script);
        let id = slurm::sbatch(&cluster, "-N 2 --gpus-per-node 2 job");
        let steps = || cluster.json(&format!("steps {id}"));
        let is_sampled =
            |all: &Value| all[1]["usage"]["cpu_s"].as_f64() >= Some(0.27) && all[1]["usage"]["gpu_s"].is_number();
        until("the second step has been sampled", || Some(steps()).filter(is_sampled));
        let says = |line: &str| slurm::sh(&cluster, line).ok();
        assert_eq!(says("sstat -nP -j 1 -o JobID,NTasks,Nodelist"), "1.1|1|r1t01\n");
        assert_eq!(says("sstat -anP -o JobID 1; sstat -nP -o JobID -j 1.batch"), "1.batch\n1.1\n1.batch\n");
        assert!(says("sstat -nP -j 1.1 -o TRESUsageInTot").contains(",gres/gpuutil=0,mem="));

        // The step that is cut short keeps its figures too.
        cluster.rackem(&format!("cancel {id}")).ok();
        let (job, steps) = (cluster.reach(id, "cancelled"), steps());
        let [both, one] = [0, 1].map(|place| figure(&steps[place], "cpu_s"));
        assert!(both >= 0.6 && (0.3..0.6).contains(&one) && both + one < figure(&job, "cpu_s"), "{mode}: {steps:#}");
        assert!(
            figure(&steps[0], "max_memory_bytes") >= 64.0 * MIB && figure(&steps[1], "max_memory_bytes") < 64.0 * MIB
        );
        assert!(figure(&steps[0], "max_memory_bytes") <= figure(&job, "max_memory_bytes"), "{steps:#} {job:#}");
        assert!(figure(&steps[1], "energy_j") < figure(&job, "energy_j") / 3.0, "{steps:#} {job:#}");
        assert!(cluster.rackem(&format!("steps {id}")).ok().contains("completed"));

        let rows = says("sacct -nP -j 1 -o JobID,TotalCPU,MaxRSS");
        let rows = Vec::from_iter(rows.lines().map(|row| Vec::from_iter(row.split('|'))));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row[0])), ["1", "1.batch", "1.0", "1.1"]);
        assert!(rows.iter().all(|row| row[1].starts_with("00:0") && row[2].ends_with('M')), "{rows:?}");
        assert_eq!(rows[2][1], format!("00:{both:06.3}"));
        let efficiency = says("seff 1");
        for line in ["State: CANCELLED", "Nodes: 2", "CPU Efficiency: ", "GPU Efficiency: 0.00%", "GPU Energy: "] {
            assert!(efficiency.contains(&format!("\n{line}")), "{efficiency}");
        }
        slurm::sh(&cluster, "sstat 1").fails(0, "No steps running for job 1");
        slurm::sh(&cluster, "sstat").fails(1, "no job is named");
        slurm::sh(&cluster, "seff 9").fails(1, "there is no job 9");
    }
}

#[test]
fn nvml_gives_the_gpus_figures_and_reports_name_who_sat_idle() {
    let cluster = slurm::start_with("--trays 2", "[policy]\ndebug_nodes = 0\n[budgets.nlp]\n[budgets.vision]");
    probe::use_nvml(&cluster, &cluster.config().endpoints);
    // Or the node would miss the made-up GPUs that it had.
    std::fs::remove_file(cluster.path("dev/nodes/r1t01/gpus")).unwrap();
    probe::with_nvml(&cluster, "dev restart r1t01", "healthy").ok();
    until("NVML's GPUs are known", || (cluster.node("r1t01")["total"]["gpus"] == 2).then_some(()));
    let submit = |account, node| cluster.submit(&format!("--account {account} --nodelist {node}"), "exec sleep 600");
    let (busy, idle) = (submit("nlp", "r1t01"), submit("vision", "r1t02"));
    let [top, _] = [busy, idle].map(|id| top_when(&cluster, id, |node| node["now"]["power_w"].is_number()));
    assert_eq!((figure(&top, "gpu_busy_pct").round(), figure(&top, "max_gpu_memory_bytes")), (90.0, 0.0));
    let watts = figure(&top, "energy_j") / figure(&top, "gpu_s");
    assert!((270.0..330.0).contains(&watts), "{top:#}");

    assert_eq!(cluster.json("report")["usage"]["idle_jobs"], 0);
    let teams = &cluster.json("report --idle-for 0")["usage"]["teams"];
    let named = &teams[0]["idle"][0];
    assert_eq!(json!([teams[0]["account"], named["id"], named["running"]]), json!(["vision", idle, true]));
    let busy_pct = teams[1]["gpu_busy_pct"].as_f64().map(f64::round);
    assert_eq!(json!([teams[1]["account"], busy_pct, teams[1]["idle"]]), json!(["nlp", 90.0, []]));
    let rows = cluster.json("report")["rows"].take();
    assert_eq!([0, 1].map(|place| rows[place]["gpu_busy_pct"].as_f64().map(f64::round)), [Some(90.0), Some(0.0)]);
    let csv = cluster.rackem("report --by user --csv").ok();
    let [header, row] = Vec::from_iter(csv.lines())[..] else { panic!("{csv}") };
    assert!(header.ends_with(",cpu_hours,gpu_busy_pct,idle_gpu_hours,energy_kwh"), "{csv}");
    assert!(row.rsplit(',').take(4).all(|cell| cell.parse::<f64>().is_ok()), "{csv}");
    assert!(cluster.rackem("report --idle-for 0").ok().contains("SAT IDLE"));
    assert!(!cluster.rackem("report --idle-for 0 --account nlp").ok().contains("SAT IDLE"));
    Ran::of(&mut cluster.shell(&blocks("docs/researcher/usage.md", "sh").concat().replace(" 12", " 1"))).ok();
}

#[test]
#[ignore = "needs chromedriver, Chromium and certutil"]
fn the_jobs_page_has_charts() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.rackem("dev fault r1t01 busy").ok();
    let id = cluster.submit("", "exec sleep 600");
    let browser = Browser::start(&cluster);
    browser.open(&cluster.rackem("web").ok());
    browser.sees(".tray", "");
    browser.value(&format!("location.hash = '#/job/{id}'"));
    browser.sees("#usage", "kW now");
    browser.reach_count("#usage .steps", 5);
    browser.check_console();
}
