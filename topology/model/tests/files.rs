//! Topology files: what is read, what is named, and that what is written reads back.

use rackem_topology::files::{Parsed, parse, to_conf, to_yaml};

fn read(text: &str) -> Result<Parsed, String> {
    let mut include = |path: &str| match path {
        "more.conf" => Ok(b"\xef\xbb\xbfBlockName=west Nodes=w[1-2]\r\n".to_vec()),
        "loop.conf" => Ok(b"Include loop.conf".to_vec()),
        _ => Err(format!("cannot read {path}")),
    };
    parse("t", text.as_bytes(), &mut include).map_err(|error| error.0)
}

const CLEAN: &str = "BlockName=east Nodes=e[1-2]\nBlockName=007\nBlockName=west Nodes=w[1-2]\nBlockSizes=2,8\n";

#[test]
fn many_spellings_are_one_topology() {
    for text in [
        CLEAN,
        "\u{feff}# racks\r\n\r\nblocksizes = 2, 8\r\nBLOCKNAME=east NODES=\"e1 e2\" # first\r\nBlockName=007\r\n include more.conf",
        "BlockName=east \\ # continued\n  Nodes=e1,\\\ne2\nBlockName=007\nBlockName=w\\est Nodes=w1, w2\nBlockSizes=2,8",
        "---\n- block:\n    block_sizes: [2, '8']\n    blocks:\n    - {block: east, nodes: 'e[1-2]'}\n    - block: 007\n      nodes:\n    \
         - block: west\n      nodes: [w1, w2]\n  flat:\u{a0}no\n",
        r#"{"topology": "default", "block": {"block_sizes": "2,8", "blocks":
            [{"block": "east", "nodes": "e1,e2"}, {"block": "007"}, {"block": "west", "nodes": "w[1-2]"}]}}"#,
    ] {
        let parsed = read(text).unwrap();
        assert_eq!(parsed.warnings, [""; 0]);
        assert_eq!(to_conf(parsed.topologies.get(None).unwrap()).unwrap(), CLEAN);
        assert_eq!(read(&to_yaml(&parsed.topologies.list)).unwrap(), parsed);
    }
}

#[test]
fn trees_may_have_several_parents_and_roots() {
    let text = "SwitchName=top1 Switches=leaf[1-2]\nSwitchName=top2 Switches=leaf2\nSwitchName=leaf1 Nodes=n[1-2]\nSwitchName=leaf2 Nodes=n[2-3]\n";
    let topologies = read(&text.replace("n[2-3]", "n[2-3] LinkSpeed=400")).unwrap().topologies;
    assert_eq!(topologies.tree().unwrap().levels(), [1, 1, 0, 0].map(Some));
    assert_eq!(to_conf(&topologies.list[0]).unwrap(), text);
    assert_eq!(read(&to_yaml(&topologies.list)).unwrap().topologies, topologies);
}

#[test]
fn the_default_is_the_first_marked_or_else_the_first() {
    let default = |marks: [&str; 3]| {
        let entries = ["a", "b", "c"]
            .iter()
            .zip(marks)
            .map(|(name, mark)| format!("- {{topology: {name}, flat: true, {mark}}}\n"));
        read(&entries.collect::<String>()).unwrap().topologies.get(Some("default")).unwrap().name.clone()
    };
    assert_eq!(default(["", "", ""]), "a");
    assert_eq!(default(["", "cluster_default: yes", "cluster_default: true"]), "b");
}

