//! From cables to a strict forest.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// Two pods of two racks, with two cores.
const PODS: &[&str] =
    &["a n[1-2] p[1-2]", "b n[3-4] p[1-2]", "c n[5-6] q[1-2]", "d n[7-8] q[1-2]", "x1 - p1,q1", "x2 - p2,q2"];
const PODS_TREE: &str = "n[1-2]:a/p1/x1 n[3-4]:b/p1/x1 n[5-6]:c/q1/x1 n[7-8]:d/q1/x1";

async fn tree(rows: &[&str], more: &[&str], wanted: &str) -> String {
    places_in(dump(&[rows, more].concat()), json!({}), wanted).await.unwrap()
}

#[tokio::test]
async fn the_node_set_does_not_change_the_levels() {
    assert_eq!(tree(SITE, &[], "n1").await, "n1:a1/s1");
    assert_eq!(tree(PODS, &[], "").await, PODS_TREE);
    assert_eq!(tree(PODS, &[], "n8").await, "n8:d/q1/x1");
}

#[tokio::test]
async fn odd_cables_and_hosts_change_nothing() {
    for (what, more) in [
        ("a card in the wrong rack", "b1 n1"),
        ("managers on the spines", "s[1-2] ufm[1-2]"),
        ("more storage on a spine than trays on a leaf", "s1 disk[1-9]"),
        ("a manager on two racks' leaves", "a1,b2 ufm1"),
        ("one name on every switch", "a[1-2],b[1-2],s[1-2] ubuntu"),
        ("a storage switch", "0 n[1-6],disk[1-9]"),
        ("a rack that is switched off", "0 - s[1-2]"),
        ("a cable between leaves", "a1 - b1"),
        ("a cable between spines", "s1 - s2"),
    ] {
        assert_eq!(tree(SITE, &[more], "n[1-6]").await, SITE_TREE, "{what}");
    }
    for (what, more) in [
        ("a service leaf on every spine", &["m ufm1 p[1-2],q[1-2]"][..]),
        ("a manager on a core", &["x2 ufm1"]),
        ("a rack that is switched off", &["0 - p[1-2]"]),
        ("a pod that is switched off", &["0 - x[1-2],e,f"]),
    ] {
        assert_eq!(tree(PODS, more, "n[1-8]").await, PODS_TREE, "{what}");
    }
}

#[tokio::test]
async fn other_shapes_are_sensible() {
    let cases: [(&[&str], &str); 7] = [
        (&["a1 n1 s", "a2 n[1-4] s", "b n[5-8] s"], "n[1-4]:a1/s n[5-8]:b/s"),
        (&["a1 n[1-2] s1", "a2 n[1-2] s2", "b1 n[3-4] s1", "b2 n[3-4] s2"], "n[1-2]:a1/s1 n[3-4]:b1/s1"),
        (&["a n[1-2]", "b n[3-4]", "0 n[1-4]"], "n[1-2]:a n[3-4]:b"),
        (&["a n[1-2] b", "b n[3-4]"], "n[1-2]:a/a-fabric n[3-4]:b/a-fabric"),
        (&["a n[1-2] s", "b n[3-4] s,t", "c n[5-6] t"], "n[1-2]:a/s/s-fabric n[3-4]:b/s/s-fabric n[5-6]:c/t/s-fabric"),
        (&["a n[1-2] s", "b n[3-4] s", "s n9"], "n[1-2]:a/s n[3-4]:b/s n9:s"),
        (&["a n[1-3]", "b n[2-4]", "c n[3-5]", "d n[4-6]"], "n[1-3]:a n[4-6]:c"),
    ];
    for (rows, expected) in cases {
        assert_eq!(tree(rows, &[], "").await, expected);
    }
}

#[tokio::test]
async fn a_selector_leaves_out_a_storage_fabric() {
    let text = dump(&[SITE, &["0[1-3] n[1-6] disks"]].concat());
    assert_eq!(places_in(&text, json!({}), "").await.unwrap(), "n[1-6]:01/disks");
    for selector in [
        json!({"exclude": ["^ib-0"]}),
        json!({"include": ["^ib-a", "^S-b"]}),
        json!({"include": "^ib", "Exclude": "-0"}),
    ] {
        assert_eq!(places_in(&text, json!({"switchSelector": selector}), "").await.unwrap(), SITE_TREE);
    }
}

#[tokio::test]
async fn dead_links_split_no_rack_and_change_no_id() {
    for seed in 0..20 {
        let (mut random, mut rows) = (StdRng::seed_from_u64(seed), Vec::new());
        for (rack, rail) in (1..=3).flat_map(|rack| (1..=4).map(move |rail| (rack, rail))) {
            let mut live = |name: &str, count| {
                let live = (1..=count).filter(|n| n % 4 + 1 == rail || random.random_bool(0.85));
                hostlist::compress(live.map(|n| format!("{name}{n}")))
            };
            rows.push(format!("r{rack}l{rail} {} {}", live(&format!("r{rack}t"), 18), live("s", 4)));
        }
        let expected = "r1t[1-18]:r1l1/s1 r2t[1-18]:r2l1/s1 r3t[1-18]:r3l1/s1";
        assert_eq!(places_in(dump(&rows), json!({}), "").await.unwrap(), expected, "seed {seed}");
    }
}
