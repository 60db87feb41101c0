//! What users, operators, trays and controllers do in a history, and how its faults end.

use rackem_lifecycle::{Repaired, repair_order};
use rackem_scheduler::{Admission, Application};
use rackem_state::bench::*;
use rackem_state::command::{Action, CheckNodes, ControlJob, JobAction, NodeAction};
use rackem_state::*;

use super::judge;
use super::world::{Check, TEAMS, World};
use crate::rig::{resizing, restarting, with_gpus};

/// One event, and all that the planner makes of it. The leader may stumble on the way.
pub fn take_one(world: &mut World) {
    happen(world);
    if world.one_in(5) {
        stumble(world);
    }
    world.settle();
    judge::a_snapshot(world.state());
}

fn happen(world: &mut World) {
    let tray = world.any_tray();
    match world.below(32) {
        0..=6 => submit_gang(world),
        7 | 8 => {
            let Some(job) = any_job(world) else { return };
            world.tell(format_args!("job {job} has done its work"));
            world.rig.finished.insert(job);
        }
        9 => {
            let Some(job) = any_job(world) else { return };
            let action = world.pick(&[JobAction::Cancel, JobAction::Cancel, JobAction::Requeue]);
            world.tell(format_args!("{action:?} job {job}"));
            // It may be in no state for that.
            let _ = as_operator(world, Action::ControlJob(ControlJob { job, action }));
        }
        10 | 11 => {
            let odds = world.pick(&[1, 2, 4]);
            let nodes = Vec::from_iter(world.trays().into_iter().filter(|own| *own == tray || world.one_in(odds)));
            world.tell(format_args!("check {nodes:?}"));
            // Too many may be in progress.
            let _ = as_operator(world, Action::CheckNodes(CheckNodes { nodes }));
        }
        12 => {
            world.tell(format_args!("{tray} falls silent"));
            world.rig.silent.insert(tray);
        }
        13 => {
            world.tell(format_args!("every tray answers"));
            world.rig.silent.clear();
        }
        14 => reboot(world, &tray),
        15 => {
            let fatal = world.one_in(2);
            world.tell(format_args!("{tray} has a trouble, fatal: {fatal}"));
            world.rig.troubles.insert(tray, vec![Trouble { check: "xid".into(), fatal, message: "Xid 79".into() }]);
        }
        16 | 17 => repair_trays(world),
        18 => {
            let action = world.pick(&[NodeAction::Drain, NodeAction::DrainNow]);
            control(world, &tray, action);
        }
        19 => {
            let drained = world.state().nodes().find(|node| node.drain.is_some()).map(|node| node.name.clone());
            control(world, &drained.unwrap_or(tray), NodeAction::Resume);
        }
        20 | 21 => {
            let faults = [Check::CannotRun, Check::FailsEverywhere, Check::HangsEverywhere];
            world.check =
                if world.check == Check::Works && world.one_in(2) { world.pick(&faults) } else { Check::Works };
            world.tell(format_args!("the check now: {:?}", world.check));
        }
        22 => {
            world.tell(format_args!("a failover"));
            world.fail_over();
        }
        _ => {
            let step = world.pick(&[1, 4, 9, 30]);
            (0..=world.below(5)).for_each(|_| world.pass(step));
        }
    }
}

/// Some plans take effect, and the next is lost, or is logged only after another event.
fn stumble(world: &mut World) {
    world.rig.bench.wait(Span::secs(1));
    for _ in 0..world.below(6) {
        let commands = world.plan();
        world.log_fresh(commands);
    }
    let commands = world.plan();
    match world.below(3) {
        0 => {
            world.tell(format_args!("a plan is lost with its leader"));
            world.fail_over();
        }
        1 => {
            world.tell(format_args!("a plan is lost"));
            world.rig.planner.doubt();
        }
        _ => {
            world.tell(format_args!("a plan is overtaken"));
            overtake(world);
            // What has gone stale is refused.
            world.log(commands);
        }
    }
}

fn overtake(world: &mut World) {
    let (tray, job) = (world.any_tray(), any_job(world));
    match (world.below(3), job) {
        (0, Some(job)) => _ = as_operator(world, Action::ControlJob(ControlJob { job, action: JobAction::Cancel })),
        (1, _) => control(world, &tray, NodeAction::Drain),
        _ => _ = as_operator(world, Action::CheckNodes(CheckNodes { nodes: world.trays() })),
    }
}

fn as_operator(world: &mut World, action: Action) -> Result<Reply, Refusal> {
    world.rig.bench.call(caller("operator", Role::Operator), action)
}

fn any_job(world: &mut World) -> Option<JobId> {
    let jobs = Vec::from_iter(world.state().jobs().filter(|job| !job.state.is_finished()).map(|job| job.id));
    (!jobs.is_empty()).then(|| world.pick(&jobs))
}

