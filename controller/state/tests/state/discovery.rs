//! Blocks as discovery draws them.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;
use rackem_topology::{Topologies, files};

use crate::steps::*;

fn topologies(conf: &str) -> Topologies {
    files::parse("a test", conf.as_bytes(), &mut |_| Err(String::new())).unwrap().topologies
}

#[test]
fn a_moved_tray_keeps_its_job_and_its_rack_keeps_its_size() {
    let mut bench = Bench::with_racks(&[3]);
    let attempt = start(&mut bench, spec(shape(1, None)), &["r1t03"], 1);
    let before = bench.job(attempt.job).clone();
    let discovered = topologies("BlockName=r1 Nodes=r1t01\nBlockName=r1.2 Nodes=r1t03\nBlockSizes=3");
    bench.must(Command::Redraw(Redraw { discovered }));
    let blocks = |bench: &Bench| Vec::from_iter(bench.state.nodes().map(|node| node.block.to_string()));
    // The tray that is left out is where it says that it is.
    assert_eq!(blocks(&bench), ["r1", "r1", "r1.2"]);
    assert_eq!((bench.job(attempt.job), bench.state.largest_block(None)), (&before, 3));

    // An operator's file outranks discovery for as long as it is applied.
    for (file, expected) in [(topologies("BlockName=a Nodes=r1t[01-03]"), "a"), (Topologies::default(), "r1.2")] {
        let action = Action::ApplyTopologies(file);
        bench.must(Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action }));
        assert_eq!(blocks(&bench)[2], expected);
    }
}

/// Whether `apply` lets a segment of 4 lie on two racks, of which two trays each have registered.
fn may_split(level: u32, has_nvlink: bool, prepare: impl Fn(&mut Bench)) -> bool {
    let (mut bench, nodes) = (rack_at_level(0, level), ["r1t01", "r1t02", "r2t01", "r2t02"]);
    for node in nodes {
        let mut register = tray(node, &node[..2]);
        let fabric = has_nvlink.then(|| Fabric { cluster_uuid: node[..2].into(), clique: 1 });
        std::sync::Arc::make_mut(&mut register.inventory).fabric = fabric;
        bench.must(Command::Register(register));
    }
    prepare(&mut bench);
    let job = bench.submit(spec(shape(4, Some(4))));
    bench.apply(allocation(&bench, job, &nodes, 1)).is_ok()
}

#[test]
fn a_segment_is_not_split_while_a_rack_may_be_incomplete() {
    assert!(!may_split(3, true, |_| {}));
    assert!(!may_split(3, true, |bench| configure(bench, "partitions.p.nodes = 'r[1-2]t[01-04]'")));
    let discovered = topologies("BlockName=r1 Nodes=r1t[01-04]\nBlockName=r2 Nodes=r2t[01-04]\nBlockSizes=2");
    assert!(!may_split(3, false, |bench| _ = bench.must(Command::Redraw(Redraw { discovered: discovered.clone() }))));

    // The operator has said that there are no more.
    assert!(may_split(3, true, |bench| configure(bench, "partitions.p.nodes = 'r[1-2]t[01-02]'")));
    assert!(
        may_split(3, true, |bench| bench.lay_out("BlockName=r1 Nodes=r1t[01-02]\nBlockName=r2 Nodes=r2t[01-02]", ""))
    );
    assert!(may_split(2, true, |_| {}));
}
