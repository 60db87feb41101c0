//! `/metrics`, and the alert rules and the dashboard that read it.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::Value;

use crate::harness::*;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{DEPLOY}/{path}")).unwrap()
}

/// Three controllers, with a job that has stalled, one that is queued, and one that a dead tray has failed.
fn troubled_cluster() -> Cluster {
    let policy = "node_timeout = '6s', grace = '1s', [budgets.nlp], [budgets.'nlp/eval']";
    let cluster = Cluster::start("--controllers 3 --trays 3", policy);
    let submit = |options: &str| cluster.submit(&format!("--account nlp/eval {options}"), &wait_for("never"));
    let stalled = submit("--nodelist r1t01 --stall-timeout 1s --time 1h --name private-name");
    let lost = submit("-N 2 --nodelist r1t[02-03] --no-requeue --time 1h");
    cluster.reach(lost, "running");
    submit("-N 3 --time 1h");
    cluster.kill("r1t03");
    cluster.rackem("job 99").fails(1, "there is no job");
    cluster.reach(lost, "failed");
    until("the job has stalled", || (cluster.job(stalled)["stalled"] == true).then_some(()));
    cluster
}

/// By series, written without quotes.
fn scrape(cluster: &Cluster, controller: &str, token: &str) -> BTreeMap<String, f64> {
    let (status, text) = cluster.https(controller, token).call("GET /metrics", "");
    assert!(status == 200 && text.find("# EOF\n") == Some(text.len() - 6), "{status} {text}");
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.replace('"', ""), value.parse().unwrap())).collect()
}

/// The metrics that a text names, with a histogram's series under its own name.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let metrics = words.filter(|word| word.starts_with("rackem_") || word.starts_with("process_"));
    metrics
        .map(|name| ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name))
        .collect()
}

#[test]
fn each_controller_gives_its_own_and_the_leader_gives_all_that_is_named_anywhere() {
    let cluster = troubled_cluster();
    let (token, controllers) = (cluster.rackem("token create --user metrics-reader").ok(), ["c1", "c2", "c3"]);
    cluster.converge();
    assert_eq!(cluster.https("c2", "").call("GET /metrics", "").0, 401);

    let expected = [
        ("rackem_raft_voters", 3.0),
        ("rackem_nodes_connected", 2.0),
        ("rackem_nodes{state=down}", 1.0),
        ("rackem_node_condition{node=r1t03,kind=leftover}", 1.0),
        ("rackem_imex_channels{state=quarantined}", 1.0),
        ("rackem_imex_channels{state=in_use}", 1.0),
        ("rackem_gpus{state=idle}", 4.0),
        ("rackem_trays_stranded", 1.0),
        ("rackem_jobs{state=queued}", 1.0),
        ("rackem_jobs_stalled", 1.0),
        ("rackem_budget_held_gpus{account=nlp}", 4.0),
        ("rackem_topology_alarm{origin=service}", 0.0),
    ];
    let all = until("the leader shows the troubles", || {
        let all = controllers.map(|name| scrape(&cluster, name, &token));
        let mut leaders = all.iter().filter(|one| one["rackem_raft_is_leader"] == 1.0);
        let is_right = leaders.any(|one| expected.iter().all(|(series, value)| one.get(*series) == Some(value)));
        (is_right && all.iter().filter(|one| one.contains_key("rackem_jobs_stalled")).count() == 1).then_some(all)
    });
    // Each call is counted once, whichever controllers it passed through.
    let total = |series: &str| all.iter().filter_map(|one| one.get(series)).sum::<f64>();
    assert_eq!(total("rackem_api_calls_total{method=GetJob,code=NotFound}"), 1.0);
    for timing in ["raft_commit", "store_flush", "planner_pass", "launch"] {
        assert!(total(&format!("rackem_{timing}_duration_seconds_count")) > 0.0, "{timing}");
    }

    let series = Vec::from_iter(all.iter().flat_map(|one| one.keys()).map(String::as_str)).join("\n");
    assert!(!series.contains("private-name") && !series.contains("metrics-reader"));
    let (given, manual) =
        (names(&series), read("../docs/reference/metrics.md") + &read("../docs/reference/discovery.md"));
    for file in ["prometheus/alerts.yml", "grafana/rackem.json", "../docs/reference/metrics.md"] {
        let text = read(file);
        assert!(names(&text).len() > 10);
        assert_eq!(Vec::from_iter(names(&text).difference(&given)), [&""; 0], "{file} names what does not exist");
    }
    assert_eq!(Vec::from_iter(given.difference(&names(&manual))), [&""; 0], "the manual leaves these out");

    ["c1", "c2"].into_iter().for_each(|name| cluster.kill(name));
    until("the survivor says that it has no leader, and nothing of the cluster", || {
        let own = scrape(&cluster, "c3", &token);
        (own["rackem_raft_has_leader"] == 0.0 && !own.contains_key("rackem_jobs_stalled")).then_some(())
    });
}

