//! Names, order and sizes stay put as trays and racks come and go.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// Runs each step on the one before it.
async fn follow(params: &Value, start: &str, steps: &[(&[&str], &str)]) {
    let mut last = start.to_owned();
    for (rows, expected) in steps {
        last = text(params, rows, Some(&last)).await;
        assert_eq!(brief(&last), *expected, "{rows:?}");
        assert_eq!(text(params, rows, Some(&last)).await, last);
    }
}

#[tokio::test]
async fn racks_come_and_go() {
    let steps: [(&[_], _); 6] = [
        (&["b[1-3] q", "c[1-3] r"], "001=b[1-3] 002=c[1-3] | 3,6"),
        (&["c[1-2] r"], "001 002=c[1-2] | 3,6"),
        (&["a[1-3] p", "c[1-2] r"], "001 002=c[1-2] 003=a[1-3] | 3,6"),
        (&["a[1-3] p", "b[1-3] new", "c[1-3] newer"], "001=b[1-3] 002=c[1-3] 003=a[1-3] | 3,6"),
        (&["a[1-4] p", "b[1-3] new", "c[1-3] newer"], "001=b[1-3] 002=c[1-3] 003=a[1-4] | 3,6"),
        (&["a[1-4] p", "b[1-4] new", "c[1-3] newer"], "001=b[1-4] 002=c[1-3] 003=a[1-4] | 4,8"),
    ];
    follow(&sized(&[]), "", &steps).await;
}

#[tokio::test]
async fn a_cut_rack_keeps_its_halves_and_its_aggregate() {
    let steps: [(&[_], _); 5] = [
        (&["b[1-4] q", "c[1-2] r"], "001=b[1-2] 002=b[3-4] 003=c[1-2] 004 | 2,4"),
        (&["a1 p", "b[2-4] q", "c[1-2] r"], "001=b2 002=b[3-4] 003=c[1-2] 004 005=a1 006 | 2,4"),
        (&["a[1-3] p", "b[1-2] q", "c[1-2] r"], "001=b[1-2] 002 003=c[1-2] 004 005=a[1-2] 006=a3 | 2,4"),
        (&["b[1-4] q", "c[1-3] r"], "001=b[1-2] 002=b[3-4] 003=c[1-2] 004=c3 005 006 | 2,4"),
        (&["b[1-5] q"], "001=b[1-2] 002=b[3-4] 003 004 005 006 007 008 009=b5 010 011 012 | 2,4"),
    ];
    follow(&sized(&[2, 4]), "", &steps).await;
}

#[tokio::test]
async fn a_new_sub_domain_joins_its_domain() {
    let steps: [(&[_], _); 2] = [
        (&["a[1-2] p/1", "b[1-2] p/2", "c[1-2] q/2"], "001=a[1-2] 002=b[1-2] 003=c[1-2] 004 | 2,4"),
        (&["b[1-2] p/2", "c[1-2] q/2", "d1 q/1"], "001 002=b[1-2] 003=c[1-2] 004=d1 | 2,4"),
    ];
    follow(&sized(&[2, 4]), "", &steps).await;
}

#[tokio::test]
async fn a_persons_file_is_adopted() {
    let theirs = "\u{feff}# ours\r\nblockname=west nodes=b[1-2]\r\nBlockName=west2 Nodes=b[3-4]\r\n\r\n\
        BlockName=block004\tNodes=a[1-2]\r\nBlockSizes=2\r\n";
    let steps: [(&[_], _); 2] = [
        (&["b[1-4] q", "c1 r"], "west=b[1-2] west2=b[3-4] 004 005=c1 | 2"),
        (&["a[1-2] p", "b[1-4] q", "c1 r"], "west=b[1-2] west2=b[3-4] 004=a[1-2] 005=c1 | 2"),
    ];
    follow(&sized(&[2]), theirs, &steps).await;
}

