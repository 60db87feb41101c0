//! Where gangs go.

use std::collections::BTreeSet;

use rackem_scheduler::*;
use rackem_state::bench::*;
use rackem_state::command::NodeAction;
use rackem_state::*;

use crate::rig::*;

#[test]
fn an_unsegmented_job_waits_for_the_fewest_blocks() {
    let mut rig = Rig::new(&[18, 18]);
    let first = rig.gang(10, None);
    rig.gang(10, None);
    let third = rig.gang(10, None);
    assert_eq!(rig.reason(third), "waiting for resources: needs 10 nodes within 1 block; free: 8 in r1, 8 in r2");
    rig.finish(first);
    assert_eq!(rig.blocks(third), "r1:10");
}

#[test]
fn segments_spare_the_large_slots() {
    let mut rig = Rig::new(&[18, 18, 18]);
    let big = rig.gang(32, Some(16));
    assert_eq!(rig.blocks(big), "r1:16 r2:16");
    let small = rig.gang(4, Some(2));
    assert_eq!(rig.blocks(small), "r1:2 r2:2");
}

#[test]
fn segments_larger_than_a_block_take_the_fewest() {
    let mut rig = Rig::new(&[18, 18, 18]);
    let job = rig.gang(48, Some(24));
    assert_eq!(rig.blocks(job), "r1:18 r2:12 r3:18");
}

#[test]
fn small_jobs_share_a_node_and_then_a_rack() {
    let mut rig = Rig::new(&[18, 18]);
    let jobs: Vec<_> = (0..20).map(|_| rig.submit(with_gpus(1, shape(1, None)))).collect();
    let members: Vec<_> = jobs.iter().map(|job| &rig.bench.job(*job).attempt().unwrap().members[0]).collect();
    let nodes: BTreeSet<_> = members.iter().map(|member| &member.node).collect();
    assert_eq!(rackem_topology::hostlist::compress(nodes), "r1t[01-05]");
    assert_eq!(members.iter().map(|member| member.channel).collect::<BTreeSet<_>>().len(), 20);
}

#[test]
fn impossible_jobs_get_their_reason() {
    let bench = Bench::with_racks(&[18, 18]);
    let mut capacity = Capacity::default();
    capacity.follow(&bench.state);
    for (shape, reason) in [
        (shape(37, None), "the job needs 37 nodes, and the cluster has 36"),
        (
            shape(30, Some(10)),
            "the job needs 3 segments of 10 nodes, and even when empty the cluster has for it only: 18 in r1, 18 in r2",
        ),
        (
            with_gpus(8, shape(1, None)).shape,
            "the job needs 8 GPUs on each node, and the most that a node has is 4 GPUs",
        ),
    ] {
        assert_eq!(check_possible(&shape, &capacity).unwrap_err(), reason);
    }
}

#[test]
fn small_jobs_do_not_break_whole_racks() {
    let mut rig = Rig::new(&[18; 4]);
    for _ in 0..12 {
        let small = rig.gang(1, None);
        assert_eq!(rig.blocks(small), "r1:1");
    }
    for rack in 2..=4 {
        let large = rig.gang(18, None);
        assert_eq!(rig.blocks(large), format!("r{rack}:18"));
    }
}

#[test]
fn spreading_and_consolidating_are_opposites() {
    let blocks = |spread, consolidate| {
        let mut rig = Rig::new(&[18; 3]);
        rig.gang(32, Some(16));
        let job = rig.submit(spec(Shape { spread, consolidate, ..shape(6, Some(2)) }));
        rig.blocks(job)
    };
    assert_eq!([blocks(false, false), blocks(false, true)], ["r1:2 r2:2 r3:2", "r3:6"]);
    let mut rig = Rig::new(&[18; 3]);
    let job = rig.submit(spec(Shape { spread: true, ..shape(24, Some(8)) }));
    assert_eq!(rig.blocks(job), "r1:8 r2:8 r3:8");
}