#[test]
#[ignore = "needs promtool"]
fn each_alert_fires_when_it_should_and_not_otherwise() {
    let promtool = |words: &str| Ran::of(Command::new("promtool").args(words.split(' ')).current_dir(DEPLOY)).ok();
    promtool("check rules --lint-fatal prometheus/alerts.yml");
    promtool("test rules prometheus/alerts.test.yml");
    let listed = |text: &str, key: &str| {
        BTreeSet::from_iter(text.lines().filter_map(|line| Some(line.split_once(key)?.1.to_owned())))
    };
    let (alerts, manual) = (listed(&read("prometheus/alerts.yml"), "alert: "), read("../docs/reference/metrics.md"));
    assert_eq!(alerts, listed(&read("prometheus/alerts.test.yml"), "alertname: "));
    alerts.iter().for_each(|alert| assert!(manual.contains(&format!("`{alert}`")), "{alert}"));
}

struct Prometheus {
    _process: Running,
    url: String,
}

impl Prometheus {
    /// As the manual says, but for the addresses and the interval.
    fn start(cluster: &Cluster) -> Prometheus {
        let page = |language| blocks("docs/operator/monitoring.md", language).remove(0).replace("/etc/prometheus", ".");
        let set_up = page("sh").replace("deploy/", &format!("{DEPLOY}/")).replace("~/.config/rackem", "dev");
        Ran::of(&mut cluster.shell(&set_up)).ok();
        let mut config = format!("global: {{scrape_interval: 1s, evaluation_interval: 1s}}\n{}", page("yaml"));
        for n in 1..=3 {
            let address = cluster.https(&format!("c{n}"), "").url.replace("https://", "");
            config = config.replace(&format!("10.0.0.{n}:7402"), &address);
        }
        assert!(!config.contains("10.0.0."), "{config}");
        cluster.write("prometheus.yml", &config);
        let mut command = Command::new("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
        let log = std::fs::File::create(cluster.path("prometheus.log")).unwrap();
        let mut process = Running(command.current_dir(cluster.path("")).stderr(log).spawn().unwrap());
        let url = until("Prometheus is ready", || {
            let log = cluster.read("prometheus.log");
            assert!(process.0.try_wait().unwrap().is_none(), "{log}");
            let (_, rest) = log.split_once("\"Listening on\" address=").filter(|_| log.contains("Server is ready"))?;
            Some(format!("http://{}/api/v1/query", rest.split_whitespace().next()?))
        });
        Prometheus { _process: process, url }
    }

    fn query(&self, query: &str) -> Vec<Value> {
        rackem_discovery::choose_tls_provider();
        let request = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap().get(&self.url);
        let answer: Value = block_on(async { request.query(&[("query", query)]).send().await?.json().await }).unwrap();
        assert_eq!(answer["status"], "success", "{query}: {answer}");
        answer["data"]["result"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn find(&self, query: &str) -> Value {
        until(query, || self.query(query).pop())
    }
}

#[test]
#[ignore = "needs prometheus"]
fn prometheus_scrapes_a_cluster_raises_its_alerts_and_answers_every_panel() {
    let cluster = troubled_cluster();
    let prometheus = Prometheus::start(&cluster);
    prometheus.find("sum(up{job='rackem'}) == 3");
    // A panel shows only what has happened since the first scrape.
    prometheus.find("rackem_jobs_stalled");
    cluster.rackem("cancel 3").ok();
    cluster.reach(cluster.submit("--account nlp/eval --time 1m", "true"), "completed");

    let dashboard: Value = serde_json::from_str(&read("grafana/rackem.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        prometheus.find(&target["expr"].as_str().unwrap().replace("$job", "rackem").replace("$__rate_interval", "1m"));
    }
    for alert in ["JobsStalled", "ChannelsQuarantined", "NodesDown"] {
        prometheus.find(&format!("ALERTS{{alertname='Rackem{alert}', job='rackem'}}"));
    }
    cluster.kill("c1");
    prometheus.find("ALERTS{alertname='RackemControllerDown', peer='c1'}");
    cluster.kill("c2");
    prometheus.find("ALERTS{alertname='RackemNoLeader'} and on () sum(up) == 1");
}
