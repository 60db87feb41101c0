//! Notifications, as a made-up mail program and a made-up webhook get them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

use rackem_client::Submission;
use rackem_client::api::NotifyOn;
use serde_json::{Value, json};

use crate::harness::*;
use crate::site::Site;
use crate::slurm::{self, sh};

const SECRET: &str = "T000/B000/hidden-part";
/// Appends one line for each mail to the file `$0`.
const MAIL: &str = r#"echo "$# $1|$2|$3|$SLURM_JOB_MAIL_TYPE $SLURM_JOB_STATE $SLURM_JOB_ID|$(head -n 1)" >> "$0""#;

/// A request that waits for its answer.
struct Post {
    head: String,
    body: Value,
    stream: TcpStream,
}

impl Post {
    fn read(stream: TcpStream) -> Option<Post> {
        let (mut reader, mut head) = (BufReader::new(&stream), String::new());
        while reader.read_line(&mut head).ok()? > "\r\n".len() {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "))?.parse().ok()?;
        let mut body = vec![0; length];
        reader.read_exact(&mut body).ok()?;
        Some(Post { head, body: serde_json::from_slice(&body).ok()?, stream })
    }

    fn answer(mut self, status: &str) -> Value {
        write!(self.stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
        self.body
    }
}

/// Its URL, and a function that waits for the next request.
fn webhook() -> (String, impl Fn() -> Post) {
    let (listener, (sender, posts)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}/{SECRET}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener.incoming().flatten().filter_map(Post::read).try_for_each(|post| sender.send(post))
    });
    (url, move || posts.recv_timeout(Duration::from_secs(120)).unwrap())
}

/// Gives the controller a `[notify]` with the made-up mail program and these other keys.
fn configure(cluster: &Cluster, controller: &str, keys: &str) {
    let file = format!("dev/controllers/{controller}/controller.toml");
    let mail = json!(["/bin/sh", "-c", MAIL, cluster.path("mails")]);
    cluster.write(&file, &format!("{}\n[notify]\nmail = {mail}\n{keys}\n", cluster.read(&file)));
    cluster.kill(controller);
    cluster.restart(controller);
}

fn metric(cluster: &Cluster, controller: &str, series: &str) -> Option<f64> {
    let (_, text) = cluster.https(controller, &cluster.config().token).call("GET /metrics", "");
    text.lines().find_map(|line| line.replace('"', "").strip_prefix(series)?.trim().parse().ok())
}

#[test]
fn slurms_flags_send_mail_as_slurm_does() {
    let cluster = slurm::start("--trays 2");
    let unheard = sh(&cluster, "sbatch --test-only --mail-type=END --wrap true");
    unheard.fails(0, "no notification will be sent, since the operator has set up no [notify]");
    Ran::of(&mut cluster.script("submit --notify end --mail-user=-oQ", "true")).fails(1, "--mail-user: ");
    configure(&cluster, "c1", "mail_domain = 'lab.example'\nallowed_domains = ['lists.example']");

    sh(&cluster, "sbatch -W -J 'a $(b)' --mail-type=ALL --mail-user=nlp@lists.example --wrap 'exit 3'").fails(3, "");
    let mails = cluster.lines("mails", 2);
    let [begun, failed] = Vec::from_iter(mails.lines())[..] else { panic!("{mails}") };
    assert!(begun.starts_with("3 -s|Slurm Job_id=1 Name=a $(b) Began, Queued time 00:"), "{begun}");
    assert!(failed.starts_with("3 -s|Slurm Job_id=1 Name=a $(b) Failed, Run time 00:"), "{failed}");
    let rest = ", FAILED, ExitCode 3|nlp@lists.example|Failed FAILED 1|Job 1 failed with exit status 3";
    assert!(failed.contains(rest), "{failed}");
    let shown = sh(&cluster, "scontrol show job 1").ok();
    assert!(shown.contains("MailUser=nlp@lists.example MailType=BEGIN,END,FAIL,REQUEUE,INVALID_DEPEND"), "{shown}");
    let for_another = Ran::of(cluster.command("job 1 --json").env("RACKEM_CONFIG", cluster.user("bo"))).ok();
    assert!(for_another.contains("invalid_depend") && !for_another.contains("lists.example"), "{for_another}");

    let array = "sbatch -a 0-3 -J sweep --mail-type=END --mail-user=x@other.example --wrap 'exit $SLURM_ARRAY_TASK_ID'";
    sh(&cluster, array).fails(0, "--mail-user is ignored: the operator does not allow x@other.example");
    let own = format!("{}@lab.example", cluster.job(1)["user"].as_str().unwrap());
    let summary = format!(
        "3 -s|Slurm Array Summary Job_id=2_* (2) Name=sweep Ended, Mixed, ExitCode [0-3]|{own}|Ended FAILED 2|\
         Array 2 ended: 1 task completed, 3 tasks failed."
    );
    assert_eq!(cluster.lines("mails", 3).lines().nth(2), Some(summary.as_str()));

    cluster.submit("--time 10s --notify time_limit_50", &wait_for("never"));
    let reminder = cluster.lines("mails", 4).lines().nth(3).unwrap().to_owned();
    assert!(reminder.contains("|Reached 50% of time limit RUNNING 6|"), "{reminder}");
}

