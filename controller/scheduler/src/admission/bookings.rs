//! Keeps a job that gives `--reservation` to that booking's nodes and to its start.

use rackem_state::{JobSpec, State};
use rackem_text::{count, excerpt};

/// The job's account must be settled. `user` is that of a new job. Gives a warning if its range of sizes is cut.
pub fn confine(state: &State, user: Option<&str>, spec: &mut JobSpec) -> Result<Option<String>, String> {
    let Some(asked) = &spec.reservation else { return Ok(None) };
    let booking = state.booking(asked).ok_or_else(|| {
        format!("there is no reservation {}; `rackem reservation list` shows those there are", excerpt(asked, 80))
    })?;
    let (label, shape) = (booking.label(), &mut spec.shape);
    if booking.is_maintenance() {
        return Err(format!("the reservation {label} is for maintenance, and takes no job"));
    }
    if let Some(user) = user.filter(|user| !booking.users.is_empty() && !booking.names_user(user)) {
        let users = excerpt(&booking.users.join(", "), 200);
        return Err(format!("the reservation {label} is for {users}, and not for {user}"));
    }
    if let Some(account) = booking.account.as_ref().filter(|_| !booking.suits_account(spec.account.as_deref())) {
        return Err(format!("the reservation {label} is for the account {account}, which --account must name"));
    }
    if let Some(outside) = shape.nodelist.iter().find(|node| !booking.has(node)) {
        return Err(format!("{outside} is not in the reservation {label}"));
    }
    let needed = count(shape.nodes, "node");
    if shape.nodelist.is_empty() {
        shape.nodelist = booking.nodes.clone();
        shape.nodelist.retain(|node| shape.exclude.binary_search(node).is_err());
        if shape.nodelist.len() < shape.nodes as usize {
            return Err(format!("the job needs {needed}, and the reservation {label} has {}", shape.nodelist.len()));
        }
    }
    // The placer would take the rest from anywhere.
    if shape.nodelist.len() < shape.nodes as usize {
        return Err(format!("with --reservation, --nodelist must name at least the job's {needed}"));
    }
    let fits = shape.nodelist.len() as u32 / shape.step() * shape.step();
    let is_cut = shape.most.is_some_and(|most| most > fits);
    let warning =
        is_cut.then(|| format!("in the reservation {label}, the job can have at most {}", count(fits, "node")));
    shape.most = shape.most.map(|most| most.min(fits)).filter(|most| *most > shape.nodes);
    if !shape.has_range() {
        spec.resize = None;
    }
    if spec.begin >= Some(booking.end) {
        return Err(format!("the reservation {label} is over before the job's --begin"));
    }
    spec.begin = spec.begin.max(Some(booking.start).filter(|start| *start > state.now()));
    spec.reservation = Some(label);
    Ok(warning)
}
