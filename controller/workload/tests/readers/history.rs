//! The output of `rackem jobs --all --json`.

use rackem_state::{Resize, Restart};

use crate::{assert_refused, assert_said, outline, read};

const LOG: &str = r#"[
{"id": 4, "user": "ada", "account": "nlp/pretrain", "submitted_at": "2030-01-01T10:00:00.000Z", "segment": 2,
 "priority": -3, "time_limit_s": 600, "min_runtime_s": 0, "nodes": [{"gpus": [0, 1, 2, 3]}, {"gpus": [0, 1, 2, 3]}],
 "attempts": [{"started_at": "2030-01-01T10:00:01.000Z", "stopped_at": "2030-01-01T10:01:01Z", "ended_at": "2030-01-01T10:01:31Z"},
              {"started_at": null, "ended_at": "2030-01-01T10:02:00.000Z"},
              {"started_at": "2030-01-01T10:03:00.000Z", "ended_at": "2030-01-01T10:03:10.200Z"}]},
{"id": 5, "user": "bo", "account": null, "submitted_at": "2030-01-01T10:00:30.000Z", "nodes": [{"gpus": [2]}],
 "attempts": [{"started_at": "2030-01-01T10:04:00.000Z", "ended_at": null}]},
{"id": 6, "user": "bo", "submitted_at": "2030-01-01T10:05:00.000Z", "nodes": [], "attempts": []}
]
"#;

#[test]
fn a_jobs_work_is_that_of_all_its_attempts() {
    let parsed = read(LOG).unwrap();
    assert_eq!(outline(&parsed), [(4, 0, 8, 71, Some(600)), (5, 30, 1, 60, None)]);
    let [gang, small] = &parsed.rows[..] else { panic!("{parsed:?}") };
    assert_eq!((gang.segment, gang.min_runtime_s, gang.priority), (Some(2), Some(0), -3));
    assert_eq!((small.line, small.min_runtime_s, &small.account), (7, None, &None));
    assert_said(&parsed.warnings, &["never ran (line 9)", "still running"]);
    assert_eq!(outline(&read(&LOG.replace('\n', "")).unwrap()), outline(&parsed));
}

#[test]
fn damage_is_named() {
    assert_refused(&LOG.replace("600", "\"10m\""), &["line 2, job 4 (time_limit_s): \"10m\" is not"]);
    assert_refused(&LOG.replace("\"id\": 5,", ""), &["line 7, entry 2 (id): it is missing"]);
    assert_refused(&LOG.replace("-3,", "-3"), &["line 3: entry 1 is not JSON"]);
    assert_refused(LOG.trim_end_matches(['\n', ']']), &["cut short"]);
}

#[test]
fn a_job_that_resizes_keeps_its_range_and_the_work_of_its_extras() {
    // 100 s on 6 nodes, then 50 s on 2 and 50 s on 8, is 550 s on 2.
    let log = r#"[{"id": 1, "submitted_at": "2030-01-01T10:00:00Z", "segment": 2, "min_nodes": 2, "max_nodes": 8,
     "resize": "live", "restart": "segment",
     "nodes": [{"gpus": [0, 1, 2, 3]}, {"gpus": [0, 1, 2, 3]}, {"gpus": [0, 1, 2, 3], "extra": true}],
     "sizes": [{"at": "2030-01-01T09:59:59Z", "nodes": 6}, {"at": "2030-01-01T10:01:59Z", "nodes": 2},
               {"at": "2030-01-01T10:02:50Z", "nodes": 8}, {"at": "2030-01-01T10:03:45Z", "nodes": 4}],
     "attempts": [{"started_at": "2030-01-01T10:00:00Z", "ended_at": "2030-01-01T10:01:40Z"},
                  {"started_at": "2030-01-01T10:02:00Z", "ended_at": "2030-01-01T10:03:40Z"}]}]"#;
    let job = read(log).unwrap().rows.remove(0);
    assert_eq!((job.gpus, job.max_nodes, job.runtime_s), (8, Some(8), 550));
    assert_eq!((job.resize, job.restart), (Some(Resize::Live), Some(Restart::Segment)));
    assert_refused(&log.replace("live", "often"), &["job 1 (resize): \"often\" is not live or restart"]);
}
