//! The web page's routes, and the page itself in Chromium.

use std::path::Path;

use rackem_client::api::scheduler_client::SchedulerClient;
use rackem_client::api::{
    ControlJobRequest, ControlNodesRequest, JobAction, NodeAction, ReadOutputRequest, WatchEventsRequest,
};
use rackem_client::{Client, Code, Config};
use rackem_proto::dial::Dialer;
use serde_json::{Value, json};

use crate::browser::{Browser, DOWN, ENTER, TAB};
use crate::harness::*;
use crate::https::Https;

const MARKUP: &str = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;</td>";
const ACTIONS: [&str; 4] = ["control-job", "control-nodes", "set-share", "sign-out"];

impl Https {
    /// Waits out an election.
    #[track_caller]
    fn read(&self, path: &str) -> (u16, Value) {
        let client = self.client();
        until("the controller has an answer", || {
            block_on(async {
                let request = client.get(format!("{}/web/v1/{path}", self.url)).bearer_auth(&self.token);
                let answer = request.send().await.unwrap();
                let (status, found): (_, Value) = (answer.status().as_u16(), answer.json().await.unwrap());
                (status != 503 && found["stale"] != true).then_some((status, found))
            })
        })
    }

    /// Waits out an election, as the page does, by sending the same request again.
    #[track_caller]
    fn act(&self, path: &str, body: Value) -> (u16, String) {
        let send = || self.call_with_json(&format!("POST /web/v1/{path}"), &body.to_string());
        until("the controller has an answer", || Some(send()).filter(|(status, _)| *status != 503))
    }

    /// One field of each entry of a list.
    #[track_caller]
    fn column(&self, path: &str, list: &str, field: &str) -> Value {
        self.read(path).1[list].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
    }

    #[track_caller]
    fn ids(&self, query: &str) -> Value {
        self.column(&format!("queue?{query}"), "jobs", "id")
    }
}

fn token_of(cluster: &Cluster, user: &str) -> String {
    Config::load(&cluster.user(user)).unwrap().token
}

/// The pass in the address that `rackem web` prints with this client file.
pub fn link_of(cluster: &Cluster, client_file: &Path) -> String {
    let address = Ran::of(cluster.command("web").env("RACKEM_CONFIG", client_file)).ok();
    address.trim().split_once("/#token=").unwrap().1.into()
}

pub fn session_of(cluster: &Cluster, link: &str) -> String {
    cluster.https("c1", link).read("session").1["secret"].as_str().unwrap().into()
}

#[test]
fn a_printed_address_holds_a_short_lived_pass_and_no_token() {
    let cluster = Cluster::start("--trays 1 --controllers 3", "");
    let log = until("dev is ready", || Some(cluster.read("dev.log")).filter(|log| log.contains("export RACKEM")));
    let start = format!("{}/#token=", cluster.https("c1", "").url);
    let of_dev = session_of(&cluster, log.split_once(&start).unwrap().1.lines().next().unwrap());
    assert_eq!(cluster.https("c2", &of_dev).read("racks").0, 200);
    let web = cluster.rackem("web");
    let logs = ["c1", "c2", "c3", "r1t01"].map(|name| cluster.read(&format!("dev/logs/{name}.log")));
    for text in [log, web.stdout, web.stderr].iter().chain(&logs) {
        assert!(!text.contains(&cluster.config().token), "{text}");
    }
    assert!(!cluster.rackem("web --no-token").ok().contains("token"));
    let expires_at = block_on(cluster.client().web_link()).unwrap().expires_at.unwrap();
    assert!(expires_at.seconds <= jiff::Timestamp::now().as_second() + 125, "{expires_at}");

    // A link cannot renew itself and works once, whoever leads. Both kinds end with their token.
    let ada = cluster.user("ada");
    let [link, unused] = [(); 2].map(|()| link_of(&cluster, &ada));
    let holder = Client::new(Config::load(&cluster.client_file("link.toml", |own| own.token = link.clone())).unwrap());
    assert!(block_on(holder.unwrap().web_link()).unwrap_err().to_string().contains("not for another link"));
    let session = session_of(&cluster, &link);
    let ended = session_of(&cluster, &link_of(&cluster, &ada));
    assert_eq!(cluster.https("c1", &ended).act("sign-out", json!({})).0, 204);
    let leader = cluster.leader();
    let survivor = if leader == "c3" { "c2" } else { "c3" };
    let read = |secret: &str, path: &str| cluster.https(survivor, secret).read(path);
    cluster.kill(&leader);
    let (status, answer) = read(&link, "session");
    assert!(status == 401 && answer["error"].as_str().unwrap().contains("has been used"), "{status} {answer}");
    assert_eq!(read(&session, "queue").0, 200);
    assert_eq!(read(&ended, "queue"), (401, json!({"error": "the session has been signed out"})));
    let trail = cluster.rackem("audit --user ada").ok();
    assert!(trail.contains("token.use_link") && trail.contains("token.sign_out"), "{trail}");
    cluster.rackem("token revoke --user ada").ok();
    assert_eq!([read(&unused, "session").0, read(&session, "queue").0], [401, 401]);
}