#[test]
fn a_hung_webhook_delays_nothing_and_a_new_leader_sends_its_message() {
    let (cluster, (url, next_post)) = (Cluster::start("--trays 1 --controllers 3", ""), webhook());
    ["c1", "c2", "c3"].into_iter().for_each(|name| configure(&cluster, name, &format!("webhook = '{url}'")));
    let job = Submission::new(["sh", "-c", "exit 3"]).notify([NotifyOn::Fail]);
    block_on(async { cluster.client().submit(job).await }).unwrap();
    let unanswered = next_post();
    assert!(unanswered.head.starts_with(&format!("POST /{SECRET} ")), "{}", unanswered.head);

    cluster.submit("--notify end", "true");
    until("the mail of both has gone", || cluster.read("mails").contains("Job 2 completed").then_some(()));
    cluster.kill(&cluster.leader());
    let again = next_post().answer("503 Service Unavailable");
    assert_eq!(again, unanswered.body);
    assert!(unanswered.head.contains(&format!("idempotency-key: {}", again["id"].as_str().unwrap())));
    assert_eq!(
        json!([again["job"], again["occasion"], again["state"], again["exit_code"]]),
        json!([1, "fail", "failed", 3])
    );
    assert_eq!(next_post().answer("200 OK"), again);
    let second = next_post().answer("200 OK");
    assert!(second["job"] == 2 && second["id"] != again["id"], "{second}");

    let leader = cluster.leader();
    until("nothing waits", || {
        metric(&cluster, &leader, "rackem_notifications_waiting{receiver=webhook}").filter(|count| *count == 0.0)
    });
    assert_eq!(metric(&cluster, &leader, "rackem_notifications_total{receiver=webhook,result=failed}"), Some(1.0));
    assert_eq!(cluster.read("mails").matches("Job 1 failed").count(), 1);
    let log = cluster.read(&format!("dev/logs/{leader}.log"));
    assert!(log.contains("the webhook answered 503") && !log.contains(SECRET), "{log}");
}

#[test]
fn at_level_2_slurms_flags_only_warn() {
    let mut site = Site::install(1, "", "--feature-level 2");
    site.up_with("c3", "--max-feature-level 2", |_| {});
    ["c1", "c2"].into_iter().for_each(|name| site.up(name));
    site.start_trays();
    site.rackem("slurm install bin").ok();
    let ran = sh(&site, "sbatch -H --mail-type=END,NONSENSE --mail-user=ada@example.org --wrap true");
    ran.fails(0, "--mail-type is ignored until the cluster reaches feature level 3");
    ran.fails(0, "--mail-user is ignored until the cluster reaches feature level 3");
    assert_eq!(site.job(1)["notify"], json!([]));
    Ran::of(&mut site.script("submit --notify end", "true")).fails(1, "--notify needs feature level 3");
}

#[test]
fn the_manuals_settings_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let listen = "[listen]\napi = '127.0.0.1:1'\npeer = '127.0.0.1:2'\nhttp = '127.0.0.1:3'\n";
    let notify =
        blocks("docs/operator/job-services.md", "toml").into_iter().find(|block| block.starts_with("[notify]"));
    let text = listen.to_owned() + &notify.unwrap();
    std::fs::write(folder.path().join("controller.toml"), text).unwrap();
    let settings = rackem_setup::settings::Settings::load(folder.path()).unwrap();
    assert_eq!(settings.notify.recipients("ada", ""), "ada@example.org");
    settings.save(folder.path()).unwrap();
    assert_eq!(rackem_setup::settings::Settings::load(folder.path()).unwrap(), settings);
}
