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