#[test]
fn a_follower_serves_the_pages_data_under_the_callers_role() {
    let cluster = Cluster::start("--trays 2 --controllers 3", "");
    let follower = if cluster.leader() == "c1" { "c2" } else { "c1" };
    let [operator, ada, nobody] =
        [&cluster.config().token, &token_of(&cluster, "ada"), "made-up"].map(|token| cluster.https(follower, token));

    cluster.reach(cluster.submit("--name chatty", "seq 100000; : secret"), "completed");
    cluster.reach(cluster.submit("--name Trainer", &wait_for("never")), "running");
    cluster.submit("-N 2 --name sweep --array 1-150", "true");
    cluster.write(
        "topology.conf",
        "BlockName=r1 Nodes=r1t[01-02]\nBlockName=r10 Nodes=r10t01\nBlockName=r9 Nodes=r9t01\n",
    );
    cluster.rackem("topology apply topology.conf").ok();
    cluster.rackem("reservation create --nodes r1t[01-02] --start now --duration 1h").ok();

    let racks = until("the reservation has begun", || {
        Some(ada.read("racks").1).filter(|found| found["racks"][0]["trays"][0]["reserved"] == true)
    });
    assert_eq!((&racks["jobs"][0]["name"], &racks["waiting"]), (&json!("Trainer"), &json!(150)));
    assert_eq!((&racks["racks"][1]["name"], &racks["racks"][1]["trays"][0]["state"]), (&json!("r9"), &json!("absent")));
    let trays = racks["racks"][0]["trays"].as_array().unwrap();
    assert_eq!(trays.iter().filter(|tray| tray["jobs"] == json!([2]) && tray["free_gpus"] == 0).count(), 1);

    let queue = ada.read("queue?phase=waiting").1;
    assert_eq!((queue["jobs"].as_array().unwrap().len(), &queue["matching"]), (100, &json!(150)));
    assert!(queue["jobs"].as_array().unwrap().iter().all(|job| job["reason"].is_string()));
    assert_eq!(ada.ids("offset=149"), json!([152, 2]));
    assert_eq!(ada.ids("search=tRAIN"), json!([2]));
    assert_eq!(ada.ids("search=sweep+77"), json!([77]));
    assert_eq!(
        ["3_1", "3_75", "3_150"].map(|label| ada.read(&format!("job?id={label}")).1["id"].clone()),
        [3, 77, 152]
    );
    assert_eq!(ada.column("queue?search=3_75", "jobs", "label"), json!(["3_75"]));
    assert_eq!((ada.ids("user=ada"), ada.read("queue?search=3").1["matching"].clone()), (json!([]), json!(150)));
    cluster.rackem("cancel 9").ok();
    assert_eq!(ada.ids("phase=finished"), json!([9, 1]));

    let tray = cluster.job(2)["nodes"][0]["name"].as_str().unwrap().to_owned();
    assert_eq!(ada.column(&format!("node?name={tray}"), "jobs", "name"), json!(["Trainer"]));
    assert_eq!(ada.column("queue?phase=active", "jobs", "hostlist"), json!([tray]));
    assert_eq!(ada.column("reservations", "reservations", "hostlist"), json!(["r1t[01-02]"]));
    assert_eq!(ada.column("events?job=3_7&kinds=job,node", "events", "target"), json!(["job 3_7", "job 3_7"]));
    let cursor = ada.read("events").1["cursor"].as_str().unwrap().to_owned();
    cluster.rackem("hold 10").ok();
    assert_eq!(ada.column(&format!("events?kinds=job&after={cursor}"), "events", "kind"), json!(["job.held"]));

    // The history is paged, the latest first, and leaves out a job that has been requeued.
    cluster.rackem("cancel 3").ok();
    cluster.rackem("requeue 152").ok();
    let first = ada.read("history").1;
    assert_eq!((&first["jobs"][0]["label"], first["jobs"].as_array().unwrap().len()), (&json!("3_149"), 100));
    let second = ada.read(&format!("history?page={}", first["next_page"].as_str().unwrap())).1;
    assert_eq!(
        (&second["jobs"][48]["id"], &second["jobs"][49]["id"], &second["next_page"]),
        (&json!(9), &json!(1), &json!(""))
    );
    assert_eq!(ada.column("history?state=completed", "jobs", "name"), json!(["chatty"]));
    for query in ["user=ada", "before_s=1", "search=absent"] {
        assert_eq!(ada.read(&format!("history?{query}")).1["jobs"], json!([]), "{query}");
    }

    let output = &operator.read("output?id=1&attempt=1").1["stdout"];
    let lines = Vec::from_iter(output["text"].as_str().unwrap().lines());
    assert_eq!((&output["cut"], lines[0], lines[lines.len() - 1]), (&json!(true), "89079", "100000"));
    assert_eq!(ada.read("output?id=1&attempt=1").0, 403);
    let found = &operator.read("matches?id=1&attempt=1&find=12345").1["stdout"];
    assert_eq!(found, &json!({"lines": ["12345"], "matching": 1, "searched_bytes": 588_895, "cut": false}));
    let has_command = |who: &Https| who.read("job?id=1").1.to_string().contains("secret");
    assert!(has_command(&operator) && !has_command(&ada));

    let paths = rackem_server::web::PATHS.iter().filter_map(|path| path.strip_prefix("/web/v1/"));
    for path in paths.filter(|path| !ACTIONS.contains(path)) {
        assert_eq!(nobody.read(&format!("{path}?find=x")).0, 401, "{path}");
    }
    for (path, status, cause) in [
        ("job?id=999", 404, "there is no job 999"),
        ("job?id=x", 400, "\"x\" is not a job's id"),
        ("job?id=3_151", 404, "there is no job 3_151"),
        ("job?id=2_1", 404, "there is no job 2_1"),
        ("node?name=r9t01", 404, "no node \"r9t01\" has joined"),
        ("history?page=x", 400, "the page token is not"),
        ("history?state=running", 400, "state: \"running\" is not"),
        ("events?job=x", 400, "is not a job's id"),
        ("matches?id=1", 400, "from 1 to 256 bytes"),
        ("queue?phase=soon", 400, "phase: \"soon\" is not"),
        (&format!("queue?search={}", "x".repeat(257)), 400, "at most 256 bytes"),
        (&format!("queue?{}", "x".repeat(2_049)), 400, "at most 2048 bytes"),
        ("output?id=1&attempt=1&rank=1", 400, "has ranks 0 to 0"),
    ] {
        let (found, answer) = operator.read(path);
        assert!(found == status && answer["error"].as_str().unwrap().contains(cause), "{path}: {found} {answer}");
    }
    assert!(cluster.https(follower, "").call("GET /", "").1.contains("Reload the page if this stays"));
    let files = ["/", "/web/files/main.js", "/web/files/absent.js"];
    assert_eq!(files.map(|path| cluster.https(follower, "").call(&format!("GET {path}"), "").0), [200, 200, 404]);
}

