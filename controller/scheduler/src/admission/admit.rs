//! Resolves a job's defaults and makes every check, for `submit`, `update`, `place` and the simulator alike.

use rackem_state::{Caller, JobSpec, Restart, RuleAction, Shape, Span, State};
use rackem_text::excerpt;
use rackem_topology::hostlist;

use super::roles::settle_segments;
use super::{Admission, bookings, constraints, limits, roles, settle_account};
use crate::placement::about_role;

/// Why a specification comes to be judged.
#[derive(Debug, Clone, Copy)]
pub enum Application<'a> {
    /// It is as it was asked for: its shape does not count the spares yet, and a `time_limit` or a `fence_after` that
    /// is `None` takes the default, and one that is zero is none. `spares` are for each role, as far as the list goes.
    New { spares: &'a [u32] },
    /// A waiting job is changed. Only what changes is checked, so that a later rule does not keep it from being renamed.
    Changed {
        old: &'a JobSpec,
        /// The limits are the owner's, whoever makes the change.
        owner: &'a str,
        /// The change names its account, its lease or its time limit.
        recharges: bool,
        /// Only then does a job that has no account get its caller's.
        names_lease: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Admitted {
    pub spec: JobSpec,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rejection {
    /// No cluster would take it.
    Invalid(String),
    /// This cluster does not take it, as it is now.
    Unsuitable(String),
}

impl Rejection {
    pub fn into_message(self) -> String {
        let (Rejection::Invalid(message) | Rejection::Unsuitable(message)) = self;
        message
    }
}

impl Admission {
    pub fn admit(
        &mut self,
        state: &State,
        caller: &Caller,
        mut spec: JobSpec,
        application: Application,
    ) -> Result<Admitted, Rejection> {
        use Rejection::{Invalid, Unsuitable};
        let mut warnings = Vec::new();
        let (spares, recharges, is_replaced) = match application {
            Application::New { spares } => {
                resolve_defaults(state, &mut spec);
                warnings = settle_segments(&mut spec);
                (spares.to_vec(), true, true)
            }
            Application::Changed { old, recharges, .. } => {
                let spares = spec.shape.all_roles().iter().map(|role| role.spares).collect();
                (spares, recharges, spec.shape != old.shape || spec.account != old.account)
            }
        };
        if let Application::New { .. } = application {
            roles::settle_running_spares(&mut spec, self.capacity(state)).map_err(Unsuitable)?;
        }
        spec.validate().map_err(Invalid)?;
        if spec.check_first && state.config().group_checks.is_empty() && matches!(application, Application::New { .. })
        {
            return Err(Unsuitable("--check-first needs a group check, and this cluster has none".into()));
        }
        let named_account = spec.account.clone();
        if recharges {
            warnings.extend(settle_account(state, caller, &mut spec).map_err(Unsuitable)?);
        }
        if let Application::Changed { names_lease: false, .. } = application {
            spec.account.clone_from(&named_account);
        }
        if let Application::Changed { old, .. } = application
            && (is_replaced || spec.begin != old.begin)
            && spec.reservation.as_ref().is_some_and(|label| state.booking(label).is_some())
        {
            // An update logs only what it names, so confining the job again must change nothing.
            let mut confined = spec.clone();
            bookings::confine(state, None, &mut confined).map_err(Unsuitable)?;
            if confined != spec {
                return Err(Unsuitable("the job must keep to the nodes and the start of its reservation".into()));
            }
        }
        let (owner, old) = match application {
            Application::New { .. } => (caller.user.as_str(), None),
            Application::Changed { owner, old, .. } => (owner, Some(old)),
        };
        limits::check_open(state.config(), &spec, old).map_err(Unsuitable)?;
        state.check_partitions(&spec, owner, old).map_err(Unsuitable)?;
        if !is_replaced && spec.account == named_account {
            if old.is_some_and(|old| old.time_limit != spec.time_limit) {
                let rejections = limits::time_rule_messages(state.config(), &spec, owner, RuleAction::Reject);
                if !rejections.is_empty() {
                    return Err(Unsuitable(rejections.join(" ")));
                }
                warnings.extend(limits::time_rule_messages(state.config(), &spec, owner, RuleAction::Warn));
            }
            return Ok(Admitted { spec, warnings });
        }
        if spares.iter().any(|count| *count > 0) {
            spec.shape = roles::with_spares(&spec.shape.ranked(), &spares, self.capacity(state)).map_err(Unsuitable)?;
            spec.validate().map_err(Invalid)?;
        }
        if let Application::New { .. } = application {
            roles::seat_riders(&mut spec, self.capacity(state));
            warnings.extend(bookings::confine(state, Some(caller.user.as_str()), &mut spec).map_err(Unsuitable)?);
            spec.validate().map_err(Invalid)?;
        }
        state.config().check_rules(&spec, owner).map_err(Unsuitable)?;
        let verdict = self.judge(state, &spec.shape);
        verdict.possible.map_err(|why| Unsuitable(constraints::unmet(state, &spec.shape).unwrap_or(why)))?;
        if state.has_caps() {
            limits::check_gpus(state.config(), self.capacity(state), &spec, owner).map_err(Unsuitable)?;
        }
        warnings.extend(advice(state, &spec, owner));
        warnings.extend(verdict.fragility);
        Ok(Admitted { spec, warnings })
    }
}

fn resolve_defaults(state: &State, spec: &mut JobSpec) {
    let partition = state.config().partition(spec.shape.partition.as_deref());
    if let Some(partition) = partition {
        spec.shape.partition = Some(partition.name.clone());
    }
    let own = spec.shape.partition.clone();
    spec.shape = spec.shape.map_roles(|role| {
        let named = role.partition.as_deref().and_then(|name| Some(state.config().partition(Some(name))?.name.clone()));
        Shape { partition: named.or(role.partition.clone()).or(own.clone()), ..role.clone() }
    });
    let unless_zero = |span: Option<Span>| span.filter(|span| *span > Span::ZERO);
    spec.time_limit = unless_zero(spec.time_limit.or_else(|| limits::default_time(state.config(), spec, partition)));
    spec.fence_after = unless_zero(spec.fence_after.or(Some(state.policy().fence_after)));
}

fn advice(state: &State, spec: &JobSpec, owner: &str) -> Vec<String> {
    let warnings = state.config().rule_messages(spec, owner, RuleAction::Warn);
    let mut advice = Vec::from_iter(warnings.into_iter().map(String::from));
    let cap = state.policy().grace;
    if spec.grace > Some(cap) {
        advice.push(format!("the cluster caps the grace at {cap}"));
    }
    if spec.fence_after.is_some_and(|after| after < Span::secs(5)) {
        advice.push("with a fence of under 5s, a failover of the controllers can stop the job".into());
    }
    if spec.retry.stall && spec.stall_timeout(state.config()) == Span::ZERO {
        advice.push("--requeue-on stall does nothing with a stall timeout of 0".into());
    }
    if spec.retry.timeout && spec.time_limit.is_none() {
        advice.push("--requeue-on timeout does nothing with no time limit".into());
    }
    for role in spec.all_roles().filter(|role| role.recovery.restart == Restart::Segment) {
        if spec.roles.is_empty() && role.shape.pieces() == 1 && role.shape.most.is_none() {
            advice.push("--restart segment restarts the whole of a job that is one segment; see --segment".into());
        }
    }
    for role in spec.all_roles().filter(|role| !role.shape.adds_to_nodelist()) {
        let listed = role.shape.nodelist.len();
        if listed < role.shape.largest() as usize {
            let limit = format!("the job takes only from the {listed} nodes of --nodelist, so it grows no further");
            advice.push(about_role(&spec.shape, role.id, limit));
        }
    }
    let has_hosts = spec.has_worlds() && spec.shape.all_roles().iter().any(|role| role.ask.gpus != Some(0));
    for role in spec.all_roles().filter(|role| has_hosts && role.shape.ask.gpus == Some(0) && !role.shape.rides) {
        advice.push(format!(
            "the role {} takes nodes of its own: to share the others', it must ask for at most half of their CPUs and \
            memory, and for no named nodes, range or spares",
            role.name.unwrap_or_default()
        ));
    }
    let strangers = hostlist::compress(spec.shape.exclude.iter().filter(|name| state.node(name).is_none()));
    if !strangers.is_empty() {
        advice.push(format!("--exclude names {}, which the cluster does not have", excerpt(&strangers, 200)));
    }
    advice
}