fn submit_gang(world: &mut World) {
    let segment = 1 + world.below(3);
    let nodes = segment * (1 + world.below(2));
    let plain = with_gpus(world.pick(&[4, 4, 4, 2]), shape(nodes, Some(segment)));
    let most = nodes + 2 * segment;
    let mut spec = match world.below(10) {
        0 => restarting(Restart::Segment, plain),
        1 => restarting(Restart::Node, plain),
        2 => resizing(Some(Resize::Live), most, plain),
        3 => resizing(world.pick(&[Some(Resize::Restart), None]), most, plain),
        4 => restarting(Restart::Segment, resizing(Some(Resize::Live), most, plain)),
        _ => plain,
    };
    spec.check_first = world.one_in(3);
    spec.retry.failure = world.one_in(3);
    spec.requeue = !world.one_in(8);
    spec.time_limit = world.one_in(4).then_some(Span::minutes(2));
    if world.has_budgets {
        spec.account = Some(world.pick(&TEAMS).into());
        spec.min_runtime = world.pick(&[None, Some(0), Some(10), Some(60)]).map(Span::secs);
    }
    let (user, spares) = (caller(world.pick(&["ada", "bo", "cy"]), Role::User), [u32::from(world.one_in(4))]);
    // Not every mix of options is allowed, and not every shape fits.
    let admitted = Admission::default().admit(world.state(), &user, spec, Application::New { spares: &spares });
    let Ok(admitted) = admitted else { return };
    let job = world.rig.bench.call(user, submit(admitted.spec)).unwrap().job.unwrap();
    let has_bug = world.one_in(6);
    world.rig.crashing.extend(has_bug.then_some(job));
    world.tell(format_args!("job {job}, with a bug: {has_bug}, {:?}", world.rig.bench.job(job).spec));
}

fn control(world: &mut World, tray: &NodeName, action: NodeAction) {
    world.tell(format_args!("{action:?} {tray}"));
    if action != NodeAction::Resume {
        world.harmed_at.insert(tray.clone(), world.now());
    }
    world.rig.bench.control_nodes(tray.as_str(), action).unwrap();
}

fn reboot(world: &mut World, tray: &NodeName) {
    world.tell(format_args!("{tray} reboots"));
    let boot_id = format!("boot {}", world.below(u32::MAX));
    world.boot_ids.insert(tray.clone(), boot_id);
    world.harmed_at.insert(tray.clone(), world.now());
}

/// Each tray that has been told to runs its hook, which may fail, or leave a bad tray as it was.
fn repair_trays(world: &mut World) {
    for (tray, order) in repair_orders(world) {
        let failure = world.one_in(6).then(|| "the hook failed".to_owned());
        let cures = failure.is_none() && runs_hook(world, &tray) && world.one_in(2);
        world.tell(format_args!("{tray} is repaired: {failure:?}, and is cured: {cures}"));
        if failure.is_none() {
            world.rig.troubles.remove(&tray);
        }
        if cures {
            world.bad.remove(&tray);
            reboot(world, &tray);
        }
        world.rig.repaired.insert(tray, Repaired { order, failure });
    }
}

/// After a resume it is told only to check itself.
fn runs_hook(world: &World, tray: &NodeName) -> bool {
    world.rig.bench.node(tray.as_str()).repair.as_ref().is_some_and(|repair| !repair.only_check)
}

fn repair_orders(world: &World) -> Vec<(NodeName, u64)> {
    let orders = world.state().nodes().filter_map(|node| Some((node.name.clone(), repair_order(node)?.number)));
    orders.filter(|(tray, order)| world.rig.repaired.get(tray).is_none_or(|done| done.order != *order)).collect()
}

/// An operator does only what the product asks of one, since a resume would wipe the marks that are to be judged.
fn attend(world: &mut World) {
    let state = world.state().clone();
    for node in state.nodes() {
        let phase = node.repair.as_ref().map(|repair| repair.phase);
        if node.drain.is_some() || matches!(phase, Some(Phase::NeedsPerson | Phase::Quarantined)) {
            control(world, &node.name, NodeAction::Resume);
        }
    }
    for job in state.jobs().filter(|job| job.hold_reason.is_some()) {
        as_operator(world, Action::ControlJob(ControlJob { job: job.id, action: JobAction::Release })).unwrap();
    }
    for (tray, order) in repair_orders(world) {
        if runs_hook(world, &tray) {
            world.bad.remove(&tray);
        }
        world.rig.repaired.insert(tray, Repaired { order, failure: None });
    }
}

/// Gives the cluster up to two hours to come to rest, and then has every tray tested, which ends the marks of suspect blocks.
pub fn end_faults(world: &mut World) {
    world.tell(format_args!("the faults end"));
    (world.rig.silent, world.rig.troubles, world.rig.crashing) = Default::default();
    (world.check, world.longest_test) = (Check::Works, 0);
    world.rig.finished.extend((1..=world.state().last_job().0).map(JobId));
    // For a while the bad trays are the only fault, and a repair cures them.
    for _ in 0..4 {
        attend(world);
        world.pass(30);
    }
    // A search must not be left with failures of trays that have mended themselves.
    for _ in 0..60 {
        if judge::open(world.state()).next().is_some() {
            world.pass(30);
        }
    }
    world.bad.clear();
    come_to_rest(world);
    as_operator(world, Action::CheckNodes(CheckNodes { nodes: world.trays() })).unwrap();
    world.settle();
}

fn come_to_rest(world: &mut World) {
    for _ in 0..240 {
        attend(world);
        world.pass(30);
        if judge::leftovers(world).is_empty() {
            return;
        }
    }
    panic!("two hours after the faults have ended: {:?}", judge::leftovers(world));
}
