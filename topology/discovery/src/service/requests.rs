//! Requests to `/v1/generate`: their ids, the merging of repeats, their retries and their results.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use http::StatusCode;
use serde_json::json;
use tokio::time::timeout;

use super::status::Origin;
use super::trigger::Trigger;
use super::{Service, contained, locked};
use crate::request::Choice;
use crate::site::{Sender, fingerprint};
use crate::{Error, Request, Result};

/// Those that wait, and those whose results are kept.
const REQUESTS: usize = 100;
const ATTEMPTS: u32 = 5;
const CAUSE: &str = "a request to the API";

#[derive(Default)]
pub struct Requests {
    /// The least recently asked for first.
    tickets: Mutex<Vec<Ticket>>,
    /// So that an id says nothing about the credentials.
    salt: RandomState,
}

struct Ticket {
    ids: Ids,
    state: State,
}

enum State {
    Pending(Arc<Trigger>),
    Done(Result<String>),
}

#[derive(Clone)]
pub struct Ids {
    /// Topograph's, in which nodes and credentials do not count.
    plain: String,
    pub own: String,
}

impl Service {
    pub(super) fn ids(&self, request: &Request) -> Result<Ids> {
        let ([provider, engine], settings) = (self.site.names(request)?, &self.site.settings);
        let params =
            |tables, name, choice: &Choice| self.site.params(tables, name, &choice.params, Sender::Caller).to_json();
        let plain = fingerprint(&json!({
            "provider": {"name": provider, "creds": null, "params": params(&settings.providers, provider, &request.provider)},
            "engine": {"name": engine, "params": params(&settings.engines, engine, &request.engine)},
            "nodes": null,
        }));
        let Request { provider, domains, nodes, .. } = request;
        if nodes.is_empty() && provider.credentials.is_empty() && *domains == Choice::default() {
            return Ok(Ids { own: plain.clone(), plain });
        }
        let credentials = [&provider.credentials, &domains.credentials];
        let credentials = credentials.map(|one| (!one.is_empty()).then(|| self.requests.salt.hash_one(one)));
        Ok(Ids { own: fingerprint(&json!([plain, nodes, credentials, domains.name, domains.params])), plain })
    }

    /// Gives the request's id. A mistake in its parameters is its result, as in Topograph, but a refusal comes now.
    pub(super) fn accept(self: &Arc<Self>, request: Request) -> Result<String> {
        let ids = self.ids(&request).inspect_err(|_| self.status.note_refusal("name"))?;
        if let Some(refusal) =
            self.site.job(&request, Sender::Caller).err().filter(|error| error.status == StatusCode::FORBIDDEN)
        {
            self.status.note_refusal("forbidden");
            return Err(refusal);
        }
        if self.site.names(&request)?[0] == "test" {
            forced_answer(&self.site.params(
                &self.site.settings.providers,
                "test",
                &request.provider.params,
                Sender::Caller,
            ))?;
        }
        let mut tickets = locked(&self.requests.tickets);
        let earlier =
            tickets.iter().position(|ticket| ticket.ids.own == ids.own).map(|place| tickets.remove(place).state);
        if tickets.len() >= REQUESTS {
            let oldest = tickets.iter().position(|ticket| matches!(ticket.state, State::Done(_)));
            let full = || Error::new(StatusCode::TOO_MANY_REQUESTS, format!("{REQUESTS} requests are waiting already"));
            tickets.remove(oldest.ok_or_else(full)?);
        }
        let is_served = matches!(earlier, Some(State::Pending(_)));
        let trigger = if let Some(State::Pending(trigger)) = earlier { trigger } else { Arc::default() };
        trigger.pull(CAUSE, request.accept_shrink);
        if !is_served {
            self.spawn(self.clone().serve(ids.own.clone(), request, trigger.clone()));
        }
        tickets.push(Ticket { ids: ids.clone(), state: State::Pending(trigger) });
        Ok(ids.own)
    }

    /// Runs the request until no repeat of it has come in the meantime.
    async fn serve(self: Arc<Self>, id: String, request: Request, trigger: Arc<Trigger>) {
        loop {
            self.settle(&trigger).await;
            let (began, mut accept_shrink) = (SystemTime::now(), false);
            let mut failures = 0;
            let outcome = loop {
                let turn = self.turns.acquire().await;
                accept_shrink |= trigger.take().1.is_some_and(|due| due.accept_shrink);
                let run = async {
                    self.run(&self.site.job(&request, Sender::Caller)?, CAUSE, accept_shrink, Origin::Api).await
                };
                let outcome = contained(run).await;
                drop(turn);
                self.status.note_outcome(Origin::Api, began, outcome.clone().map(|published| published.warnings));
                failures += 1;
                match outcome {
                    Err(error) if error.may_pass() && failures < ATTEMPTS => {
                        _ = timeout(self.retry_delay(failures), self.settle(&trigger)).await;
                    }
                    outcome => break outcome,
                }
            };
            let mut tickets = locked(&self.requests.tickets);
            if !trigger.is_pulled() {
                let ticket = tickets.iter_mut().find(|ticket| ticket.ids.own == id);
                ticket
                    .into_iter()
                    .for_each(|ticket| ticket.state = State::Done(outcome.clone().map(|published| published.answer)));
                return;
            }
        }
    }

    /// The engine's answer. While there is none yet, an error with the status 202.
    pub(super) fn result(&self, id: &str) -> Result<String> {
        let tickets = locked(&self.requests.tickets);
        // A client that looks a request up without its nodes or credentials means the last of that kind.
        let alike = || tickets.iter().rfind(|ticket| ticket.ids.plain == id);
        let id = rackem_text::excerpt(&rackem_text::printable(id), 80);
        match tickets.iter().find(|ticket| ticket.ids.own == id).or_else(alike).map(|ticket| &ticket.state) {
            Some(State::Done(result)) => result.clone(),
            Some(State::Pending(_)) => {
                Err(Error::new(StatusCode::ACCEPTED, format!("request ID {id} has been created")))
            }
            None => Err(Error::new(StatusCode::NOT_FOUND, format!("request ID {id} not found"))),
        }
    }
}

/// The `test` provider lets a client's own tests choose how `/v1/generate` fails.
fn forced_answer(params: &crate::Params) -> Result<()> {
    match params.get::<u16>("generateResponseCode")? {
        None | Some(202) => Ok(()),
        Some(code @ 400..=599) => {
            let status = StatusCode::from_u16(code).map_err(Error::invalid)?;
            Err(Error::new(status, params.text("errorMessage")?.unwrap_or_else(|| status.to_string())))
        }
        Some(code) => Err(Error::invalid(format!("generateResponseCode is 202, or 400 to 599, and not {code}"))),
    }
}