#[test]
fn an_action_is_done_once_under_the_callers_role_and_only_from_the_page() {
    let cluster = Cluster::start("--trays 1 --controllers 3", "[budgets.lab], managers = ['ada'], [budgets.'lab/a']");
    let (ada_file, operator_file) = (cluster.user("ada"), cluster.path("dev/client.toml"));
    let [of_ada, of_operator] = [&ada_file, &operator_file].map(|file| session_of(&cluster, &link_of(&cluster, file)));
    let (ada, operator) = (cluster.https("c1", &of_ada), cluster.https("c2", &of_operator));
    Ran::of(cluster.script("submit --account lab/a --begin +1d --array 1-2", "true").env("RACKEM_CONFIG", &ada_file))
        .ok();
    let control = |key: &str, action: &str| json!({"request_id": key, "action": action, "id": 1});

    // Each of these has one thing wrong.
    let (post, cancel) = ("POST /web/v1/control-job", control("forged", "cancel").to_string());
    let as_json = ("content-type", "application/json");
    let (stranger, cross_site) = (("origin", "https://other.example"), ("sec-fetch-site", "cross-site"));
    let cookie = format!("token={of_ada}");
    for (call, body, as_bearer, headers, status) in [
        (post, cancel.clone(), true, vec![as_json, stranger], 403),
        (post, cancel.clone(), true, vec![as_json, cross_site], 403),
        (post, cancel.clone(), true, vec![("content-type", "text/plain")], 415),
        (post, cancel.clone(), true, vec![], 415),
        // With the pass as a password and as a cookie, both of which a browser would add by itself.
        (post, cancel.clone(), false, vec![as_json, ("cookie", cookie.as_str())], 401),
        (post, cancel.clone() + &" ".repeat(16 << 10), true, vec![as_json], 400),
        (post, control("", "cancel").to_string(), true, vec![as_json], 400),
        ("GET /web/v1/control-job", cancel.clone(), true, vec![as_json], 405),
        ("OPTIONS /web/v1/control-job", String::new(), true, vec![stranger, cross_site], 403),
        ("OPTIONS /web/v1/control-job", String::new(), true, vec![("origin", operator.url.as_str()), cross_site], 204),
    ] {
        let (found, answer) = ada.send_with(call, &body, as_bearer, &headers);
        assert_eq!(found, status, "{call} {headers:?}: {answer}");
    }
    assert_eq!(cluster.job(1)["state"], "pending");
    let page = block_on(async { ada.client().get(&ada.url).send().await.unwrap().headers().clone() });
    assert!(page["content-security-policy"].to_str().unwrap().contains("frame-ancestors 'none'"));

    // A late copy of the hold reaches another controller.
    assert_eq!(ada.act("control-job", control("first", "hold")).0, 204);
    assert_eq!(ada.column("queue", "jobs", "held"), json!([true, false]));
    assert_eq!(ada.act("control-job", control("second", "release")).0, 204);
    assert_eq!(cluster.https("c3", &of_ada).act("control-job", control("first", "hold")).0, 204);
    assert_eq!(ada.column("queue", "jobs", "held"), json!([false, false]));
    let all = json!({"request_id": "third", "action": "cancel", "id": 1, "whole_array": true});
    assert_eq!(ada.act("control-job", all).0, 204);
    assert_eq!(ada.act("control-job", control("fourth", "requeue")).0, 204);
    assert_eq!(ada.ids(""), json!([1]));

    assert_eq!([&ada, &operator].map(|who| who.read("caller").1["role"].clone()), ["manager", "operator"]);
    assert_eq!(ada.column("budgets", "budgets", "settable"), json!([false, true]));
    let share = |account: &str| json!({"request_id": account, "account": account, "share": "3"});
    assert_eq!(["lab", "lab/a"].map(|account| ada.act("set-share", share(account)).0), [403, 204]);
    assert_eq!(ada.column("budgets", "budgets", "share"), json!(["1", "3"]));
    let drain = json!({"request_id": "drain", "action": "drain", "nodes": "r1t01", "reason": "a loose cable"});
    assert_eq!([&ada, &operator].map(|who| who.act("control-nodes", drain.clone()).0), [403, 204]);
    assert!(cluster.reach_node("r1t01", "drained")["reason"].as_str().unwrap().contains("a loose cable"));
    let trail = cluster.rackem("audit --user ada").ok();
    assert_eq!(
        ["job.hold", "job.release", "job.cancel", "job.requeue"].map(|deed| trail.matches(deed).count()),
        [1; 4],
        "{trail}"
    );

    // Not even an operator's pass can do more with those calls than the page does.
    let dialer = Dialer::new(cluster.read("dev/ca.pem").as_bytes());
    block_on(async {
        let mut api = SchedulerClient::new(dialer.endpoint(&cluster.address("c1")).unwrap().connect_lazy());
        for action in [NodeAction::DrainNow, NodeAction::ConfirmDead, NodeAction::Reboot, NodeAction::Remove] {
            let request = ControlNodesRequest { nodes: "r1t01".into(), action: action.into(), ..Default::default() };
            assert_eq!(
                api.control_nodes(bearing(&of_operator, request)).await.unwrap_err().code(),
                Code::PermissionDenied
            );
        }
        let request = ControlJobRequest { job_id: 1, action: JobAction::RequeueHeld.into(), ..Default::default() };
        assert_eq!(api.control_job(bearing(&of_operator, request)).await.unwrap_err().code(), Code::PermissionDenied);
        let request = WatchEventsRequest { follow: true, ..Default::default() };
        let refusal = api.watch_events(bearing(&of_operator, request)).await.err().map(|status| status.code());
        assert_eq!(refusal, Some(Code::PermissionDenied));
        let request = ReadOutputRequest { job_id: 1, follow: true, ..Default::default() };
        let refusal = api.read_output(bearing(&of_operator, request)).await.err().map(|status| status.code());
        assert_eq!(refusal, Some(Code::PermissionDenied));
    });
}

