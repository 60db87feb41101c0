//! The output of `sacct`.

use rackem_workload::{Import, read_jobs};

use crate::{assert_refused, assert_said, outline, read};

const LOG: &str = "\
JobID|JobName|User|Account|State|Submit|Start|Elapsed|Timelimit|NNodes|AllocTRES
10|a|b \"c|ada|pretrain|COMPLETED|2030-01-31T23:59:00|2030-02-01T00:00:00|1-01:00:00|2-00:00:00|2|gres/gpu:b200=8,gres/gpu=8,node=2
10.batch|batch||pretrain|COMPLETED|2030-02-01T00:00:00|2030-02-01T00:00:00|1-01:00:00||1|gres/gpu=4,node=1
11_3|sweep|bo|eval|FAILED|2030-02-01T00:01:00|2030-02-01T00:01:00|05:30|UNLIMITED|1|gres/gpu:a=1,gres/gpu:b=2,gres/gpumem=80G
11_[4-9]|sweep|bo|eval|PENDING|2030-02-01T00:01:00|Unknown|00:00:00|Partition_Limit|2-4|
12|prep|bo|eval|COMPLETED|2030-02-01T00:02:00|2030-02-01T00:02:00|00:10:00|01:00:00|1|cpu=4,node=1
13+1|het|bo|eval|RUNNING|2030-02-01T00:03:00|2030-02-01T00:03:00|00:00:07|Partition_Limit|1K|gres/gpu=1K
14|gone|bo|eval|CANCELLED by 7|2030-02-01T00:04:00|None|00:00:00|01:00:00|1|
";

#[test]
fn jobs_are_read_and_the_rest_is_counted() {
    let parsed = read(LOG).unwrap();
    assert_eq!(
        outline(&parsed),
        [(10, 0, 8, 90_000, Some(172_800)), (11, 120, 3, 330, None), (12, 240, 4096, 7, None)]
    );
    let said =
        ["1 row skipped: job steps", "2 rows skipped: never ran", "no GPUs", "still running", "new id", "whole nodes"];
    assert_said(&parsed.warnings, &said);
    assert_eq!(read(&LOG.replace('\n', "|\r\n")).unwrap(), parsed);
}

#[test]
fn other_columns_say_the_same() {
    let expected = [(7, 0, 8, 90, Some(120)), (8, 50, 4, 10, None)];
    for log in [
        "JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|ReqTRES\n7|1900000000|90|2|gres/gpu=8\n8|1900000050|10|UNLIMITED|gres/gpu=4\n",
        "jobid,submit,eligible,elapsed,timelimit,alloctres\n7,2030-01-01 10:00,Unknown,0:01:30,0:02:00,\"cpu=1,gres/gpu=8\"\n\
         8,2030-01-01 09:00,2030-01-01 10:00:50,0:00:10,,gres/gpu=4\n",
        "JobID|Submit|Start|End|Timelimit|NNodes\n7|2030-01-01T10:00:00Z|2030-01-01T10:00:00Z|2030-01-01T11:01:30+01:00|02:00|2\n\
         8|2030-01-01T10:00:50Z|2030-01-01T10:01:00Z|2030-01-01T10:01:10Z|UNLIMITED|1\n",
    ] {
        assert_eq!(outline(&read(log).unwrap()), expected, "{log}");
    }
}

#[test]
fn requeues_add_up_and_repeats_do_not() {
    let header = "JobID|Submit|ElapsedRaw|TimelimitRaw|NNodes|SegmentSize\n";
    let log = format!("{header}7|1900000000|50|1|4|2\n7|1900000100|20|1|4|2\n{header}7|1900000100|40|1|4|2\n");
    let parsed = read(&log).unwrap();
    assert_eq!(outline(&parsed), [(7, 0, 16, 90, None)]);
    assert_eq!((parsed.rows[0].segment, parsed.rows[0].min_runtime_s), (Some(2), Some(60)));
    assert_said(&parsed.warnings, &["no AllocTRES", "listed twice", "joined", "no time limit"]);
}

#[test]
fn a_flat_account_means_the_one_team_that_ends_in_it() {
    let import =
        Import { teams: ["nlp/Pretrain", "nlp/eval", "vision/eval"].map(String::from).into(), ..Import::default() };
    let parsed = read_jobs("log", LOG.as_bytes(), &import).unwrap();
    let accounts: Vec<_> = parsed.rows.iter().map(|job| job.account.as_deref().unwrap()).collect();
    assert_eq!(accounts, ["nlp/Pretrain", "eval", "eval"]);
    assert!(parsed.warnings.iter().any(|warning| warning.contains("2 rows left with an account name")));
}

#[test]
fn what_is_in_doubt_is_refused() {
    let header = "JobID|JobName|User|Comment|Submit|Elapsed|NNodes\n";
    let rows = "1|a|b|c|d|1900000000|01:00|1\n2|a|b|c|01/02/30 10:00|01:00|1\n3|a|b|c|1900000000|90|1\n4|a|b\n";
    let said = [
        "line 2, column 8: the row has 8 cells",
        "line 3, column 5 (Submit)",
        "line 4, column 6 (Elapsed)",
        "line 5, column 4",
    ];
    assert_refused(&format!("{header}{rows}"), &said);
    assert_refused("JobID|Elapsed|NNodes\n1|01:00|1\n", &["the header has no Submit"]);
    assert_refused("JobID        JobName\n------------ -------\n1 a\n", &["--parsable2"]);
    assert_refused("JobID|Submit|Elapsed|AllocTRES\n1|1900000000|01:00|cpu=1\n", &["no job to replay", "no GPUs"]);
}
