//! Jobs with several roles.

use std::collections::BTreeSet;

use rackem_state::bench::*;
use rackem_state::*;

use crate::rig::*;

fn serving() -> JobSpec {
    let mut spec =
        spec_of_roles(&[("prefill", shape(2, Some(1))), ("decode", shape(4, Some(4))), ("client", no_gpus(1))]);
    spec.roles[..2].iter_mut().for_each(|role| role.sidecar = true);
    in_one_block(&[0, 1], spec)
}

#[test]
fn roles_share_a_block_and_a_channel_and_one_with_no_gpus_takes_no_tray() {
    let mut rig = Rig::new(&[6, 6]);
    rig.submit(spec(Shape { nodelist: names("r1t01"), ..shape(1, None) }));
    let job = rig.admit(serving(), &[]).unwrap();
    assert_eq!((rig.state(job), rig.blocks(job)), (JobState::Running, "r2:7".into()));
    let members = rig.bench.job(job).attempt().unwrap().members.clone();
    assert_eq!(BTreeSet::from_iter(members.iter().map(|member| member.channel)).len(), 1);
    let (host, rider) = (&members[0], &members[6]);
    assert_eq!((&rider.node, rider.resources.gpus.count()), (&host.node, 0));
    assert_eq!((rider.resources.cpus, host.resources.cpus), (1, 143));

    // Only the client ever succeeds.
    rig.finish(job);
    assert_eq!(rig.state(job), JobState::Completed);
    assert!(rig.bench.state.nodes().skip(1).all(|node| node.holds.is_empty()));
}

#[test]
fn a_role_with_no_gpus_that_wants_most_of_a_tray_is_placed() {
    let mut rig = Rig::new(&[3]);
    let greedy = Shape { ask: Ask { cpus: Some(100), ..no_gpus(1).ask }, ..no_gpus(1) };
    let job = rig.admit(spec_of_roles(&[("train", shape(2, None)), ("data", greedy)]), &[]).unwrap();
    assert_eq!(rig.nodes(job), "r1t[01-03]");
}

#[test]
fn the_role_that_does_not_fit_is_named() {
    let mut rig = Rig::new(&[6, 6]);
    let too_wide = in_one_block(&[0, 1], spec_of_roles(&[("a", shape(4, None)), ("b", shape(3, None))]));
    let refusal = rig.admit(too_wide, &[]).unwrap_err();
    assert!(refusal.contains("for the role b, in one block with the 4 nodes of a"), "{refusal}");
    let refusal = rig.admit(spec_of_roles(&[("a", shape(1, None)), ("b", shape(13, None))]), &[]).unwrap_err();
    assert!(refusal.starts_with("role b: the job needs 13 nodes"), "{refusal}");

    rig.gang(3, None);
    let job = rig.admit(spec_of_roles(&[("a", shape(4, Some(4))), ("b", shape(4, Some(4)))]), &[]).unwrap();
    let expected = "waiting for resources: needs 1 segment of 4 nodes for the role b, beside the 4 nodes of a; \
        free: 6 in r2, 3 in r1";
    assert_eq!(rig.reason(job), expected);
}

#[test]
fn roles_preempt_together_and_are_charged_as_one_job() {
    let mut rig = Rig::shared(&[4, 4], "");
    let victims = [0; 2].map(|_| rig.lease("b", 4, 0));
    let roles = spec_of_roles(&[("a", shape(3, Some(3))), ("b", with_gpus(1, shape(4, Some(4))).shape)]);
    let job = rig.submit(JobSpec { account: Some("a".into()), ..roles });
    assert_eq!((rig.state(job), rig.victims()), (JobState::Running, victims.into()));
    assert_eq!(rig.bench.state.ledger(rig.bench.now).rate("a").used, 16);
}

#[test]
fn a_gang_of_roles_restarts_in_place_on_its_spare() {
    let mut rig = Rig::new(&[8]);
    let job = rig.admit(spec_of_roles(&[("a", shape(2, Some(2))), ("b", shape(3, Some(3)))]), &[1, 0]).unwrap();
    let before = rig.bench.job(job).attempt().unwrap().clone();
    rig.sicken(before.members[1].node.as_str(), true);
    let after = rig.bench.job(job).attempt().unwrap();
    let mut expected = Vec::from_iter(before.members.iter().map(|member| &member.node));
    expected[1] = &before.spares[0].node;
    assert_eq!((after.number, Vec::from_iter(after.members.iter().map(|member| &member.node))), (2, expected));
    assert_eq!(after.spares.len(), 1);
}

#[test]
fn riders_take_their_hosts_nodes_in_turn_and_a_slice_has_those_on_its_own() {
    let rider = |nodes| Shape { rides: true, ..no_gpus(nodes) };
    let roles = [("a", shape(2, None)), ("x", rider(3)), ("b", shape(2, None)), ("y", rider(3))];
    let mut spec = spec_of_roles(&roles);
    spec.roles.iter_mut().for_each(|role| role.recovery.restart = Restart::Segment);
    let place = |(role, rank)| Place { role: RoleId(role), rank };
    let riders = [(1, 0), (1, 1), (1, 2), (3, 0), (3, 1), (3, 2)].map(place);
    assert_eq!(riders.map(|rider| spec.host_of(rider)), [(0, 0), (0, 1), (2, 0), (2, 1), (0, 0), (0, 1)].map(place));
    let mut rig = Rig::new(&[4]);
    let job = rig.submit(spec.clone());
    let places = |first| spec.places_of(&rig.bench.job(job).slice_at(place(first)).unwrap());
    assert_eq!(places((0, 0)), [(0, 0), (0, 1), (1, 0), (1, 1), (3, 1), (3, 2)].map(place));
    assert_eq!(places((2, 0)), [(2, 0), (2, 1), (1, 2), (3, 0)].map(place));
}