#[test]
fn mistakes_are_named_with_their_line() {
    let aliases: String = (1..40).map(|i| format!("- &a{i} [*a{0}, *a{0}]\n", i - 1)).collect();
    for (text, expected) in [
        (
            "BlockName=a Nodes=n[1-2]\n\nBlockName=b Nodes=n[2-3]",
            "t, line 3: n2 is in block b and also in block a, at t, line 1",
        ),
        (
            "BlockName=west Nodes=n1\nInclude more.conf",
            "more.conf, line 1: block west is defined already, at t, line 1",
        ),
        ("BlockName=a Node=n1", "t, line 1: unknown key Node"),
        ("BlockName=a\nNodes=n1", "t, line 2: a line begins with BlockName"),
        ("BlockName=a Nodes=", "t, line 1: Nodes= has no value"),
        ("BlockName=a Nodes=n1 n2", "t, line 1: \"n2\" is not Key=value"),
        ("BlockName=a Nodes=n[2-1]", "t, line 1: bad hostlist"),
        ("BlockName=a Nodes=n[1-9999][1-9999]", "t, line 1: bad hostlist"),
        (
            "BlockName=a Nodes=n1\nBlockSizes=2,6",
            "t, line 2: the block size 6 is not the first size, 2, times a power of two",
        ),
        ("BlockName=a", "t: a block topology needs"),
        (
            "BlockName=a Nodes=n1\nSwitchName=s Nodes=n1",
            "t, line 2: a topology.conf has BlockName lines or SwitchName lines",
        ),
        ("SwitchName=s Switches=t", "t, line 1: switch s has t below it, which is not defined"),
        ("SwitchName=s Switches=t\nSwitchName=t Switches=s", "t, line 1: switch s has a cycle"),
        ("RingName=r Nodes=n1", "t, line 1: this is a ring topology"),
        ("Include loop.conf", "loop.conf, line 1: including loop.conf makes a loop"),
        ("\nInclude absent.conf", "t, line 2: cannot read absent.conf"),
        ("# nothing\n", "t: it has no topology"),
        ("- topology: a\n  block:\n    block_size: 2\n", "t, line 3: unknown key block_size"),
        (
            "- topology: a\n  flat: true\n  tree: {switches: [{switch: s}]}",
            "t, line 1: topology a must have exactly one",
        ),
        ("- topology: a\n  torus3d: {toruses: []}\n- flat: true", "t, line 1: topology a is a torus"),
        ("- topology: a\n   flat: [", "t, line 2: this is not YAML"),
        ("- topology: a\n\tflat: true", "t, line 2: this line is indented with a tab"),
        (&("[".repeat(100) + &"]".repeat(100)), "t, line 1: this is nested"),
        (&format!("- &a0 [x]\n{aliases}"), "the values pass the limit"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn what_has_a_clear_meaning_is_only_warned_about() {
    for (text, expected) in [
        ("block:\n  Block_Sizes: 2\n  blocks: [{block: a}]", "t, line 2: Block_Sizes is read as block_sizes"),
        ("- flat: true\n- topology: r\n  ring: {rings: []}", "t, line 2: topology r is a ring"),
        ("- {topology: a, flat: true}\n- {topology: a, flat: true}", "t, line 2: an earlier topology is named a too"),
        (
            "BlockName=a Nodes=n1\nBlockSizes=1\nBlockSizes=2",
            "t, line 3: this BlockSizes replaces the one at t, line 2",
        ),
        ("BlockName=a[1-2] Nodes=n1", "t, line 1: a block's name is not a hostlist"),
        ("BlockName=a Nodes=n1,n1", "t, line 1: n1 is listed twice"),
        ("BlockName=a Nodes=n1\nBlockName=b Nodes=n[2-3]", "t: with no block sizes"),
    ] {
        let warnings = read(text).unwrap().warnings;
        assert!(warnings.len() == 1 && warnings[0].starts_with(expected), "{warnings:?}");
    }
}

#[test]
fn hostlists_can_name_blocks_and_switches() {
    let text = "- block: {blocks: [{block: a, nodes: 'n[1-2]'}, {block: b, nodes: 'n[3-4]'}]}\n- topology: net\n  tree:\n    \
                switches: [{switch: top, children: 's[1-2]'}, {switch: s1, nodes: 'n[1-3]'}, {switch: s2, nodes: n4}]";
    let topologies = read(text).unwrap().topologies;
    let resolve = |list| topologies.resolve(list).map(rackem_topology::hostlist::compress).map_err(|error| error.0);
    for (list, nodes) in [
        ("x1,block{b} n1", "n[1,3-4],x1"),
        ("blockwith{n2}", "n[1-2]"),
        ("switch{top}", "n[1-4]"),
        ("switchwith{n3}", "n[1-3]"),
    ] {
        assert_eq!(resolve(list).unwrap(), nodes);
    }
    assert_eq!(resolve("block{c}").unwrap_err(), "the topology has no block{c}");
    assert!(resolve("rack{a}").is_err() && resolve("block{a").is_err());
}