#[tokio::test]
async fn some_changes_start_afresh() {
    let old = "# x=q\nBlockName=x Nodes=b[1-2]\n# y=q\nBlockName=y Nodes=b[3-4]\nBlockSizes=2\n";
    for (params, previous, expected, warning) in [
        (sized(&[4]), old, "001=b[1-4] | 4", "sizes have changed"),
        (sized(&[]), old, "001=b[1-4] | 4", "sizes have changed"),
        (sized(&[2, 4]), old, "001=b[1-2] 002=b[3-4] | 2,4", "sizes have changed"),
        (sized(&[4]), "\nBlockName=x Nodes=b[1-", "001=b[1-4] | 4", "the previous text, line 2: bad hostlist"),
        (json!({"plugin": "block", "blockSizes": 2, "startAfresh": true}), old, "001=b[1-2] 002=b[3-4] | 2", ""),
    ] {
        let published = publish(&params, instances(&["b[1-4] q"]), Some(previous)).await.unwrap();
        assert_eq!(brief(&published.answer), expected);
        assert!(published.warnings.concat().contains(warning), "{:?}", published.warnings);
    }
}

#[tokio::test]
async fn only_so_many_blocks_wait_for_racks() {
    let racks: Vec<_> = (1..=258).map(|i| format!("n{i} d{i:03}")).collect();
    let all = publish(&sized(&[1]), instances(&racks), None).await.unwrap().answer;
    assert!(brief(&text(&sized(&[1]), &["m1 new"], Some(&all)).await).ends_with("256 257=m1 258 | 1"));
}

#[tokio::test]
async fn numbered_switches_keep_their_numbers() {
    let mut last = String::new();
    let steps: [(&[_], _); 3] = [
        (&["b1 - b=switch.1.1", "c1 - c=switch.1.2"], "1=b1 2=c1"),
        (&["a1 - a=switch.1.1", "c1 - c=switch.1.2"], "3=a1 2=c1"),
        (&["a1 - a=switch.1.1", "b1 - b=switch.1.2", "c1 - c=switch.1.3"], "3=a1 1=b1 2=c1"),
    ];
    for (rows, expected) in steps {
        last = text(&json!({}), rows, Some(&last)).await;
        assert_eq!(brief(&last).replace("SwitchName=switch.1.", ""), expected);
    }
}

#[tokio::test]
async fn nothing_moves_under_random_comings_and_goings() {
    for seed in 0..24 {
        let mut random = StdRng::seed_from_u64(seed);
        let blocks = sized([&[][..], &[2], &[4, 8], &[2, 4, 16]][seed as usize % 4]);
        let params = if seed % 3 == 0 { json!({"topologies": {"t": blocks}}) } else { blocks };
        let row = |rack: u32| match seed % 8 < 4 {
            true => format!("r{rack}t[1-4] d{} l{rack}", rack * 5 % 8),
            false => format!("r{rack}t[1-4] d{}/s{} l{rack}", rack / 2, rack % 2),
        };
        let mut present = instances(&(0..4).map(row).collect::<Vec<_>>());
        let mut last = publish(&params, present.clone(), None).await.unwrap().answer;
        let mut racks_of_blocks = BTreeMap::new();
        for step in 0..12 {
            let (before, was_there) = (read_back(&last).blocks().unwrap().clone(), present.clone());
            present =
                instances(&(0..8).filter(|rack| *rack == 1 || random.random_bool(0.7)).map(row).collect::<Vec<_>>());
            present.retain(|tray| tray.node == "r1t1" || random.random_bool(0.8));
            last = publish(&params, present.clone(), Some(&last)).await.unwrap().answer;
            let (after, place) =
                (read_back(&last).blocks().unwrap().clone(), format!("seed {seed}, step {step}:\n{last}"));

            assert_eq!(publish(&params, present.clone(), Some(&last)).await.unwrap().answer, last, "{place}");
            assert_eq!(before.sizes(), after.sizes(), "{place}");
            assert!(before.blocks().iter().enumerate().all(|(i, old)| after.blocks()[i].name == old.name), "{place}");
            for tray in &present {
                let node = tray.node.parse().unwrap();
                let block = after.place_of(&node).expect(&place);
                assert!(!was_there.contains(tray) || before.place_of(&node) == Some(block), "{node}, {place}");
                assert!(after.blocks()[block].nodes.len() <= after.base(), "{place}");
                racks_of_blocks.entry(block).or_insert_with(BTreeSet::new).insert(tray.tiers.clone());
            }
            assert!(racks_of_blocks.values().all(|racks| racks.len() == 1), "{place}");
        }
    }
}
