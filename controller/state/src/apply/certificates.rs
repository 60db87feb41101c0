//! Enrolling hosts, and renewing and revoking their certificates.

use std::collections::BTreeSet;

use rackem_topology::hostlist;

use super::RefusalKind::{Conflict, Denied, Full};
use super::nodes::Work;
use super::{Change, Refusal};
use crate::command::{Enrol, Recertify, RevokeCertificates};
use crate::{Certificate, Digest, Failure, Host, HostKind, Liveness, NodeName, Outcome, limits};

impl Change<'_> {
    pub(super) fn enrol(&mut self, Enrol { token: hash, host, key, expires_at }: Enrol) -> Result<(), Refusal> {
        let now = self.state.now();
        let token = self.state.token(&hash).filter(|token| !token.has_expired(now));
        let token = token.ok_or_else(|| Denied.because("the join token has expired, or has been revoked"))?;
        let invitation = token.invitation.as_ref().filter(|invitation| invitation.kind == host.kind);
        let invitation = invitation.ok_or_else(|| Denied.because("the token does not enrol this kind of host"))?;
        if let Some(names) = &invitation.names
            && !hostlist::nodes(names).is_ok_and(|names| names.contains(&host.name))
        {
            return Err(Denied.because(format!("the join token is for {names:.200}, and not for {}", host.name)));
        }

        let known = self.state.certificate(&host);
        if known.is_some_and(|known| known.key == Some(key) && known.revoked_at.is_none()) {
            return self.recertify(Recertify { host, key, expires_at });
        }
        let node = self.state.node(&host.name).filter(|_| host.kind == HostKind::Node);
        let remedy = "use a new token from `rackem cluster join-token --replace`";
        match known.and_then(|known| known.revoked_at) {
            // The host that was shut out may still have the token that let it in.
            Some(revoked_at) if !invitation.replace || token.created_at < revoked_at => {
                return Err(Denied.because(format!("the certificate of {host} has been revoked; {remedy}")));
            }
            Some(_) if known.is_some_and(|known| known.key == Some(key)) => {
                return Err(Conflict.because(format!("this key of {host} has been revoked")));
            }
            Some(_) => {}
            None if (known.is_some() || node.is_some()) && !invitation.replace => {
                return Err(Denied.because(format!("another host is enrolled as {host}; to take its place, {remedy}")));
            }
            // Or whoever found a used token could take the name from the host that it was made for.
            None if self.state.at_level(3) && known.is_some_and(|known| known.enrolled_at > token.created_at) => {
                return Err(Denied.because(format!("{host} has been enrolled since this token was made; {remedy}")));
            }
            None if node.is_some_and(|node| node.liveness == Liveness::Alive) => {
                return Err(Denied.because(format!(
                    "another host is running as {host}; stop its daemon, or revoke its certificate, first"
                )));
            }
            None => {}
        }
        self.check_room([&host])?;
        if host.kind == HostKind::Login && self.state.at_level(3) {
            self.narrow_invitation(&hash, &host.name);
        }
        self.record(Certificate {
            host,
            key: Some(key),
            enrolled_at: now,
            expires_at: Some(expires_at),
            revoked_at: None,
            ca_generation: 0,
        });
        Ok(())
    }

    /// A login host can be any user, so a token that names no host is good only for the first.
    fn narrow_invitation(&mut self, token: &Digest, name: &NodeName) {
        if let Some(invitation) = self.state.tokens.get_mut(token).and_then(|token| token.invitation.as_mut()) {
            invitation.names.get_or_insert_with(|| name.to_string());
        }
    }

    pub(super) fn recertify(&mut self, Recertify { host, key, expires_at }: Recertify) -> Result<(), Refusal> {
        self.state.check_key(&host, &key)?;
        self.check_room([&host])?;
        self.record(Certificate { key: Some(key), expires_at: Some(expires_at), ..self.known_or_new(host) });
        Ok(())
    }

    pub(super) fn revoke_certificates(
        &mut self,
        RevokeCertificates { hosts }: RevokeCertificates,
    ) -> Result<(), Refusal> {
        self.check_room(&hosts)?;
        let logins =
            BTreeSet::from_iter(hosts.iter().filter(|host| host.kind == HostKind::Login).map(|host| &host.name));
        self.drop_tokens(|token| token.vouched_by.as_ref().is_some_and(|host| logins.contains(host)));
        for host in hosts {
            let known = self.known_or_new(host);
            self.record(Certificate { revoked_at: known.revoked_at.or(Some(self.state.now())), ..known });
        }
        Ok(())
    }

    fn known_or_new(&self, host: Host) -> Certificate {
        let known = self.state.certificate(&host).cloned();
        known.unwrap_or(Certificate {
            host,
            key: None,
            enrolled_at: self.state.now(),
            expires_at: None,
            revoked_at: None,
            ca_generation: 0,
        })
    }

    fn check_room<'a>(&self, hosts: impl IntoIterator<Item = &'a Host>) -> Result<(), Refusal> {
        let new = hosts.into_iter().filter(|host| self.state.certificate(host).is_none()).count();
        match self.state.certificates.len() + new > limits::CERTIFICATES {
            true => Err(Full.because(format!("a cluster can know at most {} hosts", limits::CERTIFICATES))),
            false => Ok(()),
        }
    }

    fn record(&mut self, certificate: Certificate) {
        let (host, is_revoked) = (certificate.host.clone(), certificate.revoked_at.is_some());
        self.state.certificates.insert(host.clone(), certificate);
        if host.kind == HostKind::Node && self.state.at_level(3) {
            self.mark_revoked(&host.name, is_revoked);
        }
    }

    /// What runs on a revoked node is dealt with as on any that has fallen silent.
    fn mark_revoked(&mut self, name: &NodeName, is_revoked: bool) {
        if self.state.node(name).is_none_or(|node| node.revoked == is_revoked) {
            return;
        }
        self.state.edit_node(name, |node| node.revoked = is_revoked);
        if is_revoked {
            self.drop_spares(name);
            let failure = Failure::of_node(name, "the node's certificate was revoked");
            self.stop_attempts(&failure, Outcome::Aborted, None, Work::Unstarted);
        }
    }
}