#[test]
fn an_exclusive_job_has_its_blocks_to_itself() {
    let mut rig = Rig::new(&[4, 4]);
    let neighbour = rig.gang(1, None);
    let alone = rig.submit(spec(Shape { exclusive: true, ..shape(1, None) }));
    assert_eq!(rig.blocks(alone), "r2:1");
    let (other, fits_beside) = (rig.gang(3, None), rig.gang(1, None));
    assert_eq!(rig.blocks(other), "r1:3");
    assert_eq!(rig.reason(fits_beside), format!("the free nodes are in blocks that job {alone} has to itself"));

    rig.finish(other);
    let second = rig.submit(spec(Shape { exclusive: true, ..shape(1, None) }));
    assert_eq!(rig.state(second), JobState::Pending);
    rig.finish(neighbour);
    rig.finish(alone);
    assert_eq!(rig.blocks(second), "r2:1");
}

#[test]
fn node_lists_are_honoured_or_refused() {
    let place = |nodes, segment, nodelist: &str, exclude: &str| {
        let (mut rig, shape) =
            (Rig::new(&[4, 4]), Shape { nodelist: names(nodelist), exclude: names(exclude), ..shape(nodes, segment) });
        check_possible(&shape, Capacity::default().follow(&rig.bench.state))?;
        let job = rig.submit(spec(shape));
        Ok::<_, String>(rig.nodes(job))
    };
    assert_eq!(place(3, None, "r2t04", "r2t01").unwrap(), "r2t[02-04]");
    assert_eq!(place(4, Some(2), "r1t03,r2t03", "").unwrap(), "r1t[01,03],r2t[01,03]");
    assert_eq!(place(2, None, "r1t04,r2t[02-04]", "r2t02").unwrap(), "r2t[03-04]");
    assert!(place(2, None, "r1t01,r2t01", "").unwrap_err().contains("2 nodes within 1 block, from --nodelist"));
    assert!(place(2, None, "r1t01,r2t01", "").unwrap_err().contains("(--segment 1 lets it"));
    assert_eq!(place(2, Some(1), "r1t01,r2t01", "").unwrap(), "r1t01,r2t01");
    assert!(!place(8, None, "", "r1t01").unwrap_err().contains("--segment 1"));
    assert!(place(1, None, "r3t01", "").unwrap_err().contains("there is no node r3t01"));
    assert!(place(2, None, "r1t01", "r1t01").unwrap_err().contains("in both"));
}

#[test]
fn channels_can_be_per_segment_and_a_domain_with_none_is_passed_over() {
    let mut rig = Rig::new(&[6]);
    let job = rig.submit(spec(Shape { channel_per_segment: true, ..shape(6, Some(2)) }));
    let channels: Vec<_> =
        rig.bench.job(job).attempt().unwrap().members.iter().map(|member| member.channel.0).collect();
    assert_eq!(channels, [1, 1, 2, 2, 3, 3]);

    let mut rig = Rig::new(&[]);
    for (node, block) in [("a", "r1"), ("b", "r2")] {
        let mut tray = tray(node, block);
        std::sync::Arc::make_mut(&mut tray.inventory).imex_channels = 2;
        rig.bench.must(Command::Register(tray));
    }
    let jobs = [0; 3].map(|_| rig.submit(with_gpus(1, shape(1, None))));
    assert_eq!([rig.nodes(jobs[0]), rig.nodes(jobs[1])], ["a", "b"]);
    assert!(rig.reason(jobs[2]).starts_with("waiting for a free IMEX channel"));
}

#[test]
fn aggregates_keep_a_large_job_in_aligned_blocks() {
    let mut rig = Rig::new(&[2; 4]);
    let blocks: String = (1..=4).map(|rack| format!("BlockName=r{rack} Nodes=r{rack}t[01-02]\n")).collect();
    rig.bench.lay_out(&(blocks + "BlockSizes=2,4"), "");
    let [first, _] = ["r1t01", "r4t01"].map(|node| rig.submit(spec(Shape { nodelist: names(node), ..shape(1, None) })));
    let job = rig.gang(4, None);
    assert!(rig.reason(job).contains("4 nodes within one aggregate of 2 blocks"));
    assert_eq!(rig.why(job).would_start_with_segment, Some(2));
    rig.finish(first);
    assert_eq!(rig.blocks(job), "r1:2 r2:2");
}

