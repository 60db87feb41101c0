//! `import slurm` as an operator meets it: Slurm's files in, a configuration out. It needs no cluster.

use serde_json::json;

use crate::harness::*;

const CONF: &str = r#"ClusterName=Lab
KillWait = 45
AccountingStoragePass=hunter2
PartitionName=DEFAULT MaxTime=1-0 State=UP
PartitionName=batch Nodes=fast,old1 Default=YES DefaultTime=30 \ # goes on
    AllowAccounts=NLP,gone MaxNodes=4 PriorityTier=2
partitionname=debug nodes=ALL maxtime=infinite oversubscribe=exclusive denyaccounts=eval
PartitionName=staff Nodes=old1 AllowGroups=wheel,ad/staff
PartitionName=empty Nodes= State=DOWN
Include /nowhere/slurm/%c-nodes.conf
"#;

const NODES: &str = r#"NodeName=DEFAULT Gres=gpu:4 Features="ib,nvme"
NodeName=t[01-04] CPUs=144
NodeName=old1 Gres=gpu:V100:2,mps:200 Feature=slow
NodeSet=fast Feature=ib
"#;

const DUMP: &str = "# A comment
QOS - 'normal':MaxTRESPerUser=gres/gpu=64
Cluster - 'lab':Fairshare=1:QOS='normal'
Parent - 'root'
User - 'root':DefaultAccount='root':AdminLevel='Administrator':Fairshare=1
Account - 'nlp':Description='ada's: lab':Fairshare=60:GrpTRES=gres/gpu:v100=2,gres/gpu=512
Account - 'idle':Fairshare=40
Parent - 'nlp'
User - 'ada':DefaultAccount='nlp':Coordinator='nlp':Fairshare=1
Account - 'eval':Fairshare=2147483647:MaxWall=1:00:00
Parent - 'eval'
User - 'bo':DefaultAccount='eval':GrpTRES=gres/gpu=8:MaxSubmitJobs=20
";

const IMPORT: &str = "import slurm --conf slurm.conf --gres gres.conf --accounts lab.cfg";

fn desk(save: fn(&str) -> String) -> Cluster {
    let desk = Cluster::unstarted("");
    let gres = "NodeName=t[01-04] Name=gpu Type=gb200 File=/dev/nvidia[0-3]\n";
    for (name, text) in [("slurm.conf", CONF), ("lab-nodes.conf", NODES), ("gres.conf", gres), ("lab.cfg", DUMP)] {
        desk.write(name, &save(text));
    }
    desk
}

#[test]
fn slurms_files_become_a_configuration() {
    let printed = desk(str::to_owned).rackem(IMPORT).ok();
    rackem_state::Config::parse(printed.as_bytes()).unwrap();
    let config: serde_json::Value = toml::from_str(&printed).unwrap();
    assert_eq!(config["policy"], json!({"grace": "45s"}));
    let partitions = json!({
        "batch": {"nodes": "t[01-04],old1", "max_time": "1d", "default_time": "30m", "accounts": ["nlp"], "default": true},
        "debug": {"whole_nodes": true},
        "staff": {"nodes": "old1", "max_time": "1d", "default_time": "1d", "users": ["@wheel"]},
    });
    assert_eq!(config["partitions"], partitions);
    assert_eq!(config["rules"][0]["when"], json!({"partition": "batch", "nodes": "5-"}));
    assert_eq!(config["rules"][1]["when"], json!({"partition": "debug", "account": ["nlp/eval"]}));
    let budgets = json!({
        "idle": {"share": 40, "members": ["root"]},
        "nlp": {"share": 60, "max_gpus": 512, "managers": ["ada"]},
        "nlp/eval": {"share": "parent", "members": ["bo"]},
        "nlp/nlp": {"share": 1, "members": ["ada"]},
    });
    assert_eq!(config["budgets"], budgets);
    assert_eq!(config["limits"], json!({"gpus": 64}));
    assert_eq!(config["users"], json!({"bo": {"gpus": 8, "pending_jobs": 20}}));
    let for_trays =
        "# For node.toml on t[01-04]:\n#   features = [\"ib\", \"nvme\"]\n#   gpus = 4\n#   gpu_type = \"gb200\"";
    assert!(printed.contains(for_trays), "{printed}");
}

/// The configuration as JSON, and standard error.
fn imported(conf: &str, dump: &str) -> (serde_json::Value, String) {
    let desk = desk(str::to_owned);
    desk.write("slurm.conf", conf);
    desk.write("lab.cfg", dump);
    let accounts = if dump.is_empty() { "" } else { " --accounts lab.cfg" };
    let ran = desk.rackem(&format!("import slurm --conf slurm.conf{accounts}"));
    let listed = ran.stderr.clone();
    (toml::from_str(&ran.ok()).unwrap(), listed)
}

