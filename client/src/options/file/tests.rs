use std::time::Duration;

use super::*;
use crate::api::{RequeueOn, Resize, Restart};

fn read(text: &str) -> Result<JobFile, String> {
    JobFile::parse(text.as_bytes()).map_err(|error| error.0)
}

#[test]
fn a_file_gives_what_the_methods_give_and_flags_override_it() {
    let text = "\u{feff}command = ['train', '--lr', '1e-4']\r\nNodes = 4\r\ntime = '8h'\r\nchdir = '/work'\r\n\
            requeue-on = ['stall', 'failure']\r\nexclude = ['a1', 'b[1-2]']\r\nhold = true\r\ncontainer_mounts = []\r\n\
            [env]\r\nMixed_Case = 1\r\nB = 'file'\r\n";
    let mut file = read(text).unwrap();
    file.override_with(Given::from([("requeue-on", vec!["timeout".into()]), ("env", vec!["B=flag".into()])]));
    let expected = Submission::new(["train", "--lr", "1e-4"]).nodes(4).tasks_per_node(1).held(true);
    let expected = expected.time_limit(Duration::from_secs(8 * 3_600)).requeue_on([RequeueOn::Timeout]);
    let expected = expected.exclude("a1,b[1-2]").env("Mixed_Case", "1").env("B", "file").env("B", "flag");
    assert_eq!(Submission::from_file(file).unwrap(), expected.working_dir("/work").unwrap());
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, expected) in [
        ("nodes = 2\nsegmnet = 2", "line 2 (segmnet): a job has no such option"),
        ("\nnodes = 0", "line 2 (nodes): \"0\" is not a whole number from 1"),
        ("nodes = [1, 2]", "line 1 (nodes): this takes one value; write a range as nodes = \"2-4\""),
        ("nodes=2-4", "line 1 (nodes): put a range in quotes, as in nodes = \"2-4\""),
        ("[roles.a]\nnodes = 16-128 # most", "line 2 (nodes): put a range in quotes, as in nodes = \"16-128\""),
        ("hold = 'yes'", "line 1 (hold): \"yes\" is not true or false"),
        ("command = 'python train.py'", "line 1 (command): write a list"),
        ("command = ['sleep', 5]", "line 1 (command): put every word"),
        ("env = { PY = 3.10 }", "line 1 (env): PY: put a number that has a point"),
        ("[env]\nA = 1\nnodes = 2", "line 3 (nodes): nodes is an option, so move it above"),
        ("chdir = '~ada/x'", "line 1 (chdir): only your own home"),
        ("env = ['A']", "line 1 (env): write NAME=VALUE"),
        ("time = '8h'\nTIME = '1h'", "line 2 (TIME): this key is given twice"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn roles_come_in_the_files_order_with_only_what_they_say() {
    let text = "same_block = [['Zeta', 'alpha-1']]\nchdir = '/work'\nresize = 'live'\nrequeue_on_exit = [3, '10-12']\n\
        [roles.zeta]\ncommand = ['z']\nNodes = '2-6'\nsegment = 2\nrestart = 'segment'\nsidecar = true\n\
        [roles.Alpha_1]\ncommand = ['a']\ngpus-per-node = 0\nno_mpi = true\n\
        [roles.zeta.env]\nMixed_Case = 1\n[env]\nA = 'all'";
    let mut file = read(text).unwrap();
    file.override_with(Given::from([("segment", vec!["1".into()])]));
    let zeta = RoleSpec::new("zeta", ["z"]).node_range(2..=6).segment(2).restart(Restart::Segment).sidecar(true);
    let alpha = RoleSpec::new("Alpha_1", ["a"]).gpus_per_node(0).option("no-mpi", "true").unwrap();
    let expected = Submission::of_roles([zeta.env("Mixed_Case", "1"), alpha]).same_block(["zeta", "Alpha_1"]);
    let expected =
        expected.resize(Resize::Live).requeue_on_exit("3,10-12").segment(1).tasks_per_node(1).env("A", "all");
    let found = Submission::from_file(file).unwrap();
    assert_eq!(found, expected.working_dir("/work").unwrap());
    let own = found.spec.roles[0].spec.as_ref().unwrap();
    assert_eq!((own.working_dir.as_str(), own.tasks_per_node), ("", None));
}

#[test]
fn same_block_may_be_one_list() {
    let groups =
        |lists: &str| read(&format!("same_block = {lists}\n[roles.a]\n[roles.b]\n[roles.c]")).unwrap().same_block;
    assert_eq!(groups("['a', 'b']"), [["a", "b"]]);
    assert_eq!(groups("[['a', 'b'], ['c']]"), [&["a", "b"][..], &["c"]]);
    assert!(groups("[]").is_empty());
}

#[test]
fn a_role_can_turn_off_what_the_top_level_turns_on() {
    let text = "command = ['x']\nspares = 1\nno_mpi = true\n[roles.a]\nspares = 0\nno_mpi = false\n[roles.b]";
    let job = Submission::from_file(read(text).unwrap()).unwrap();
    let own =
        |role: &crate::api::JobRole| (role.spec.as_ref().unwrap().spares, role.environment.as_ref().unwrap().no_mpi);
    assert_eq!((job.spec.spares, job.environment.no_mpi), (0, false));
    assert_eq!(Vec::from_iter(job.spec.roles.iter().map(own)), [(0, false), (1, true)]);
}

#[test]
fn a_mistake_in_the_roles_is_named_with_its_line() {
    let many = String::from_iter((0..129).map(|n| format!("[roles.r{n}]\n")));
    for (text, expected) in [
        ("[roles.a]\nnodes = 2\ntime = '8h'", "line 3 (time): time is for the whole job, and here it is in the role a"),
        ("[roles.a]\nsame_block = ['a']", "line 2 (same_block): same_block is for the whole job"),
        ("[roles.a.env]\nA = 1\nsidecar = true", "line 3 (sidecar): sidecar is an option, so move it above"),
        ("[roles]\nnodes = 2", "line 2 (nodes): a role is a table"),
        (
            "same_block = [\n['a'],\n['a', 'c']]\n[roles.a]",
            "line 3 (['a', 'c']]): there is no role \"c\"; the file has a",
        ),
        ("same_block = ['a']", "line 1 (same_block): there is no role \"a\"; the file has none"),
        ("same_block = ['a', 'A']\n[roles.a]", "line 1 (same_block): this list names a twice"),
        ("same_block = ['a', ['a']]\n[roles.a]", "line 1 (same_block): write lists of roles' names"),
        ("same_block = 'a'\n[roles.a]", "line 1 (same_block): write lists of roles' names"),
        ("\n[roles.'a b']", "line 2 ([roles.'a b']): a role's name has 1 to 64"),
        (&format!("[roles.{}]", "x".repeat(65)), "a role's name has 1 to 64"),
        ("[roles.a-b]\n[roles.A_B]", "line 2 ([roles.A_B]): there is a role a-b already"),
        ("[roles.a]\n[roles.a]", "line 2 ([roles.a]): duplicate key"),
        ("[roles.a]\nnodes = 1\nNODES = 2", "line 3 (NODES): this key is given twice"),
        ("[roles.a]\n[roles.a.roles.b]", "line 2 ([roles.a.roles.b]): a role cannot hold roles"),
        ("[roles.a]\n[roles.a.b]", "line 2 ([roles.a.b]): a role cannot hold roles"),
        ("[[roles]]\nname = 'a'", "line 1 ([[roles]]): write each role as"),
        ("[role.a]", "line 1 ([role.a]): write each role as"),
        ("sidecar = true", "line 1 (sidecar): only a role can be"),
        ("[roles.a]\nsidecar = 'yes'", "line 2 (sidecar): \"yes\" is not true or false"),
        ("[roles.a]\nsidecar = true", "line 1 ([roles.a]): every role is a sidecar"),
        ("[roles.a]\nnodes = '6-2'", "line 2 (nodes): \"6-2\" is not a range"),
        ("[roles.a]\nndoes = 2", "line 2 (ndoes): a role has no such option"),
        ("[roles.a]\ncommand = ['x']\n\n[roles.b]", "line 4 ([roles.b]): the role b has no `command`"),
        (&many, "line 129 ([roles.r128]): a job can have at most 128 roles"),
    ] {
        let job = read(text).and_then(|file| Submission::from_file(file).map_err(|error| error.to_string()));
        let error = job.unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_flag_is_overruled_only_if_every_role_has_its_own() {
    let text = "[roles.a]\nnodes = 2\nsegment = 2\nchdir = '/a'\nexclude = 'x'\nenv = ['A=1', 'B=1']\n\
        [roles.b]\nnodelist = 'n1'\nchdir = '/b'\nexclude = 'y'\nenv = ['A=2']";
    for (name, value, expected) in [
        ("nodes", "3", Some("--nodes")),
        ("chdir", "/", Some("--chdir")),
        ("env", "A=3", Some("--env A")),
        ("env", "B=3", None),
        ("segment", "1", None),
        ("exclude", "z", None),
    ] {
        let given = Given::from([(name, vec![value.into()])]);
        assert_eq!(read(text).unwrap().overruled(&given).as_deref(), expected, "{name}");
        assert_eq!(read("nodes = 2").unwrap().overruled(&given), None);
    }
}
