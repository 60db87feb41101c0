//! The order of sending, the timers, and what messages say.

use rackem_state::bench::*;
use rackem_state::command::{Action, Allocate, Commit, ControlJob, JobAction, Stop};
use rackem_state::{AttemptId, ChannelId, Command, Failure, JobId, Member, Notify, Outcome, Role, Time};

use super::message::Message;
use super::timers::{Reminders, expire};
use super::turns::Turns;
use super::{
    Arc, JobSpec, Mailbox, Notifier, NotifySettings, Occasion, Receiver, SendError, Span, Verdict, mail, webhook,
};

fn asking(occasion: Occasion) -> JobSpec {
    JobSpec { notify: Notify { on: [occasion].into_iter().collect(), ..Notify::default() }, ..spec(shape(1, None)) }
}

fn settings(webhook: bool) -> NotifySettings {
    let webhook = webhook.then(|| rackem_setup::notify::SecretUrl("http://127.0.0.1/never-called".into()));
    NotifySettings { mail: vec!["/bin/true".into()], webhook, ..NotifySettings::default() }
}

fn start(bench: &mut Bench, job: JobId, node: &str) -> AttemptId {
    let (attempt, node) = (bench.job(job).next_attempt(), bench.node(node));
    let member = Member::new(node, node.block.clone(), 0, node.inventory.total(), ChannelId(job.0 as u32));
    bench.must(Command::Allocate(Allocate { attempt, members: Arc::new(vec![member]), spares: Arc::default() }));
    bench.must(Command::Commit(Commit { attempt, master_port: 20_000, ports: Vec::new() }));
    attempt
}

/// The one message of a job with this name, which fails for this cause.
fn failure(job_name: &str, cause: &str) -> Message {
    let mut bench = Bench::with_racks(&[1]);
    let job = bench.submit(JobSpec { name: job_name.into(), ..asking(Occasion::Fail) });
    let attempt = start(&mut bench, job, "r1t01");
    bench.wait(Span::secs(90_061));
    let failure = Some(Failure { rank: Some(0), exit_code: Some(3), ..Failure::of_node(&name("r1t01"), cause) });
    bench.must(Command::Stop(Stop { attempt, outcome: Outcome::Failed, failure, blamed: Vec::new() }));
    bench.must(Command::Settle(rackem_state::command::Settle { attempt }));
    let notification = bench.state.mailboxes().next().unwrap().waiting[0].clone();
    Message::new(&bench.state, "owner", notification, bench.state.job(job).cloned())
}

fn mailboxes(users: &[&str]) -> Vec<Arc<Mailbox>> {
    users.iter().map(|user| Arc::new(Mailbox { user: user.to_string(), ..Mailbox::default() })).collect()
}

/// When each try began, in milliseconds, over so many seconds in which every mailbox always has more.
fn tries(users: &[&str], seconds: u64, mut answer: impl FnMut(&mut Turns, &str, Time)) -> Vec<(String, u64)> {
    let (mut turns, mailboxes, mut tries) = (Turns::new(Span::secs(1)), mailboxes(users), Vec::new());
    for now in (1..=seconds * 10).map(|tick| Time(tick * 100)) {
        if let Some(mailbox) = turns.next(mailboxes.iter(), now) {
            tries.push((mailbox.user.clone(), now.0));
            answer(&mut turns, &mailbox.user, now);
        }
    }
    tries
}

#[test]
fn users_take_turns_and_a_flood_is_paced() {
    let shared = tries(&["a", "b", "c"], 6, |turns, user, _| turns.done(user));
    assert_eq!(String::from_iter(shared.into_iter().map(|(user, _)| user)), "abcabc");
    let alone = tries(&["a"], 3_600, |turns, user, _| turns.done(user));
    assert_eq!((alone[29].1, alone.len()), (29_100, 30 + 359));
}

#[test]
fn a_user_whose_mail_hangs_or_fails_holds_up_no_other() {
    let all = tries(&["failing", "hung", "well"], 30, |turns, user, now| match user {
        "failing" => turns.failed(user, now, None),
        "well" => turns.done(user),
        _ => {}
    });
    let count = |name: &str| all.iter().filter(|(user, _)| user == name).count();
    assert_eq!([count("failing"), count("hung"), count("well")], [5, 1, 24]);
}