fn bearing<T>(secret: &str, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {secret}").parse().unwrap());
    request
}

#[test]
#[ignore = "needs chromedriver, Chromium and certutil"]
fn the_page_shows_a_live_cluster_as_text_and_outlasts_its_controller() {
    let cluster = Cluster::start("--trays 3 --controllers 3", "grace = '1s', [budgets.nlp]");
    let mut submit = cluster.command("submit -N 2 --segment 2 --name");
    let script = format!("printf '%s\\n' \"$0\"; {}; echo later from $RANK; {}", wait_for("go"), wait_for("never"));
    Ran::of(submit.args([MARKUP, "--", "sh", "-c", &script, MARKUP])).ok();
    let job = cluster.reach(1, "running");
    cluster.submit("-N 3 --name next", "true");
    let (browser, leader) = (Browser::start(&cluster), cluster.leader());
    let page = cluster.https(&leader, "").url;
    let is_text = || assert_eq!(browser.count("main :is(img, script)"), 0);

    browser.open(&page);
    browser.sees("#sign-in", "Token");
    assert_eq!(browser.count("#loading[hidden]"), 1);
    browser.press(&format!("made-up{ENTER}"));
    browser.sees("#refusal", "the token is not valid");
    browser.press(&format!("{}{ENTER}", token_of(&cluster, "ada")));
    browser.sees(".tray.busy", MARKUP);
    browser.open(&format!("{page}/#/job/1"));
    browser.sees("#output", "Only a job's owner and operators may read its output");
    assert!(!browser.sees("main", "Placement").contains("printf"));
    assert!(browser.sees("#caller", "ada").contains("user"));
    assert_eq!(browser.count(".cancel, .requeue"), 0);
    browser.click("nav [href='#/mine']");
    browser.sees("#mine", "You have no jobs");
    browser.click("#sign-out");
    browser.sees("#sign-in", "Token");

    browser.open(&format!("{page}/#token=rackem_link_made-up"));
    browser.sees("#refusal", "the pass is not valid");
    browser.open(&format!("{page}/#token={}", link_of(&cluster, &cluster.path("dev/client.toml"))));
    browser.reach_count("[role=option].busy", 2);
    assert_eq!(browser.value("location.hash"), "#/racks");
    is_text();
    let mut drain = cluster.command("node drain r1t[01-03] --reason");
    Ran::of(drain.arg(MARKUP)).ok();
    browser.reach_count("[role=option].drained[data-sign='–'], [role=option].draining[data-sign='↓']", 3);
    browser.sees(".troubles", MARKUP);
    is_text();
    cluster.rackem("node resume r1t[01-03]").ok();
    browser.reach_count("[role=option].free", 1);

    // By keyboard alone: past the search box's four buttons and the legend's two, and down to the job's second tray.
    let tray = job["nodes"][1]["name"].as_str().unwrap();
    browser.press(&format!("/{}{}", TAB.repeat(7), DOWN.repeat(tray[3..].parse::<usize>().unwrap() - 1)));
    assert!(browser.sees(".card", tray).contains(MARKUP));
    browser.press(ENTER);
    browser.sees("h1", MARKUP);
    browser.sees("#placement", "2 nodes in 1 rack");
    browser.sees("#attempts", "running");
    browser.sees("#output pre", MARKUP);
    is_text();
    cluster.write("go", "");
    browser.sees("#output pre", "later from 0");
    browser.click("#output input");
    browser.press(&format!("1{ENTER}"));
    browser.sees("#output pre", "later from 1");
    browser.press(&format!("{TAB}<SCRIPT>"));
    browser.sees("#matches mark", "<script>");
    is_text();

    browser.open(&format!("{page}/#/node/{tray}"));
    browser.sees("#node .name", MARKUP);
    browser.sees("#recent", MARKUP);
    is_text();
    browser.click("nav [href='#/events']");
    browser.sees("#events", "node.draining");
    cluster.rackem("reservation create --nodes r1t01 --start +1d --duration 1h --reason firmware").ok();
    browser.sees("#events", "reservation.created");
    is_text();
    browser.click("nav [href='#/reservations']");
    browser.sees("#reservations", "firmware");

    browser.click("nav [href='#/budgets']");
    browser.sees("#budgets tbody", "nlp");
    browser.click("nav [href='#/controllers']");
    browser.sees("#controllers h2", "3 of 3 answer");
    browser.click("nav [href='#/queue']");
    browser.sees("#queue .name", MARKUP);
    assert!(!browser.sees("#queue tbody tr:first-child .prose", " ").is_empty());
    is_text();
    let elsewhere =
        "performance.getEntriesByType('resource').filter((one) => !one.name.startsWith('https://127.0.0.1:'))";
    assert_eq!(browser.value(elsewhere), json!([]));

    // The page came from the controller that dies.
    cluster.kill(&leader);
    cluster.submit("-N 3 --name after-the-kill", "true");
    browser.sees("#queue .name", "after-the-kill");
    browser.sees("#freshness", "Live through c");
    browser.click("[value='cancel 2']");
    browser.sees("dialog", "Cancel job 2?");
    browser.click("dialog .primary");
    cluster.reach(2, "cancelled");
    browser.reach_count("dialog", 0);
    browser.click("nav [href='#/history']");
    browser.sees("#history .name", "next");
    // It never ran, so it has no exit status.
    assert_eq!(browser.value("document.querySelector('#history td:nth-last-child(2)').textContent"), "");
    browser.click("nav [href='#/queue']");
    browser.sees("#queue .name", "after-the-kill");
    let mut others = ["c1", "c2", "c3"].into_iter().filter(|name| *name != leader);
    cluster.kill(others.next().unwrap());
    browser.sees("#alarm", "no quorum");
    cluster.kill(others.next().unwrap());
    browser.sees("#alarm", "no controller answers. What you see is from");
    browser.sees("#queue .name", "after-the-kill");

    // The page on another controller gets the session from this one, and not through its address.
    browser.value("(window.fetch = () => Promise.reject())");
    ["c1", "c2", "c3"].into_iter().for_each(|name| cluster.restart(name));
    browser.click("#alarm button");
    browser.turn_to_new_tab();
    browser.sees("#queue .name", "after-the-kill");
    assert_ne!(browser.value("location.origin"), page);
    assert_eq!(browser.value("performance.getEntriesByType('navigation')[0].name.includes('rackem_')"), false);
    browser.check_console();
}