/// Racks 1, 3 and 5 are below one spine, and 2, 4 and 6 below the other.
const FABRIC: &str = "
- topology: racks
  block:
    block_sizes: [2]
    blocks: [{block: r1, nodes: 'r1t[01-02]'}, {block: r2, nodes: 'r2t[01-02]'}, {block: r3, nodes: 'r3t[01-02]'},
             {block: r4, nodes: 'r4t[01-02]'}, {block: r5, nodes: 'r5t[01-02]'}, {block: r6, nodes: 'r6t[01-02]'}]
- topology: fabric
  tree:
    switches:
      - {switch: core, children: 'odd,even'}
      - {switch: odd, children: 'leaf[1,3]'}
      - {switch: even, children: leaf2}
      - {switch: leaf1, nodes: 'r1t[01-02]'}
      - {switch: leaf3, nodes: 'r[3,5]t[01-02]'}
      - {switch: leaf2, nodes: 'r[2,4,6]t[01-02]'}
- topology: none
  flat: true
";
const PARTITIONS: &str = "[partitions.gpu]\n[partitions.net]\ntopology = 'fabric'\n[partitions.admin]\ntopology = 'none'\nnodes = 'r[1-3]t01'";

fn on_fabric(partition: &str, shapes: &[Shape]) -> Result<Vec<String>, String> {
    let mut rig = Rig::new(&[2; 6]);
    rig.bench.lay_out(FABRIC, PARTITIONS);
    let start = |shape: &Shape| {
        let shape = Shape { partition: Some(partition.into()), ..shape.clone() };
        check_possible(&shape, Capacity::default().follow(&rig.bench.state))?;
        let job = rig.submit(spec(shape));
        Ok(rig.blocks(job))
    };
    shapes.iter().map(start).collect()
}

#[test]
fn a_jobs_blocks_are_near_each_other_and_ranked_in_the_fabrics_order() {
    assert_eq!(on_fabric("gpu", &[shape(4, Some(2)), shape(6, Some(2))]).unwrap(), ["r3:2 r5:2", "r2:2 r4:2 r6:2"]);
    assert_eq!(on_fabric("gpu", &[shape(12, Some(2))]).unwrap(), ["r1:2 r3:2 r5:2 r2:2 r4:2 r6:2"]);
}

#[test]
fn a_tree_takes_the_lowest_switch_that_holds_the_job() {
    let placed = on_fabric("net", &[shape(3, None), shape(5, None), shape(3, None)]).unwrap();
    assert_eq!(placed, ["r3:2 r5:1", "r2:2 r4:2 r6:1", "r1:2 r5:1"]);
    assert!(on_fabric("net", &[shape(2, Some(2))]).unwrap_err().contains("--segment needs blocks"));
}

#[test]
fn a_partition_has_only_its_own_nodes() {
    assert_eq!(on_fabric("admin", &[shape(3, None)]).unwrap(), ["r1:1 r2:1 r3:1"]);
    assert_eq!(on_fabric("admin", &[shape(4, None)]).unwrap_err(), "the job needs 4 nodes, and partition admin has 3");
    assert_eq!(
        on_fabric("debug", &[shape(1, None)]).unwrap_err(),
        "there is no partition debug; there are gpu, net, admin"
    );
}

#[test]
fn a_node_in_no_block_takes_only_what_fits_nowhere_else() {
    let mut rig = Rig::new(&[4]);
    rig.bench.lay_out("BlockName=a Nodes=r1t[03-04]", "");
    let jobs = [1, 2, 1, 1].map(|nodes| rig.timed(nodes, 10));
    assert_eq!(rig.state(jobs[1]), JobState::Pending);
    assert_eq!([0, 2, 3].map(|i| rig.nodes(jobs[i])), ["r1t03", "r1t04", "r1t01"]);
}

#[test]
fn capacity_and_fragility_follow_the_trays_that_are_down() {
    let mut rig = Rig::new(&[18; 4]);
    let fragile = |rig: &Rig, size| fragility(&shape(size, Some(size)), Capacity::default().follow(&rig.bench.state));
    assert!(fragile(&rig, 18).unwrap().contains("every node of a block") && fragile(&rig, 9).is_none());
    rig.bench.control_nodes("r[1-3]t01", NodeAction::Drain).unwrap();
    let warning = "--segment 18 is fragile here: with 3 nodes out of service, 1 of 4 such segments are left; --segment 16 is safer";
    assert_eq!(fragile(&rig, 18).unwrap(), warning);
    assert!(fragile(&rig, 9).is_some() && [2, 4, 8, 16].iter().all(|size| fragile(&rig, *size).is_none()));

    let forecast = Scheduler::rehearse(&rig.bench.state, rig.bench.now);
    let fits = [16, 18, 24]
        .map(|size| forecast.survey(None, Some(size)).unwrap().segments[0])
        .map(|fit| (fit.fit, fit.stranded));
    assert_eq!(fits, [(4, 5), (1, 51), (2, 21)]);
}