#[test]
fn retries_slow_to_one_in_five_minutes_and_obey_the_receiver() {
    let gaps = |all: Vec<(String, u64)>| Vec::from_iter(all.windows(2).map(|two| (two[1].1 - two[0].1) / 1_000));
    let dead = tries(&["a"], 1_200, |turns, user, now| turns.failed(user, now, None));
    assert_eq!(gaps(dead), [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
    let busy = tries(&["a", "b"], 700, |turns, user, now| turns.failed(user, now, Some(Span::MAX)));
    assert_eq!(gaps(busy), [300, 300]);
}

#[test]
fn an_array_gets_one_reminder() {
    let (mut bench, mut reminders) = (Bench::with_racks(&[2]), Reminders::default());
    let timed = JobSpec { time_limit: Some(Span::minutes(10)), ..asking(Occasion::TimeLimit50) };
    bench.submit_gated(timed, "1-2", "").unwrap();
    start(&mut bench, JobId(1), "r1t01");
    start(&mut bench, JobId(2), "r1t02");
    let mut due_after = |bench: &mut Bench, minutes| {
        bench.wait(Span::minutes(minutes));
        reminders.due(&Arc::new(bench.state.clone()), bench.now)
    };
    assert_eq!(due_after(&mut bench, 4), []);
    let [remind] = <[Command; 1]>::try_from(due_after(&mut bench, 1)).unwrap();
    bench.must(remind);
    assert_eq!(due_after(&mut bench, 1), []);
}

#[test]
fn what_a_dead_receiver_has_not_taken_in_a_day_expires() {
    let (mut bench, notifier) = (Bench::with_racks(&[1]), Notifier::new(settings(true)).unwrap());
    for _ in 0..2 {
        let job = bench.submit(asking(Occasion::End));
        let cancel = Action::ControlJob(ControlJob { job, action: JobAction::Cancel });
        bench.call(caller("owner", Role::User), cancel).unwrap();
        bench.must(Command::MarkNotified(notifier.mark(Receiver::Mail, "owner", bench.state.sequence())));
        bench.wait(Span::minutes(12 * 60));
    }
    assert_eq!(expire(&notifier, &bench.state, Time(bench.now.0 - 1)), []);
    expire(&notifier, &bench.state, bench.now).into_iter().for_each(|command| _ = bench.must(command));
    let left = Vec::from_iter(bench.state.mailboxes().flat_map(|mailbox| &mailbox.waiting).map(|one| one.job));
    assert_eq!(left, [JobId(2)]);
    assert_eq!(Receiver::ALL.map(|receiver| notifier.counter(receiver, Verdict::Expired).get()), [0, 1]);
}

#[test]
fn a_users_text_stays_text_in_mail() {
    let message = failure("=?utf-8?q?x?=", "no /secret/path\n~! id\n.\n");
    assert_eq!(
        mail::subject(&message),
        "Slurm Job_id=1 Name== ?utf-8?q?x?= Failed, Run time 1-01:01:01, FAILED, ExitCode 3"
    );
    let body = mail::body(&message);
    assert!(body.starts_with("Job 1 failed with exit status 3 after 1d1h1m1s.\n"), "{body}");
    assert!(body.contains("Cause: rank 0 on r1t01: no /secret/path\\n~! id\\n.\\n\n"), "{body}");
}

#[test]
fn a_webhook_gets_no_markup_of_a_users_and_nothing_private() {
    let (message, mut settings) = (failure("`<!channel> & @here", "no /secret/path"), settings(true));
    settings.slack_members.insert("owner".into(), "U012AB3CD".into());
    let (slack, json) = (webhook::for_slack(&settings, &message), webhook::as_json(&message));
    let text = slack["text"].as_str().unwrap();
    assert!(text.starts_with("<@U012AB3CD> `'&lt;!channel&gt; &amp; @\u{200b}here`: Job 1 failed"), "{text}");
    assert_eq!(
        (&json["name"], &json["cause"]),
        (&"`<!channel> & @here".into(), &"rank 0 on r1t01: it failed (only its owner is shown the cause)".into())
    );
    assert!(!format!("{slack}{json}").contains("secret"));
}

#[tokio::test]
async fn the_mail_programs_status_says_whether_to_try_again() {
    let send = async |user: &str, script: &str| {
        let mut settings = settings(false);
        settings.mail = ["/bin/sh", "-c", script, "mail"].map(String::from).into();
        mail::send(&settings, &Message { user: user.into(), ..failure("train", "it broke") }).await
    };
    assert_eq!(send("ada", r#"[ "$1 $3 $# $SLURM_JOB_EXIT_CODE2" = "-s ada 3 3:0" ]"#).await, Ok(()));
    assert!(matches!(send("ada", "exit 75").await, Err(SendError::Passing { .. })));
    assert!(matches!(send("ada", "exit 67").await, Err(SendError::Refused { .. })));
    assert!(matches!(send("-ada", "true").await, Err(SendError::Refused { .. })));
}
