//! Each target takes any bytes. It must not panic, and what it accepts must survive a round trip.

use bytes::Bytes;
use prost::Message;
use rackem_disk::record;
use rackem_proto::store::SnapshotRecord;
use rackem_proto::store::snapshot_record::Kind;
use rackem_setup::Backup;
use rackem_state::{Config, State};
use rackem_store::codec::{decode_batch, encode_batch};
use rackem_topology::{files, hostlist};
use rackem_workload::{Arrival, Import, Parsed, read_faults, read_jobs, read_jobs_csv};

pub struct Target {
    pub name: &'static str,
    /// Gives whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const LOG: &str = "log-level-2.records";
const BACKUP: &str = "backup-v1-level-2";

fn stored(fixture: &str) -> Vec<u8> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../controller/store/fixtures");
    std::fs::read(format!("{folder}/{fixture}")).expect("the checkout has the store's fixtures")
}

pub const TARGETS: [Target; 7] = [
    Target {
        name: "hostlist",
        run: hostlists,
        seeds: || texts(&["r[1-2]t[01-18]", "a1,b[9-11,007]x c", "n[1-3]-[0-1].dc"]),
    },
    Target {
        name: "topology",
        run: topologies,
        seeds: || {
            texts(&[
                "BlockName=a Nodes=n[1-4]\nBlockName=b Nodes=n[5-8] # two\nBlockSizes=4,8\n",
                "SwitchName=s1 Nodes=n[1-2]\nSwitchName=s2 Nodes=n3\nSwitchName=top Switches=s[1-2]\nInclude more\n",
                "- topology: t\n  cluster_default: true\n  block:\n    block_sizes: [2]\n    blocks:\n      - block: a\n        nodes: n[1-2]\n",
                "- topology: t\n  tree:\n    switches:\n      - {switch: s, nodes: 'n[1-2]'}\n      - {switch: top, children: s}\n",
            ])
        },
    },
    Target {
        name: "config",
        run: configuration,
        seeds: || {
            texts(&[
                "[policy]\ngrace = '1m30s'\n[partitions.p]\nnodes = 'n[1-2]'\n[[rules]]\nwhen = { nodes = ['4-'] }\naction = 'warn'\nmessage = 'm'\n",
            ])
        },
    },
    Target {
        name: "workload",
        run: workload,
        seeds: || {
            texts(&[
                "id,submit_s,account,user,gpus,segment,runtime_s,min_runtime_s,time_limit_s\n1,0,a/b,u,32,4,60,0,\n2,5,\"a\",u,1,,9,,90\n",
                "node;down_s;up_s\nn1;0;50\nn1;20;70\n",
                "; MaxProcs: 8\n1 0 5 60.5 4 -1 -1 4 90 -1 2 7 2 -1 -1 -1 -1 -1\n1 -1 5 9 4 -1 -1 4 90 -1 3 7 2 -1 -1 -1 -1 -1\n",
                "JobID|JobName|Submit|Elapsed|Timelimit|NNodes|AllocTRES\n7_1|a|b|2030-01-31T09:00:00|1-02:03:04|UNLIMITED|1K|gres/gpu:x=8\n",
                r#"[{"id":1,"submitted_at":"2030-01-31T09:00:00Z","segment":1,"nodes":[{"gpus":[0]}],"attempts":[{"started_at":"2030-01-31T09:00:01Z"}]}]"#,
            ])
        },
    },
    Target { name: "record", run: |bytes| Backup::check(bytes).is_ok(), seeds: || vec![stored(BACKUP)] },
    Target { name: "snapshot", run: snapshot, seeds: || vec![unframed::<SnapshotRecord>(&stored(BACKUP), usize::MAX)] },
    Target { name: "log", run: log, seeds: || [12, 80].map(|entries| unframed::<Bytes>(&stored(LOG), entries)).into() },
];

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// The first records with a length in place of their frame, since no mutation would get past a checksum.
fn unframed<M: Message + Default>(mut records: &[u8], count: usize) -> Vec<u8> {
    let messages = std::iter::from_fn(|| record::read_next::<M>(&mut records).ok()?);
    messages.take(count).flat_map(|message| message.encode_length_delimited_to_vec()).collect()
}

fn messages<M: Message + Default>(mut bytes: &[u8]) -> impl Iterator<Item = M> {
    std::iter::from_fn(move || M::decode_length_delimited(&mut bytes).ok())
}

fn hostlists(bytes: &[u8]) -> bool {
    let Ok(names) = hostlist::expand(&String::from_utf8_lossy(bytes)) else { return false };
    assert_eq!(hostlist::expand(&hostlist::compress(&names)).as_ref(), Ok(&names));
    true
}

fn topologies(bytes: &[u8]) -> bool {
    let parse = |bytes: &[u8]| {
        files::parse("file", bytes, &mut |_| Ok(b"SwitchName=more Nodes=m1".to_vec())).map(|parsed| parsed.topologies)
    };
    let Ok(topologies) = parse(bytes) else { return false };
    assert_eq!(parse(files::to_yaml(&topologies.list).as_bytes()), Ok(topologies));
    true
}

fn configuration(bytes: &[u8]) -> bool {
    let Ok(config) = Config::parse(bytes) else { return false };
    assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    true
}

/// Whatever a log of any format is read as, `jobs.csv` could say too.
fn workload(bytes: &[u8]) -> bool {
    let racks = files::parse("file", b"BlockName=a Nodes=n[1-4]", &mut |_| Err(String::new())).unwrap().topologies;
    let Ok(Parsed { rows, .. }) = read_jobs("file", bytes, &Import::default()) else {
        return read_faults("file", bytes, &racks).is_ok();
    };
    let cell = |value: Option<u64>| value.map(|value| value.to_string()).unwrap_or_default();
    let line = |job: &Arrival| {
        let [segment, lease, limit] = [job.segment.map(u64::from), job.min_runtime_s, job.time_limit_s].map(cell);
        format!("{},{},{},{segment},{},{lease},{limit}\n", job.id, job.submit_s, job.gpus, job.runtime_s)
    };
    let lines: String = rows.iter().map(line).collect();
    let csv = format!("id,submit_s,gpus,segment,runtime_s,min_runtime_s,time_limit_s\n{lines}");
    assert_eq!(read_jobs_csv("file", csv.as_bytes()).unwrap().rows.iter().map(line).collect::<String>(), lines);
    true
}

fn snapshot(bytes: &[u8]) -> bool {
    let mut records: Vec<_> =
        messages::<SnapshotRecord>(bytes).filter(|one| !matches!(one.kind, Some(Kind::End(_)))).collect();
    records.push(SnapshotRecord { kind: Some(Kind::End(records.len() as u64)) });
    let framed: Vec<_> = records.iter().flat_map(record::encode).collect();
    Backup::check(&framed[..]).inspect(|backup| _ = backup.state().hash()).is_ok()
}

/// `apply` must be total, and whatever state it makes must come back from a snapshot.
fn log(bytes: &[u8]) -> bool {
    let mut state = State::default();
    for (at, commands) in messages::<Bytes>(bytes).filter_map(|batch| decode_batch(batch).ok()) {
        assert_eq!(decode_batch(encode_batch(at, &commands)).ok(), Some((at, commands.clone())));
        state.apply(state.index() + 1, at, commands);
    }
    let mut restored = State::default();
    state.parts().for_each(|part| restored.restore(part));
    assert!(restored == state, "a snapshot changes the state");
    state.cluster().is_some()
}