#[test]
fn a_kept_verdict_ends_when_the_nodes_change() {
    let (mut rig, mut admission) = (Rig::new(&[18; 4]), Admission::default());
    let mut judge = |rig: &Rig| [shape(73, None), shape(9, Some(9))].map(|one| admission.judge(&rig.bench.state, &one));
    let [too_large, halves] = judge(&rig);
    assert!(too_large.possible.is_err() && halves.fragility.is_none());
    rig.bench.control_nodes("r[1-3]t01", NodeAction::Drain).unwrap();
    assert!(judge(&rig)[1].fragility.is_some());
    rig.bench.must(Command::Register(tray("r5t01", "r5")));
    assert_eq!(judge(&rig)[0].possible, Ok(()));
}

#[test]
fn another_partitions_large_block_does_not_forbid_wide_segments() {
    let mut rig = Rig::new(&[2, 2, 4]);
    let blocks =
        "BlockName=a Nodes=r1t[01-02]\nBlockName=b Nodes=r2t[01-02]\nBlockName=cpu Nodes=r3t[01-04]\nBlockSizes=2";
    rig.bench.lay_out(blocks, "partitions.gpu.nodes = 'r[1-2]t[01-02]'");
    let job = rig.gang(4, Some(4));
    assert_eq!(rig.blocks(job), "a:2 b:2");
}

#[test]
fn wide_segments_find_room_for_required_nodes() {
    for (nodes, segment, nodelist) in [(96, 48, "r[1-8]t01"), (128, 64, "r[1-8]t[01-15]")] {
        let mut rig = Rig::new(&[18; 16]);
        rig.bench.lay_out(
            &(1..=16).map(|rack| format!("BlockName=r{rack} Nodes=r{rack}t[01-18]\n")).collect::<String>(),
            "",
        );
        let job = rig.submit(spec(Shape { nodelist: names(nodelist), ..shape(nodes, Some(segment)) }));
        assert_eq!(rig.state(job), JobState::Running);
    }
}

#[test]
fn an_exclusive_job_keeps_its_block_when_its_partition_goes() {
    let mut rig = Rig::new(&[2]);
    rig.bench.lay_out("BlockName=a Nodes=r1t[01-02]", "[partitions.x]");
    rig.submit(spec(Shape { exclusive: true, partition: Some("x".into()), ..shape(1, None) }));
    rig.bench.lay_out("BlockName=a Nodes=r1t[01-02]", "");
    let other = rig.gang(1, None);
    assert_eq!(rig.state(other), JobState::Pending);
}

#[test]
fn a_segment_waits_for_the_rest_of_a_rack_to_register() {
    let mut rig = Rig::new(&[]);
    let register = |rig: &mut Rig, rack: &str, slots: [u32; 2]| {
        for slot in slots {
            let mut register = tray(&format!("{rack}t{slot:02}"), rack);
            std::sync::Arc::make_mut(&mut register.inventory).fabric =
                Some(Fabric { cluster_uuid: rack.into(), clique: 1 });
            rig.bench.must(Command::Register(register));
        }
        rig.settle();
    };
    register(&mut rig, "r1", [1, 2]);
    register(&mut rig, "r2", [1, 2]);
    let refusal = check_possible(&shape(4, Some(4)), Capacity::default().follow(&rig.bench.state)).unwrap_err();
    assert!(refusal.contains("no block has so many yet"), "{refusal}");
    let job = rig.gang(4, Some(4));
    assert_eq!(rig.state(job), JobState::Pending);
    assert!(rig.reason(job).contains("no block has so many yet"), "{}", rig.reason(job));

    register(&mut rig, "r2", [3, 4]);
    assert_eq!(rig.blocks(job), "r2:4");
}