#[test]
fn a_restriction_that_is_not_carried_over_whole_is_listed_or_closes_the_partition() {
    let closed = json!({"closed": true});
    for (settings, keys, expected) in [
        ("MaxTime=0", closed.clone(), "left out MaxTime: no job fits"),
        ("AllowGroups=\"\"", closed.clone(), "left out AllowGroups: none of its groups"),
        ("AllowAccounts=\"\"", closed.clone(), "left out AllowAccounts: none of its accounts"),
        ("ReqResv=YES", closed.clone(), "left out ReqResv: a partition cannot require"),
        ("AllowQos=owners", closed.clone(), "left out AllowQos: it bars the default QOS"),
        ("DenyQos=Normal", closed, "left out DenyQos: it bars the default QOS"),
        ("AllowQos=normal,high", json!({}), "left out AllowQos: there is no QOS"),
        ("DenyQos=low", json!({}), "left out DenyQos: there is no QOS"),
        (
            "DefaultTime=0 MaxTime=60",
            json!({"max_time": "1h", "default_time": "1h"}),
            "left out DefaultTime: a job that gives",
        ),
        ("Exclusive=NODE", json!({"whole_nodes": true}), "note on Exclusive: it becomes `whole_nodes`"),
        ("Exclusive=USER", json!({}), "left out Exclusive: rackem has no such setting"),
        ("AllowAccounts=nlp", json!({"accounts": ["nlp"]}), "note on AllowAccounts: without --accounts"),
        ("", json!({}), "note on PartitionName=p: no other partition is the default"),
    ] {
        let (config, listed) = imported(&format!("NodeName=n1\nPartitionName=p Nodes=ALL {settings}"), "");
        assert_eq!(config["partitions"]["p"], keys, "{settings}");
        assert!(listed.contains(&format!("slurm.conf:2: {expected}")), "{settings}: {listed}");
    }
}

#[test]
fn a_users_own_limit_does_not_lift_that_of_the_default_qos() {
    let dump = "QOS - 'normal':MaxTRESPerUser=gres/gpu=1
        QOS - 'std':MaxTRESPerUser=gres/gpu=64:MaxSubmitJobsPU=10
        Cluster - 'lab':QOS='std' # the only one
        Account - 'nlp':Description='lab #1':GrpTRES=gres/gpu=512 # until June
        Parent - 'nlp'
        User - 'ada':GrpTRES=gres/gpu=256:MaxSubmitJobs=5:Coordinator='nlp,gone'";
    let (config, listed) = imported("NodeName=n1", dump);
    assert_eq!(config["limits"], json!({"gpus": 64, "pending_jobs": 10}));
    assert_eq!(config["users"], json!({"ada": {"gpus": 64, "pending_jobs": 5}}));
    assert_eq!(config["budgets"]["nlp"]["max_gpus"], 512);
    for expected in ["lab.cfg:6: note on MaxSubmitJobs: it becomes", "lab.cfg:6: left out Coordinator=gone:"] {
        assert!(listed.contains(expected), "{expected} is not in {listed}");
    }
    assert!(!listed.contains("25.05"), "{listed}");
    let (_, listed) = imported("NodeName=n1", "Cluster - 'lab':QOS='normal'");
    assert!(listed.contains("lab.cfg:1: note on QOS: the dump has none"), "{listed}");
}

#[test]
fn where_slurm_required_an_association_a_job_needs_an_account() {
    let rules = |enforce: &str, dump: &str| {
        imported(&format!("AccountingStorageEnforce={enforce}\nNodeName=n1"), dump).0["rules"].clone()
    };
    let enforced = rules("Limits,qos", DUMP);
    assert_eq!(enforced[0]["action"], "reject");
    assert_eq!(enforced[0]["when"], json!({"account": ""}));
    assert!(rules("nosteps", DUMP).is_null());
    assert!(rules("limits", "").is_null());
}

#[test]
fn includes_features_and_numbers_mean_what_they_do_in_slurm() {
    let desk = desk(str::to_owned);
    std::fs::create_dir(desk.path("conf.d")).unwrap();
    desk.write("slurm.conf", "Include /nowhere/slurm/conf.d/a.conf");
    desk.write("conf.d/a.conf", "Include lab-nodes.conf\nPartitionName=p Nodes=feature{ib} MaxNodes=1k");
    desk.write("conf.d/lab-nodes.conf", "NodeName=wrong1 Features=ib");
    let config: serde_json::Value = toml::from_str(&desk.rackem(IMPORT).ok()).unwrap();
    assert_eq!(config["partitions"]["p"]["nodes"], "t[01-04]");
    assert_eq!(config["rules"][0]["when"]["nodes"], "1025-");
}

