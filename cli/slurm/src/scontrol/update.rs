//! `scontrol update`.

use rackem_client::api::{NodeAction, UpdateJobRequest};
use rackem_text::{Span, excerpt};

use super::{Target, choose};
use crate::selection;
use crate::{client, exit_with, report, values, warn};
use rackem_console::exit::{Exit, Outcome};

const KEYS: &str = "JobId JobName Name Comment Priority Nice TimeLimit Partition Account ReqNodeList NodeList ExcNodeList \
    Dependency StartTime EligibleTime ArrayTaskThrottle NodeName State Reason";

pub async fn run(words: &[String]) -> Outcome {
    let mut settings = Vec::new();
    for word in words {
        let (key, value) =
            word.split_once('=').ok_or_else(|| Exit::bad_input(format!("{:?} is not KEY=VALUE", excerpt(word, 40))))?;
        // `TimeLimit+=5` is `TimeLimit=+5`.
        let (key, sign) = key.split_at(key.trim_end_matches(['+', '-']).len());
        settings.push((choose(Some(&key.into()), KEYS)?, format!("{sign}{value}")));
    }
    let mut take = |key| Some(settings.remove(settings.iter().position(|(name, _)| *name == key)?).1);
    match (take("JobId"), take("NodeName")) {
        (Some(ids), None) if !ids.is_empty() && !settings.is_empty() => {
            let mut status = 0;
            for reference in selection::references(&ids)? {
                if let Err(exit) = job(Target::find(reference).await?, &settings).await {
                    report(&exit);
                    status = 1;
                }
            }
            exit_with(status)
        }
        (None, Some(nodes)) => node(&nodes, &settings).await,
        _ => Err(Exit::bad_input("update takes JobId= or NodeName=, and what to change")),
    }
}

async fn job(Target { client, id, whole_array }: Target, settings: &[(&str, String)]) -> Outcome {
    let mut request = UpdateJobRequest { job_id: id, whole_array, ..Default::default() };
    for (key, value) in settings {
        let (text, invalid) = (Some(value.clone()), |cause| Exit::bad_input(format!("{key}: {cause}")));
        match *key {
            "JobName" | "Name" => request.name = text,
            "Comment" => request.comment = text,
            "Partition" => request.partition = text,
            "Account" => request.account = text,
            "ReqNodeList" | "NodeList" => request.nodelist = text,
            "ExcNodeList" => request.exclude = text,
            "Dependency" => request.dependency = text,
            "Priority" => request.priority = Some(values::signed(value).map_err(invalid)?),
            "Nice" => request.priority = Some(values::signed(value).map_err(invalid)?.saturating_neg()),
            "ArrayTaskThrottle" => request.throttle = Some(values::number(value).map_err(invalid)?),
            "StartTime" | "EligibleTime" => {
                request.begin = Some(rackem_client::options::forms::moment(value).map_err(|error| invalid(error.0))?)
            }
            "TimeLimit" => {
                let old = client.job(id).await?.value.spec.and_then(|spec| spec.time_limit);
                let old = old.and_then(|old| std::time::Duration::try_from(old).ok()).map(Span::from);
                request.time_limit = values::wire(time_limit(value, old).map_err(invalid)?);
            }
            _ => return Err(invalid("it is a node's, not a job's".into())),
        }
    }
    client.update_job(request).await?.iter().for_each(warn);
    Ok(())
}

/// A limit, or a change to the `old` one.
fn time_limit(text: &str, old: Option<Span>) -> Result<Span, String> {
    let read = |text| values::time_limit(text).map_err(|error| error.0);
    let Some(change) = text.strip_prefix(['+', '-']).filter(|_| text != "-1" || old.is_some()) else {
        return read(text);
    };
    let (old, change) = (old.ok_or("the job has no limit to change")?, read(change)?);
    let new = if text.starts_with('+') { old.0 + change.0 } else { old.0.saturating_sub(change.0) };
    if new == 0 { Err("that would leave the job no time".into()) } else { Ok(Span(new)) }
}

async fn node(nodes: &str, settings: &[(&str, String)]) -> Outcome {
    if let Some((key, _)) = settings.iter().find(|(key, _)| !["State", "Reason"].contains(key)) {
        return Err(Exit::bad_input(format!("{key}: it is a job's, not a node's")));
    }
    let value = |wanted| settings.iter().rfind(|(key, _)| *key == wanted).map(|(_, value)| value);
    let state = choose(value("State"), "DRAIN DOWN RESUME UNDRAIN IDLE");
    let action = match state.map_err(|exit| Exit::bad_input(format!("State: {}", exit.message)))? {
        "DRAIN" => NodeAction::Drain,
        "DOWN" => NodeAction::DrainNow,
        _ => NodeAction::Resume,
    };
    Ok(client(None)?.control_nodes(nodes, action, value("Reason").map_or("", String::as_str)).await?)
}
