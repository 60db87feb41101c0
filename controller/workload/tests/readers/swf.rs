//! The Standard Workload Format.

use rackem_workload::{Import, read_jobs};

use crate::{assert_refused, assert_said, outline, read};

const LOG: &str = "\
; Version: 2.2
; MaxProcs: 640
;
  1  100  5  60.4  30 -1 -1  30  3600 -1  1  7  2 -1 -1 -1 -1 -1
  2  130 -1    -1  -1 -1 -1   8   600 -1  5  7  2 -1 -1 -1 -1 -1
  3  160  0     9  -1 -1 -1   5    -1 -1  0 -1 -1 -1 -1 -1 -1 -1
  4  200  0    50   2 -1 -1   2    -1 -1  1  1  1 -1 -1 -1 -1 -1
  4  200  0    20   2 -1 -1   2    -1 -1  2  1  1 -1 -1 -1 -1 -1
  5  300  0    20   1 -1 -1   1    -1 -1  2  1  1 -1 -1 -1 -1 -1
  5   -1  9    25   1 -1 -1   1    -1 -1  3  1  1 -1 -1 -1 -1 -1
";

#[test]
fn jobs_and_their_parts_are_read() {
    let parsed = read(LOG).unwrap();
    let expected = [(1, 0, 30, 60, Some(3600)), (3, 60, 5, 9, None), (4, 100, 2, 50, None), (5, 200, 1, 45, None)];
    assert_eq!(outline(&parsed), expected);
    let names: Vec<_> = parsed.rows.iter().map(|job| (job.account.as_deref(), job.user.as_str())).collect();
    assert_eq!(names[..2], [(Some("group2"), "user7"), (None, "unknown")]);
    assert_said(&parsed.warnings, &["1 row skipped: never ran (line 5)", "skipped: a part of a job", "joined"]);
}

#[test]
fn processors_are_scaled_to_gpus() {
    let import = Import { cluster_gpus: Some(64), ..Import::default() };
    assert!(read_jobs("log", LOG.as_bytes(), &import).unwrap().warnings[0].contains("--gpus-per-processor 0.1"));
    let import = Import { gpus_per_processor: Some(0.1), ..import };
    let scaled = read_jobs("log", LOG.as_bytes(), &import).unwrap();
    assert_eq!(scaled.rows.iter().map(|job| job.gpus).collect::<Vec<_>>(), [3, 1, 1, 1]);
    assert!(read_jobs("log", b"[]", &import).unwrap_err().0.contains("counts GPUs itself"));
}

#[test]
fn bad_fields_are_named() {
    let log = LOG.replace("60.4", "1:00").replace("160", "-7") + "6 400 0 20\n";
    assert_refused(&log, &["line 4, column 4 (run time)", "line 6, column 2 (submit time)", "line 11, column 5"]);
}
