//! The files that the service reads: its settings, the model, and the stored history.

use std::path::Path;

use rackem_discovery::service::{Archive, DEFAULT_SOURCE, Files, Store};
use rackem_discovery::{Change, Model, Settings, changes};
use serde_json::{Value, json};

use super::rig::{PROGRAM, Rig, racks};

#[test]
fn mistakes_in_the_settings_are_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        ("\nintervall = '1m'", "line 2 (intervall): unknown field"),
        ("provider = 'asw'", "there is no provider \"asw\"; there are rackem, aws,"),
        ("[engines.slurn]", "there is no engine \"slurn\""),
        ("nodes = 'all'", "line 1 (nodes): unknown variant"),
        ("interval = '0s'", "at least 1s"),
        ("delay = '1m'", "max_delay cannot be less"),
    ] {
        std::fs::write(&file, text).unwrap();
        let message = Settings::load(Some(file.path()), None).unwrap_err().message;
        assert!(message.starts_with(file.path().to_str().unwrap()) && message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn settings_read_alike_however_they_are_saved_and_a_needless_parameter_is_named() {
    let text = "\u{feff}Provider = 'TEST'\r\nPUBLISH = ['Slurm']\r\n[Engines.SLURM]\r\ntopology_config_path = 'out.yaml'\r\n\
                blokSizes = [2]\r\ntopologies.My-Tree.Plugin = 'topology/tree'\r\n";
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::open(folder, &format!("{text}# with the usual delay"), None);
    rig.service.start();
    assert_eq!(rig.refresh(false).await, None);
    assert!(rig.read("out.yaml").contains("topology: My-Tree"));
    assert_eq!(rig.service.status().warnings, ["engine slurm does not use the parameter blokSizes"]);
}

fn model(instances: Value) -> Result<Model, String> {
    Model::from_json(&json!({"version": 1, "instances": instances}).to_string()).map_err(|error| error.message)
}

#[test]
fn a_model_that_no_engine_could_write_is_refused() {
    for (instances, cause) in [
        (json!([{"node": "a b"}]), "not a node name"),
        (json!([{"node": "n", "id": "1"}, {"node": "n", "id": "2"}]), "1 and 2, are both named n"),
        (json!([{"node": "n", "domain": "a\nBlockName=x"}]), "control character"),
        (json!([{"node": "n", "tiers": Vec::from_iter((0..17).map(|n| n.to_string()))}]), "limit of 16 tiers"),
        (json!([{"node": "n", "tiers": ["a", "b", "a"]}]), "switch a is below b for node n, and below nothing"),
        (json!([{"node": "m", "tiers": ["a", "b"]}, {"node": "n", "tiers": ["a", "c"]}]), "below c for node n"),
        (json!([{"node": "n", "domian": "a"}]), "unknown field `domian`"),
    ] {
        assert!(model(instances.clone()).unwrap_err().contains(cause), "{instances}");
    }
}

#[test]
fn changes_group_the_nodes_to_which_the_same_happened() {
    let tray = |node: &str, domain: &str, leaf: &str| json!({"node": node, "domain": domain, "tiers": [leaf, "s"]});
    let old = model(json!([tray("n9", "a", "l"), tray("n10", "a", "l"), tray("n11", "a", "l"), tray("n12", "a", "l")]));
    let new = model(json!([tray("n9", "b", "l"), tray("n10", "b", "m"), tray("n11", "a", "l"), tray("n13", "c", "l")]));
    let line = |Change { change, nodes, from, to }| format!("{change} {nodes:?} {from:?} {to:?}").replace('"', "");
    assert_eq!(
        Vec::from_iter(changes(&old.unwrap(), &new.unwrap()).into_iter().map(line)),
        [
            "added [n13] None Some(c, l < s)",
            "domain [n9, n10] Some(a) Some(b)",
            "removed [n12] Some(a, l < s) None",
            "switches [n10] Some(l < s) Some(m < s)",
        ]
    );
}

/// `RACKEM_WRITE_FIXTURE=1` writes the folder if it is missing. A released one is never written again.
#[tokio::test]
async fn a_history_of_format_1_opens_and_keeps_its_names() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/history-v1");
    let copy = |from: &Path, to: &Path| {
        std::fs::create_dir_all(to).unwrap();
        from.read_dir()
            .unwrap()
            .flatten()
            .for_each(|file| _ = std::fs::copy(file.path(), to.join(file.file_name())).unwrap());
    };
    let settings = format!("provider = 'program'\nnodes = 'provider'\n{PROGRAM}");
    let body = json!({"engine": {"name": "slurm", "params": {"plugin": "topology/block"}}});
    if std::env::var_os("RACKEM_WRITE_FIXTURE").is_some() && !fixture.exists() {
        let rig = Rig::new(&settings);
        for names in ["b", "ab"] {
            rig.write("model.json", racks(names));
            rig.generate(body.clone()).await;
        }
        copy(&rig.folder.path().join("history"), &fixture);
    }
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture, &folder.path().join("history"));
    let stored = Archive(Files::open(folder.path()).unwrap().records()).json(DEFAULT_SOURCE, 1).unwrap();
    assert!(stored.contains(r#"{"id":"b4","node":"b4","tiers":[{"id":"leaf-b"},{"id":"spine"}],"domain":"b"}"#));
    let rig = Rig::open(folder, &settings, None);
    rig.write("model.json", racks("ab"));
    assert!(rig.generate(body.clone()).await.1.contains("BlockName=block001 Nodes=b[1-4]"));
    assert_eq!(rig.versions(), ["4 nodes added", "4 nodes added"]);

    rig.write("history/version.default.0000000002", "damaged, and long enough");
    let (status, text) = Rig::open(rig.folder, &settings, None).generate(body).await;
    assert!(status == 500 && text.contains("version.default.0000000002"), "{text}");
}

#[test]
fn the_manuals_settings_and_model_are_valid() {
    fn first_block<'a>(text: &'a str, fence: &str) -> &'a str {
        let (_, rest) = text.split_once(fence).unwrap();
        rest.split("```").next().unwrap()
    }
    let settings = first_block(include_str!("../../../../../docs/operator/discovery.md"), "```toml");
    let model = first_block(include_str!("../../../../../docs/reference/discovery.md"), "```json");
    let rig = Rig::new(settings);
    assert!(rig.service.check().unwrap_err().message.contains("aws.yaml"));
    rig.write("aws.yaml", "accessKeyId: a\nsecretAccessKey: b");
    assert!(rig.service.check().unwrap_err().message.starts_with("provider rackem: there is no cluster"));
    assert_eq!(Model::from_json(model).unwrap().instances()[0].tiers[1].name.as_deref(), Some("spine"));
}
