//! `submit --file` and `run --file`.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_file_describes_a_job_and_flags_override_it() {
    let cluster = Cluster::start("--trays 4", "");
    cluster.write("job.toml", &blocks("docs/researcher/jobs.md", "toml").concat());
    let submit = |words: &str| cluster.job(cluster.rackem(words).ok().trim().parse().unwrap());
    let job = submit("submit --file job.toml");
    assert_eq!((&job["name"], &job["segment"], &job["held"]), (&json!("pretrain"), &json!(2), &json!(true)));
    assert_eq!(job["command"], json!(["torchrun", "train.py", "--lr", "1e-4"]));
    let job = submit("submit --segment 4 --file job.toml -- true");
    assert_eq!((&job["name"], &job["segment"], &job["command"]), (&json!("pretrain"), &json!(4), &json!(["true"])));

    assert_eq!(submit("submit --hold=false -b +1d --file job.toml")["held"], false);
    cluster.rackem("submit job.toml").fails(2, "write --file job.toml");
    cluster.write("home.toml", "command = ['pwd']\nchdir = '~/dev'");
    let at_home = Ran::of(cluster.command("run --file home.toml").env("HOME", cluster.path("")));
    assert_eq!(at_home.ok().trim(), cluster.path("dev").to_str().unwrap());

    cluster.write("env.toml", "command = ['sh', '-c', 'echo $A $B']\nenv = { A = 1, B = 'file' }");
    assert_eq!(cluster.rackem("run --file env.toml --env B=flag").ok(), "1 flag\n");

    cluster.write("bad.toml", "nodes = 2\n\ntime = 'soon'");
    cluster.rackem("submit --file bad.toml -- true").fails(2, "bad.toml: line 3 (time)");
    cluster.write("bare.toml", "nodes = 2");
    cluster.rackem("submit --file bare.toml").fails(2, "bare.toml has no `command`");
    cluster.rackem("submit --file absent.toml").fails(2, "absent.toml");
}
