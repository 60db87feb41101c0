//! The ways in which options' values are written. A `(flag)` in the .proto files names one of these.

use jiff::ZonedDateTime;
use rackem_text::binding::{CpuBinding, MemoryBinding};
use rackem_text::moment::Tense;
use rackem_text::{Error, Span, container, excerpt};
use rackem_topology::hostlist;

use crate::api::moment::When;
use crate::api::{Moment, NotifyOn, RequeueOn, Resize, Restart, Variable, Warning};
use crate::submission::wire_duration;

pub(super) use rackem_text::gpu_type::parse as gpu_type;
pub(super) use rackem_text::quantity::{parse_bandwidth as bandwidth, parse_size as size};

fn bad(text: &str, expected: &str) -> Error {
    Error(format!("{:?} is not {expected}", excerpt(text, 40)))
}

pub(super) fn flag(text: &str) -> Result<bool, Error> {
    text.to_lowercase().parse().map_err(|_| bad(text, "true or false"))
}

pub(super) fn topo(text: &str) -> Result<bool, Error> {
    if text.eq_ignore_ascii_case("topo") { Ok(true) } else { Err(bad(text, "topo, which is its only value")) }
}

pub(super) fn number(text: &str) -> Result<u32, Error> {
    text.parse().map_err(|_| bad(text, "a whole number from 0 to 4294967295"))
}

pub(super) fn positive(text: &str) -> Result<u32, Error> {
    text.parse().ok().filter(|number| *number > 0).ok_or_else(|| bad(text, "a whole number from 1 to 4294967295"))
}

/// `N`, or `MIN-MAX`.
pub(super) fn range(text: &str) -> Result<(u32, Option<u32>), Error> {
    let Some((low, high)) = text.split_once('-').filter(|(low, _)| !low.is_empty()) else {
        return Ok((positive(text)?, None));
    };
    let ends = positive(low.trim()).ok().zip(positive(high.trim()).ok()).filter(|(low, high)| low <= high);
    let (low, high) = ends.ok_or_else(|| bad(text, "a range of whole numbers, the smaller first, such as 4-16"))?;
    Ok((low, (high > low).then_some(high)))
}

pub(super) fn restart(text: &str) -> Result<i32, Error> {
    let known = Restart::from_str_name(&format!("RESTART_{}", text.trim().to_uppercase()));
    known.filter(|what| *what != Restart::Unspecified).map(i32::from).ok_or_else(|| bad(text, "gang, segment or node"))
}

pub(super) fn resize(text: &str) -> Result<i32, Error> {
    let known = Resize::from_str_name(&format!("RESIZE_{}", text.trim().to_uppercase()));
    known.filter(|how| *how != Resize::Unspecified).map(i32::from).ok_or_else(|| bad(text, "restart or live"))
}

pub(super) fn statuses(text: &str) -> Result<String, Error> {
    text.parse::<rackem_text::statuses::ExitStatuses>().map(|statuses| statuses.to_string())
}

pub(super) fn signed(text: &str) -> Result<i32, Error> {
    text.parse().map_err(|_| bad(text, "a whole number from -2147483648 to 2147483647"))
}

pub(super) fn text(text: &str) -> Result<String, Error> {
    Ok(text.to_owned())
}

pub(super) fn duration(text: &str) -> Result<prost_types::Duration, Error> {
    text.parse::<Span>().map(|span| wire_duration(span.into()))
}

/// Also takes Slurm's forms. Zero stands for no limit.
pub fn time_limit(text: &str) -> Result<prost_types::Duration, Error> {
    Span::parse_time_limit(text).map(|limit| wire_duration(limit.unwrap_or_default().into()))
}

pub(super) fn warning(text: &str) -> Result<Warning, Error> {
    let (signal, lead) = rackem_text::signal::parse_warning(text)?;
    Ok(Warning { signal, lead: Some(wire_duration(lead.into())), script: false })
}

/// A time to come, by this host's clock and time zone.
pub fn moment(text: &str) -> Result<Moment, Error> {
    let now = ZonedDateTime::now();
    let when = match rackem_text::moment::parse(text, Tense::Future, &now)? {
        rackem_text::moment::Moment::After(span) => When::After(wire_duration(span.into())),
        fixed => {
            let at = fixed.resolve(now.timestamp());
            When::At(prost_types::Timestamp { seconds: at.as_second(), nanos: at.subsec_nanosecond() })
        }
    };
    Ok(Moment { when: Some(when) })
}

