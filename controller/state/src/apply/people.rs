//! Disabling and enabling users, and recording who is in which Unix group.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Full, Invalid};
use super::{Change, Refusal};
use crate::command::{SetUnixGroups, SetUserDisabled};
use crate::{Caller, DISABLING, DisabledUser, Job, JobState, Token, UnixGroup, limits};

fn bytes_of(group: &UnixGroup) -> usize {
    group.members.iter().chain([&group.name]).map(|name| name.len() + 1).sum()
}

impl Change<'_> {
    pub(super) fn set_unix_groups(&mut self, SetUnixGroups { groups }: SetUnixGroups) -> Result<(), Refusal> {
        let config = self.state.config().clone();
        let named = config.unix_groups();
        let mut by_name = BTreeMap::new();
        for mut group in self.state.header.unix_groups.iter().cloned().chain(groups) {
            if named.contains(group.name.as_str()) {
                group.members.sort();
                group.members.dedup();
                by_name.insert(group.name.clone(), group);
            }
        }
        if by_name.values().map(bytes_of).sum::<usize>() > limits::UNIX_GROUP_BYTES {
            let most = limits::UNIX_GROUP_BYTES >> 20;
            return Err(Full.because(format!("the names in the Unix groups can take at most {most} MiB")));
        }
        self.state.header.unix_groups = Arc::new(by_name.into_values().collect());
        Ok(())
    }

    pub(super) fn set_user_disabled(&mut self, caller: &Caller, set: SetUserDisabled) -> Result<(), Refusal> {
        let SetUserDisabled { user, disabled } = set;
        Caller::check_user(&user).map_err(|rule| Invalid.because(rule))?;
        let place = self.state.place_among_disabled(&user);
        match (place, disabled) {
            (Ok(_), true) | (Err(_), false) => return Ok(()),
            (Ok(place), false) => drop(Arc::make_mut(&mut self.state.header.disabled_users).remove(place)),
            (Err(place), true) => {
                self.check_may_disable(&user)?;
                let entry = DisabledUser { user: user.clone(), by: caller.user.clone(), at: self.state.now() };
                Arc::make_mut(&mut self.state.header.disabled_users).insert(place, entry);
                self.drop_tokens(|token| token.made_by.as_ref().is_some_and(|maker| maker.eq_ignore_ascii_case(&user)));
            }
        }
        let waiting =
            self.state.jobs().filter(|job| job.state == JobState::Pending && job.user.eq_ignore_ascii_case(&user));
        for id in Vec::from_iter(waiting.map(|job| job.id)) {
            // Saving one task of an array may change the next.
            let Some(job) = self.state.job(id).map(|job| Job::clone(job)) else { continue };
            if job.held_by.as_deref().is_none_or(|holder| holder == DISABLING) {
                self.save(Job { held_by: None, ..job });
            }
        }
        Ok(())
    }

    fn check_may_disable(&self, user: &str) -> Result<(), Refusal> {
        let mut others = self.state.tokens().filter(|token| !token.caller.user.eq_ignore_ascii_case(user));
        if !others.any(|token| self.is_lasting_operator(token)) {
            return Err(Conflict.because(format!(
                "{user} is the last operator with a token that never expires; first create one for another operator, \
                 with --ttl never"
            )));
        }
        if self.state.disabled_users().len() >= limits::DISABLED_USERS {
            return Err(Full.because(format!("at most {} users can be disabled", limits::DISABLED_USERS)));
        }
        Ok(())
    }

    /// Whether the token keeps the cluster from ever being without an operator.
    pub(super) fn is_lasting_operator(&self, token: &Token) -> bool {
        token.caller.is_operator() && token.expires_at.is_none() && !self.state.is_disabled(&token.caller.user)
    }

    /// Every job that is saved passes here, so no way into the queue is open to a disabled user's.
    pub(super) fn hold_if_disabled(&self, job: &mut Job) {
        if job.state == JobState::Pending && job.held_by.is_none() && self.state.is_disabled(&job.user) {
            job.held_by = Some(DISABLING.to_owned());
        }
    }
}