#[test]
#[ignore = "needs chromedriver, Chromium and certutil"]
fn an_owner_releases_what_the_controller_holds_and_signs_out() {
    let cluster = Cluster::start("--trays 1", "");
    let ada = cluster.user("ada");
    cluster.rackem("reservation create --nodes r1t01 --start +1d --duration 1h --users ada --name trial").ok();
    for words in ["submit --reservation trial", "submit --begin +1d --gpus-per-node 1"] {
        Ran::of(cluster.script(words, "true").env("RACKEM_CONFIG", &ada)).ok();
    }
    cluster.rackem("reservation delete trial").ok();
    cluster.rackem("hold 2").ok();
    let browser = Browser::start(&cluster);
    browser.open(&format!("{}/#token={}&/mine", cluster.https("c1", "").url, link_of(&cluster, &ada)));
    browser.sees("#mine", "held by the controller");
    browser.sees("#mine", "1 GPU");
    // Not the job that an operator holds.
    assert_eq!(browser.count(".release"), 1);
    browser.click("[value='release 1']");
    browser.sees("#notice", "Released job 1.");

    let copy = cluster.https("c1", browser.value("sessionStorage.token").as_str().unwrap());
    assert_eq!(copy.read("queue").0, 200);
    browser.click("#sign-out");
    until("a copy of the pass is refused", || (copy.read("queue").0 == 401).then_some(()));
    browser.check_console();
}

