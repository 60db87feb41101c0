//! Which account a submission gets, and what it is told.

use rackem_scheduler::settle_account;
use rackem_state::bench::{Bench, caller, found, shape, spec};
use rackem_state::command::Found;
use rackem_state::{Config, JobSpec, Role, Span, Warning};

const TREE: &str = r#"
    [budgets.nlp]
    members = ["u1", "u2"]
    [budgets."nlp/eval"]
    [budgets."nlp/pretrain"]
    members = "u2"
    [budgets.vision]
    [budgets.retired]
    share = 0
    members = "u4"
    [budgets."retired/old"]"#;

const HOUR: Span = Span::minutes(60);

/// The job has a time limit of an hour until `edit` says otherwise.
fn settle(config: &str, user: &str, edit: impl FnOnce(&mut JobSpec)) -> Result<(JobSpec, String), String> {
    let mut job = JobSpec { time_limit: Some(HOUR), ..spec(shape(1, None)) };
    edit(&mut job);
    let role = if user == "operator" { Role::Operator } else { Role::User };
    let bench = Bench::founded(Found { config: Config::parse(config.as_bytes()).unwrap(), ..found() });
    let warnings = settle_account(&bench.state, &caller(user, role), &mut job)?;
    Ok((job, warnings.join(" | ")))
}

#[test]
fn an_account_must_be_a_team_that_is_open_to_the_caller() {
    let charge =
        |user, account: &str| settle(TREE, user, |job| job.account = Some(account.into())).map(|(_, said)| said);
    assert_eq!(charge("u1", "nlp/eval"), Ok(String::new()));
    assert_eq!(charge("operator", "nlp/pretrain"), Ok(String::new()));
    assert_eq!(charge("u4", "retired/old").unwrap(), "retired has a share of 0, so the job ranks last");
    assert_eq!(charge("u1", "npl").unwrap_err(), "there is no budget npl; u1 may charge nlp/eval, vision");
    assert!(charge("u2", "nlp").unwrap_err().ends_with("charges a team; u2 may charge nlp/eval, nlp/pretrain"));
    assert!(charge("u1", "nlp/pretrain").unwrap_err().starts_with("only its members may charge nlp/pretrain (u2)"));

    let many: String = (0..500).map(|i| format!("[budgets.t{i}]\n")).collect();
    let refusal = settle(&many, "u1", |job| job.account = Some("x".into())).unwrap_err();
    assert!(refusal.ends_with("and 492 more") && refusal.len() < 200, "{refusal}");
}

#[test]
fn a_job_with_no_account_gets_the_obvious_one_or_lease_zero() {
    let chosen = |config, user| settle(config, user, |_| ()).map(|(job, _)| (job.account, job.min_runtime)).unwrap();
    assert_eq!(chosen(TREE, "u1"), (Some("nlp/eval".into()), None));
    assert_eq!(chosen("[budgets.a]\n[budgets.'a/b']", "u3"), (Some("a/b".into()), None));
    for (config, user) in [(TREE, "u2"), (TREE, "u3"), ("[budgets.a]\nmembers = 'u1'", "u3")] {
        assert_eq!(chosen(config, user), (None, Some(Span::ZERO)));
        assert!(settle(config, user, |_| ()).unwrap().1.contains("runs at lease 0"));
        assert!(settle(config, user, |job| job.min_runtime = Some(HOUR)).unwrap_err().contains("needs --account"));
    }
    assert_eq!(chosen("", "u1"), (None, None));
}

#[test]
fn a_lease_that_is_cut_says_so() {
    let hours = |n: u64| Some(Span(HOUR.0 * n)).filter(|_| n > 0);
    for (asked, limit, expected) in [
        (2, 3, ""),
        (8, 0, ""),
        (0, 8, ""),
        (3, 2, "--min-runtime 3h is cut to the time limit of 2h"),
        (9, 10, "--min-runtime 9h is cut to the cluster's cap of 8h"),
        (0, 9, "the lease is cut from the time limit of 9h to the cluster's cap of 8h"),
        (0, 0, "with no time limit, the lease is cut to the cluster's cap of 8h"),
    ] {
        let (_, said) =
            settle(TREE, "u1", |job| (job.min_runtime, job.time_limit) = (hours(asked), hours(limit))).unwrap();
        assert_eq!(said.split(';').next(), Some(expected));
    }
    assert!(settle("", "u1", |job| job.min_runtime = Some(HOUR)).unwrap().1.contains("nothing is preempted"));
}

#[test]
fn options_that_will_not_do_what_they_seem_to_are_named() {
    let said = |config, lease: u64, limit: Option<Span>, lead: u64, requeue| {
        let warning = Some(Warning { signal: 10, lead: Span::minutes(lead), script: false });
        let min_runtime = Some(Span::minutes(lease)).filter(|_| config == TREE);
        let edit =
            |job: &mut JobSpec| *job = JobSpec { min_runtime, time_limit: limit, warning, requeue, ..job.clone() };
        settle(config, "u1", edit).unwrap().1
    };
    assert_eq!(said(TREE, 60, Some(HOUR), 30, false), "");
    assert_eq!(said(TREE, 10, None, 5, true), "");
    assert!(said(TREE, 10, Some(HOUR), 5, false).starts_with("with --no-requeue, the job fails"));
    assert!(said(TREE, 10, Some(HOUR), 6, true).ends_with("caps the lead of --signal at 5m"));
    assert!(said("", 0, Some(HOUR), 60, true).starts_with("--signal is not sent before the time limit"));
    assert!(said("", 0, None, 1, true).starts_with("--signal is never sent"));
}