pub(super) fn faults(text: &str) -> Result<Vec<i32>, Error> {
    let fault = |word: &str| {
        let known = RequeueOn::from_str_name(&format!("REQUEUE_ON_{}", word.trim().to_uppercase()));
        known.filter(|fault| *fault != RequeueOn::Unspecified).ok_or_else(|| bad(word, "failure, timeout or stall"))
    };
    text.split(',').map(|word| fault(word).map(i32::from)).collect()
}

/// What a job's owner is to be told of, with commas between them.
pub(super) fn occasions(text: &str) -> Result<Vec<i32>, Error> {
    const KNOWN: &str = "begin, end, fail, requeue, preempt, stall, time_limit, time_limit_90, time_limit_80, \
        time_limit_50, invalid_depend or array_tasks";
    let occasion = |word: &str| {
        let known = NotifyOn::from_str_name(&format!("NOTIFY_ON_{}", word.trim().to_uppercase().replace('-', "_")));
        known.filter(|occasion| *occasion != NotifyOn::Unspecified).ok_or_else(|| bad(word, KNOWN))
    };
    text.split(',').map(|word| occasion(word).map(i32::from)).collect()
}

/// Checks a hostlist, unless it names blocks or switches, which only a topology can.
pub fn hosts(text: &str) -> Result<String, Error> {
    match text.contains('{') || !hostlist::nodes(text).map_err(|error| Error(error.0))?.is_empty() {
        true => Ok(text.to_owned()),
        false => Err(Error("the hostlist names no node".into())),
    }
}

/// Scripts pass an empty list when they have nothing to exclude.
pub(super) fn hosts_or_none(text: &str) -> Result<String, Error> {
    if text.trim().is_empty() { Ok(String::new()) } else { hosts(text) }
}

pub(super) fn constraint(text: &str) -> Result<String, Error> {
    text.parse::<rackem_text::features::Constraint>().map(|constraint| constraint.to_string())
}

pub(super) fn array(text: &str) -> Result<String, Error> {
    text.parse::<rackem_text::array::Array>().map(|_| text.to_owned())
}

pub(super) fn dependency(text: &str) -> Result<String, Error> {
    text.parse::<rackem_text::dependency::Dependency>().map(|_| text.to_owned())
}

/// A relative path starts from this process's folder.
pub(super) fn folder(text: &str) -> Result<String, Error> {
    crate::submission::absolute(text.as_ref()).map_err(Error)
}

/// The name of an output file, with `%j` and the like.
pub fn pattern(text: &str) -> Result<String, Error> {
    rackem_text::pattern::check(text).map(|()| text.to_owned())
}

/// `NAME=VALUE`.
pub fn variable(text: &str) -> Result<Variable, Error> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or(Error("write NAME=VALUE".into()))?;
    Ok(Variable { name: name.into(), value: value.into() })
}

pub(super) fn variables(text: &str) -> Result<[Variable; 1], Error> {
    variable(text).map(|variable| [variable])
}

pub(super) fn image(text: &str) -> Result<String, Error> {
    container::image(text).map(|_| text.to_owned())
}

pub(super) fn container_name(text: &str) -> Result<String, Error> {
    container::name(text).map(|_| text.to_owned())
}

pub(super) fn cpu_binding(text: &str) -> Result<String, Error> {
    text.parse::<CpuBinding>().map(|_| text.to_owned())
}

pub(super) fn memory_binding(text: &str) -> Result<String, Error> {
    text.parse::<MemoryBinding>().map(|_| text.to_owned())
}

/// Scripts that build a list leave stray commas.
pub(super) fn names(text: &str) -> Result<Vec<String>, Error> {
    Ok(text.split(',').filter(|item| !item.is_empty()).map(String::from).collect())
}

pub(super) fn mounts(text: &str) -> Result<Vec<String>, Error> {
    names(text)?.into_iter().map(|entry| container::mount(&entry).map(drop).map(|()| entry)).collect()
}