#[test]
#[ignore = "needs chromedriver, Chromium and certutil"]
fn the_page_draws_and_follows_5000_trays_and_pages_a_long_queue() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.rackem("node drain r1t01").ok();
    cluster.submit("--name sweep --array 1-10000", "true");
    let blocks = (1..=278).map(|rack| format!("BlockName=r{rack} Nodes=r{rack}t[01-18]\n"));
    cluster.write("topology.conf", &String::from_iter(blocks));
    cluster.rackem("topology apply topology.conf").ok();
    let browser = Browser::start(&cluster);
    browser.open(&cluster.rackem("web").ok());
    browser.reach_count("[role=option].absent", 5_003);

    browser.click("nav [href='#/queue']");
    browser.sees(".pager", "1–100 of 10,000");
    browser.click(".pager button:last-child");
    browser.sees(".pager", "9,901–10,000 of 10,000");
    assert_eq!(browser.count("#queue tbody tr"), 100);
    browser.press("/4321");
    browser.sees(".pager", "1–1 of 1");
    browser.sees("#queue .id", "4321");

    // No host runs so many daemons, so the racks of a full cluster are made up.
    browser.prepend(&format!("{}\nmadeUpCluster(5000);", include_str!("fixtures/made_up_cluster.js")));
    browser.open("about:blank");
    browser.open(&cluster.rackem("web").ok());
    browser.reach_count("[role=option]", 5_000);
    let watch =
        "(window.touched = new Set(), new MutationObserver((all) => all.forEach((one) => touched.add(one.target)))
        .observe(document.querySelector('[role=listbox]'), {subtree: true, attributes: true, childList: true}))";
    browser.value(watch);
    let down = browser.count("[role=option].down");
    until("another tray is down", || (browser.count("[role=option].down") > down).then_some(()));
    assert_eq!(browser.value("[...touched].every((one) => one.matches('.down, [role=listbox]'))"), true);
    assert_eq!(browser.value("document.documentElement.scrollWidth <= innerWidth"), true);
    browser.press("/r200t");
    browser.reach_count("[role=option]:not(.faded)", 18);
    browser.click("#tray-r200t07");
    browser.sees(".card", "r200t07");
    browser.check_console();
}