#[test]
fn what_is_left_out_is_listed_by_file_and_line() {
    let desk = desk(str::to_owned);
    let listed = desk.rackem(IMPORT).stderr;
    for expected in [
        "slurm.conf:3: left out AccountingStoragePass:",
        "slurm.conf:5: left out AllowAccounts=gone:",
        "slurm.conf:5: left out PriorityTier:",
        "slurm.conf:8: left out AllowGroups=ad/staff:",
        "slurm.conf:9: left out PartitionName=empty:",
        "lab-nodes.conf:3: left out Gres=mps:200:",
        "gres.conf:1: left out File:",
        "lab.cfg:6: left out GrpTRES=gres/gpu:v100=2:",
        "lab.cfg:6: note on Account=nlp:",
        "lab.cfg:10: left out MaxWall:",
    ] {
        assert!(listed.contains(expected), "{expected} is not in {listed}");
    }
    assert!(!listed.contains("hunter2"), "{listed}");
    let document = desk.json(IMPORT);
    for (key, words) in [("left_out", ": left out "), ("notes", ": note on ")] {
        assert_eq!(document[key].as_array().unwrap().len(), listed.matches(words).count());
    }
    assert_eq!(document["nodes"][0]["settings"], json!({"features": ["slow"], "gpus": 2, "gpu_type": "v100"}));
}

#[test]
fn gpus_are_read_as_scontrol_prints_them() {
    let desk = desk(str::to_owned);
    for gres in ["gpu:4(S:0-1)", "gpu:gb200:2(S:0,2),gpu:gb200:2(S:1)"] {
        desk.write("slurm.conf", &format!("NodeName=t[01-04] Gres={gres}"));
        let document = desk.json(IMPORT);
        assert_eq!(document["nodes"][0]["settings"], json!({"gpus": 4, "gpu_type": "gb200"}));
        assert!(!document["left_out"].to_string().contains("Gres"), "{document}");
    }
}

#[test]
fn nodes_that_no_line_defines_are_listed() {
    let desk = desk(str::to_owned);
    desk.write("slurm.conf", "NodeName=t[01-02] Gres=gpu:4\nPartitionName=p Nodes=t[01-04]");
    desk.write("gres.conf", "NodeName=t[02-03] Name=gpu\nNodeName=u1 Name=gpu Type=gb200");
    let listed = desk.rackem(IMPORT).stderr;
    for expected in [
        "slurm.conf:2: note on Nodes=t[03-04]: no NodeName line",
        "gres.conf:1: left out NodeName=t03: no NodeName line",
        "gres.conf:2: left out NodeName=u1: no NodeName line",
    ] {
        assert!(listed.contains(expected), "{expected} is not in {listed}");
    }
    assert!(!listed.contains("no GPUs"), "{listed}");
}

#[test]
fn files_saved_on_windows_read_alike() {
    let clean = desk(str::to_owned).rackem(IMPORT);
    let saved = desk(|text| format!("\u{feff}{}", text.replace('\n', "\r\n"))).rackem(IMPORT);
    assert_eq!(saved.stderr, clean.stderr);
    assert_eq!(saved.ok(), clean.ok());
}

#[test]
fn a_mistake_is_named_with_its_place() {
    for (file, text, expected) in [
        ("slurm.conf", "\nInclude slurm.conf", "slurm.conf:2: Include goes more than 16 deep"),
        ("slurm.conf", "Include missing.conf", "slurm.conf:1: cannot read missing.conf"),
        ("slurm.conf", "PartitionName=a Nodes=n1 MaxTime=1:x", "slurm.conf:1: MaxTime:"),
        ("slurm.conf", "NodeName=n[2-1]", "slurm.conf:1: NodeName: bad hostlist"),
        ("slurm.conf", "NodeName=n1 stray", "slurm.conf:1: expected Key=Value"),
        ("slurm.conf", "", "has no NodeName or PartitionName line"),
        ("slurm.conf", "PartitionName=a Nodes=n1 RootOnly=Y", "slurm.conf:1: RootOnly: \"Y\" is not YES or NO"),
        ("slurm.conf", "PartitionName=a Nodes=n1 MaxTime= State=UP", "slurm.conf:1: MaxTime:"),
        ("slurm.conf", "NodeName=n1\nPartitionName=a RootOnly=YES", "slurm.conf:2: no partition has nodes"),
        ("lab.cfg", "# A comment", "lab.cfg is empty"),
        ("lab.cfg", "Account|User", "lab.cfg:1: expected a line such as"),
        ("lab.cfg", "Account - 'a", "lab.cfg:1: a quotation mark is not closed"),
    ] {
        let desk = desk(str::to_owned);
        desk.write(file, text);
        desk.rackem(IMPORT).fails(2, expected);
    }
}

#[test]
fn the_configuration_takes_quotes_and_single_values() {
    let read = |text: &str| rackem_state::Config::parse(text.as_bytes()).unwrap();
    let typed = read(
        "policy = { debug_nodes = '2', allow_root = 'TRUE' }\nlimits.open_calls = '9'\nbudgets.a.managers = 'ada'",
    );
    let clean =
        read("policy = { debug_nodes = 2, allow_root = true }\nlimits.open_calls = 9\nbudgets.a.managers = ['ada']");
    assert_eq!(typed, clean);
}
